"""Operators without a lowering run in PyTorch, between native segments."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch_modules import Function, assert_same

import anyshape
from anyshape.frontends.aten.torch_calls import TorchCall

pytestmark = pytest.mark.filterwarnings("error:anyshape leaves")


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@torch.library.custom_op("tests::first_rows", mutates_args=())
def first_rows(x: torch.Tensor, count: int, scale: float, negates: bool) -> torch.Tensor:
    return x[:count] * (-scale if negates else scale)


@first_rows.register_fake
def _(x, count, scale, negates):
    return x.new_empty(min(count, x.shape[0]), x.shape[1])


def agree(function, *calls):
    """Compares both ways in with eager mode, from the same seed. Returns the fallbacks."""
    model = anyshape.compile(Function(function), calls[0])
    for run in (model, torch.compile(function, backend="anyshape", dynamic=True)):
        for call in calls:
            torch.manual_seed(1)
            wanted = function(*call), torch.rand(1)
            torch.manual_seed(1)
            assert_same((run(*call), torch.rand(1)), wanted)
    return set(model.stats.fallbacks)


def exported(function, *example):
    sizes = [{0: Dim.DYNAMIC} for _ in example]
    program = torch.export.export(Function(function), example, dynamic_shapes=(tuple(sizes),))
    return anyshape.compile(program)


def test_linear_algebra_and_special_functions():
    def compute(a):
        inverse = torch.linalg.inv(a @ a.mT + torch.eye(3))
        return inverse + a, a.abs().lgamma().sum(0), a.bfloat16().logcumsumexp(1)

    names = agree(compute, *[(randn(n, 3, 3),) for n in (2, 7, 1, 0)])
    assert names == {"linalg_inv_ex", "_linalg_check_errors", "lgamma", "logcumsumexp"}


def test_complex_operands_and_results():
    def compute(a):
        roots = torch.linalg.eigvals(a)
        return torch.view_as_real(roots.sqrt() ** (1 + 2j)), (roots[:, None] @ roots[None]).abs()

    assert {"sqrt", "pow"} <= agree(compute, (randn(3, 3),), (randn(5, 5),))


def test_a_complex_result_may_be_empty():
    agree(lambda a: torch.linalg.eigvals(a), (randn(2, 3, 3),), (randn(0, 3, 3),))


def test_a_custom_operator_takes_sizes_and_numbers():
    def compute(x):
        n = x.shape[0]
        return first_rows(x + 1, n - 1, 0.5, n > 4).sum(0)

    assert agree(compute, (randn(4, 2),), (randn(9, 2),)) == {"tests::first_rows"}


def test_traced_shapes_are_only_assumed():
    def compute(x):
        return first_rows(x, 2, 0.5, False) * 2

    model = exported(compute, randn(5, 2))
    for rows, compilations in ((5, 1), (9, 1), (1, 2), (0, 3)):  # 0 has a trace of its own
        x = randn(rows, 2)
        assert_same(model(x), compute(x))
        assert model.stats.compilations == compilations


def test_sizes_that_depend_on_data():
    def compute(x):
        tokens, counts = x.unique_consecutive(return_counts=True, dim=-1)
        return tokens * counts

    model = exported(compute, torch.tensor([1, 1, 2]))
    for x in map(torch.LongTensor, ([3, 3, 3, 0, 3], [4], [])):
        assert_same(model(x), compute(x))
    assert model.stats.fallbacks == ["unique_consecutive"]


def test_errors_reach_the_caller():
    def compute(a):
        torch.linalg.cholesky(a)  # only the error matters
        return a + 1

    good = torch.eye(3)
    for run in (
        anyshape.compile(Function(compute), good),
        torch.compile(compute, backend="anyshape"),
    ):
        with pytest.raises(torch.linalg.LinAlgError, match="not positive-definite") as caught:
            run(-good)
        assert isinstance(caught.value, anyshape.InputError)
        assert_same(run(good), good + 1)


def test_random_operators_draw_what_eager_mode_draws():
    def compute(x):
        torch.rand(3)  # unread, but it moves the generator
        twice = torch.rand(2) - torch.rand(2)
        return twice, torch.randn_like(x.T), torch.randint(9, x.shape), x.sigmoid().bernoulli()

    assert "rand" in agree(compute, (randn(5, 7),), (randn(20, 3),))


def test_a_saved_model_needs_torch_and_says_so(tmp_path):
    anyshape.compile(Function(torch.lgamma), torch.rand(3)).save(path := tmp_path / "model")
    x = torch.rand(8)
    (y,) = anyshape.load(path)(x.numpy()).values()
    assert_same(torch.from_numpy(y), x.lgamma())
    script = f"import sys, anyshape; sys.modules['torch'] = None; anyshape.load({str(path)!r})"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "lgamma runs in PyTorch, which is not installed" in ended.stderr


@pytest.mark.parametrize(
    "name", ["aten::missing", "load_library", "aten::add_.Tensor", "aten::from_file", "aten::save"]
)
def test_a_file_can_only_name_functional_operators(name):
    with pytest.raises(anyshape.ModelError, match=r"has no operator|cannot run as a fallback"):
        TorchCall(name, {}, {}, [], "node 'x'")


def test_margin_losses_of_scores_that_are_not_finite():
    def compute(x, labels):
        return (
            F.multi_margin_loss(x, labels[:, 0], reduction="none"),
            F.multilabel_margin_loss(x, labels, reduction="none"),
        )

    x = torch.tensor([[1, torch.inf, 0], [-torch.inf, 2, 1], [torch.nan, 1, 0], [0.5, 0, 1]])
    labels = torch.tensor([[1, -1, 0], [1, 2, -1], [1, -1, 0], [0, -1, 0]])
    assert_same(anyshape.compile(Function(compute), (x, labels))(x, labels), compute(x, labels))
