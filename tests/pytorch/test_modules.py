"""Calling a compiled module: structure, sizes, state and bad calls."""

import dataclasses
import gc
import types
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch_modules import Function, assert_same, check

import anyshape


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    rows: int
    note: str


class Nested(nn.Module):
    def forward(self, x, extra=None, *, scale=1):
        y = x * scale if extra is None else x * scale + extra["terms"][1]
        return {"pair": (y, None), "result": Result(y.sum(), x.shape[0], "fine")}


def test_structure_and_ways_of_calling():
    x, extra = randn(3, 4), {"terms": [randn(2), randn(4)]}
    model = anyshape.compile(Nested(), (x, extra))
    assert isinstance(model, anyshape.Model)
    assert [info.name for info in model.inputs] == ["x", "extra.terms.0", "extra.terms.1"]
    x = randn(6, 4)
    for got in (model(x, extra), model(extra=extra, x=x), model({"x": x.numpy(), "extra": extra})):
        assert_same(got["pair"], (x + extra["terms"][1], None))
        assert (got["result"].rows, got["result"].note) == (6, "fine")
    assert model.stats.compilations == 1


class Bag:
    """Like PyG's `Data`: it can be called, and its storage refers back to it."""

    def __init__(self, x):
        self.storage = types.SimpleNamespace(x=x, owner=weakref.ref(self))

    def __call__(self):
        return self.storage.owner().storage.x


def test_the_tensors_of_a_plain_object_are_inputs():
    bag = Bag(randn(3))
    model = anyshape.compile(Function(lambda bag: bag() * 2), bag)
    bag.storage.x = randn(5)
    for given in (bag, Bag(randn(4))):
        assert_same(model(given), given() * 2)
    assert model.stats.compilations == 1


def test_an_integer_that_varies_is_traced_once_more():
    model, x = anyshape.compile(Nested(), {"x": randn(3), "scale": 2}), randn(5)
    for scale in (2, 3, 4, 9, 1, 0, -2):
        assert_same(model(x, scale=scale)["pair"][0], x * scale)
    assert model.stats.compilations == 2


def test_example_sizes_are_not_facts():
    layer = nn.Conv2d(1, 2, 3, 2, 1)
    check(layer, (randn(1, 1, 8, 8),), (randn(3, 1, 5, 9),), (randn(1, 1, 2, 1),))
    check(lambda x, y: x.sum(0) * y.sum(), (randn(4, 4), randn(4, 4)), (randn(2, 3), randn(5, 6)))


def test_a_branch_on_a_size_is_traced_again():
    calls = [(randn(n),) for n in (3, 9, 4, 20)]
    model = check(lambda x: x * 2 if x.shape[0] < 5 else x - 1, *calls, compilations=2)
    assert model.constraints == ["args_0_0 >= 1", "args_0_0 <= 4"]


@pytest.mark.parametrize(
    "compute",
    [lambda x: x * 2 if x.shape[0] == 1 else x * 3, lambda x: x.squeeze() + 1],
    ids=["branch", "squeeze"],
)
def test_a_size_of_one_that_matters(compute):
    """On zeros the branches agree, which must not count as evidence."""
    check(compute, (randn(3, 2),), (torch.zeros(1, 2),), (randn(1, 5),), compilations=2)


@pytest.mark.parametrize(
    "test", [lambda n: n % 2 == 0, lambda n: n // 5 == 0, lambda n: n == 1], ids=["%", "//", "1"]
)
def test_branches_that_agree_on_the_first_values(test):
    size = next(n for n in (4, 1) if test(n))
    calls = (randn(7, 9),), (torch.rand(size, 9),), (randn(size, 9),)
    check(lambda x: x.relu() if test(x.shape[0]) else x + 0, *calls, compilations=2)


def test_code_that_tells_a_symbolic_integer_from_an_int():
    calls = [(randn(3), n) for n in (2, 3, 4)]
    check(lambda x, n: x * 2 if isinstance(n, int) else x, *calls, compilations=2)


def test_int_of_a_tensor_is_a_size():
    def pool(x, batch):
        return x.new_zeros(int(batch.max()) + 1).index_add(0, batch, x) * float(x[0])

    check(pool, (randn(4), torch.tensor([0, 0, 1, 2])), (randn(2), torch.tensor([0, 0])))


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class Batch(dict):
    pass


def test_arguments_that_change_in_place():
    module = Function(lambda a, b, names: Batch(y=Slotted(a.x * b["x"] * len(names))))
    arguments = a, b, names = Slotted(randn(3)), Batch(x=randn(3)), {"one"}
    model = anyshape.compile(module, arguments)
    a.x, b["x"] = randn(2, 5)
    for _ in range(2):
        got = model(*arguments)
        assert type(got) is Batch
        assert_same(got["y"].x, module(*arguments)["y"].x)
        names.add("two")


def test_arrays_are_written_and_read_in_any_layout():
    model = anyshape.compile(Function(lambda x, y: x.add_(y)), (torch.ones(3), torch.ones(3)))
    x, y = torch.zeros(6).numpy(), torch.arange(3.0).numpy()
    for given in (y[::-1], y.astype(">f4")):
        model(x[::2], given)
    assert x.tolist() == [2, 0, 2, 0, 2, 0]


def test_numpy_can_compute_with_a_size():
    def compute(x):
        return x / np.sqrt(x.shape[1]) + np.log2(x.shape[1] / 2)

    check(compute, *((torch.randn(shape),) for shape in [(2, 4), (5, 4), (5, 9)]), compilations=2)


def test_float_constants_are_told_apart_by_their_bits():
    calls = [(torch.ones(2), float(text)) for text in ("0.0", "-0.0", "nan", "nan")]
    check(lambda x, number: x / number, *calls, compilations=3)


def test_broadcasting_after_equal_examples():
    check(torch.add, (randn(3, 2), randn(3, 2)), (randn(4, 2), randn(1, 2)), compilations=2)


def test_bad_calls_leave_the_model_usable():
    layer, x = nn.Linear(4, 2), randn(3, 4)
    model = anyshape.compile(layer, x, shapes={"input": ["1~8", None]})
    for args, kwargs, message in [
        ((randn(3, 5),), {}, r"Linear\(input: float32\[3, 5\]\) fails: a and b must"),
        ((randn(9, 4),), {}, "input_0 <= 8"),
        ((), {"x": x}, "unexpected keyword argument 'x'|missing.*'input'"),
        ((x,), {"input": x}, "both by position and by name"),
    ]:
        with pytest.raises(anyshape.InputError, match=message):
            model(*args, **kwargs)
    assert_same(model(x), layer(x).detach())
    assert model.stats.compilations == 1


def test_a_bad_index_in_a_batch_of_one_compiles_nothing():
    table = nn.Embedding(5, 2)
    model = anyshape.compile(table, torch.tensor([9]))
    with pytest.raises(anyshape.InputError, match="out of range"):
        model(torch.tensor([7]))
    for ids in (torch.tensor([4]), torch.tensor([0, 3])):
        assert_same(model(ids), table(ids).detach())
    assert (model.stats.compilations, model.constraints) == (1, ["input_0 >= 1"])


def test_writes_to_buffers_and_inputs():
    def make():
        return Function(
            lambda self, x, out: out.add_(self.norm(x)) * 2, norm=nn.BatchNorm1d(2)
        ).train()

    module, twin = make(), make()
    model = anyshape.compile(module, (randn(3, 2, 4), randn(3, 2, 4)))
    for batch in (4, 1, 2):
        x, out, wanted = randn(batch, 2, 5), torch.ones(batch, 2, 5), torch.ones(batch, 2, 5)
        with torch.no_grad():
            assert_same(model(x, out), twin(x, wanted))
        assert_same((out, module.state_dict()), (wanted, twin.state_dict()))
    assert model.stats.compilations == 1


def test_assigning_to_a_buffer_writes_to_it():
    def step(self, x):
        before, self.total = self.total, self.total + x.sum(0)
        return before, self.total * 2

    module = Function(step, unused=None)
    module.register_buffer("total", torch.zeros(2))
    model = anyshape.compile(module, randn(1, 2))
    for rows, before in ((3, 0.0), (1, 3.0), (2, 4.0)):
        got = model(torch.ones(rows, 2))
        assert_same(got, (torch.full([2], before), torch.full([2], 2 * (before + rows))))
    assert (module.total.tolist(), model.stats.compilations) == ([6, 6], 1)


def test_threads_share_a_model():
    layer = nn.Linear(4, 3)
    inputs = [randn(n % 5, 4) for n in range(40)]
    wanted, model = [layer(x).detach() for x in inputs], anyshape.compile(layer, randn(2, 4))
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(model, inputs)), wanted)


def test_a_branch_on_data_runs_in_python():
    module = Function(lambda x: x.exp() if x.sum() > 0 else -x)
    with pytest.warns(UserWarning, match=r"leaves the code at .*py:\d+ to PyTorch: .*[Dd]ata"):
        model = anyshape.compile(module, torch.ones(3))
    for x in (torch.ones(4), -torch.ones(2)):
        assert_same(model(x), module(x))
    with pytest.raises(anyshape.ModelError, match=r"as one graph at test_modules.py:\d+"):
        assert model.outputs


def test_what_cannot_be_compiled():
    with pytest.raises(anyshape.ModelError, match="needs example_inputs"):
        anyshape.compile(nn.ReLU())
    with pytest.raises(anyshape.ModelError, match=r"cannot be traced at test_modules.py:\d+"):
        anyshape.compile(Function(lambda x: x @ x), randn(3, 4))
    with pytest.raises(anyshape.ModelError, match="shapes names"):
        anyshape.compile(nn.ReLU(), randn(3), shapes={"x": [3]})


CALLS = 0


def test_compiling_and_describing_have_no_effect():
    def step(self, x, seen):
        global CALLS
        CALLS += 1
        self.count += 1
        self.total += x.sum()
        seen.append(x)
        self.recent.append(x)
        kept["x"] = x.add_(1)
        return x * self.count

    module, x, seen, kept = Function(step, count=0, recent=deque()), torch.zeros(1, 3), [], {}
    module.register_buffer("total", torch.zeros(()))
    model = anyshape.compile(module, (x, seen))
    assert [info.name for info in model.inputs] == ["args_0", "total"]
    assert (CALLS, module.count, module.total, x.sum(), seen, kept) == (0, 0, 0, 0, [], {})
    assert not module.recent
    for count in (1, 2):
        assert_same(model(x, []), torch.full([1, 3], 1.0 * count * count))
    assert (CALLS, module.count, module.total) == (2, 2, 3) and kept["x"] is x


def test_results_need_a_gradient_only_if_an_input_does():
    layer, x = nn.Linear(4, 4), randn(3, 4)
    model = anyshape.compile(layer, x)
    assert not model(x).requires_grad
    x.requires_grad_()
    assert_same(*(torch.autograd.grad((run(x) + x).sum(), x) for run in (model, layer)))


def test_a_dropped_model_frees_its_module():
    layer = nn.Linear(4, 4)
    model, weight = anyshape.compile(layer, randn(3, 4), frozen=True), weakref.ref(layer.weight)
    (graph,) = model._compiler.graphs
    assert model(randn(2, 4)).shape == (2, *model.outputs[0].shape[1:])
    del layer, model
    for _ in range(3):
        gc.collect()
    assert (weight(), graph()) == (None, None)


def test_each_value_of_a_plain_size_is_traced_with_a_warning():
    calls = [(randn(n),) for n in range(2, 10)]
    with pytest.warns(UserWarning, match="traced a module 8 times"):
        check(lambda x: x * sum(n for n in range(x.shape[0])), *calls, compilations=8)


def test_a_rank_that_depends_on_data():
    module = Function(lambda x: (x > 0).nonzero().squeeze() * 2)
    with pytest.warns(UserWarning, match="leaves the code"):
        model = anyshape.compile(module, torch.ones(3))
    for values in ([1.0, 1.0, 0.0], [0.0, 1.0, 0.0], [0.0] * 4):
        assert_same(model(torch.tensor(values)), module(torch.tensor(values)))


def test_a_container_of_arrays_is_changed():
    def step(x, state):
        state["inner"]["h"] = state["inner"]["h"] + x
        return state["scale"] * x

    inner, scale = {"h": np.zeros(2, np.float32)}, np.ones(2, np.float32)
    state = {"inner": inner, "scale": scale}
    model = anyshape.compile(Function(step), (torch.ones(2), state))
    for _ in range(2):
        model(torch.ones(2), state)
    assert inner["h"].tolist() == [2, 2] and state["inner"] is inner and state["scale"] is scale


def test_an_earlier_input_that_the_module_keeps():
    def step(x):
        before, kept["x"] = kept.get("x", 0), x
        return x - before

    kept, x = {}, torch.ones(3)
    model = anyshape.compile(Function(step), x)
    assert_same((model(x), model(x * 5)), (x, x * 4))
