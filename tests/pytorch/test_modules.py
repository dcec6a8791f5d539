"""Calling a compiled module: structure, the tracer's assumptions, and changes to the module."""

import dataclasses
import types
import weakref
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
    x = randn(4, 6).t()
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
    assert model.stats.compilations == 3  # 2, any size, and -2


def test_example_sizes_are_not_facts():
    layer = nn.Conv2d(1, 2, 3, 2, 1)
    check(layer, (randn(1, 1, 8, 8),), (randn(3, 1, 5, 9),), (randn(0, 1, 2, 1),))
    check(lambda x, y: x.sum(0) * y.sum(), (randn(4, 4), randn(4, 4)), (randn(2, 3), randn(5, 6)))


def test_a_branch_on_a_size_is_traced_again():
    calls = [(randn(n),) for n in (3, 9, 4, 20)]
    model = check(lambda x: x * 2 if x.shape[0] < 5 else x - 1, *calls, compilations=2)
    assert model.constraints == ["args_0_0 <= 4"]


@pytest.mark.parametrize(
    "compute",
    [lambda x: x * 2 if x.shape[0] == 1 else x * 3, lambda x: x.squeeze() + 1],
    ids=["branch", "squeeze"],
)
def test_a_size_of_one_that_matters(compute):
    """On zeros the branches agree, which must not count as evidence."""
    check(compute, (randn(3, 2),), (torch.zeros(1, 2),), (randn(1, 5),), compilations=2)


def test_a_branch_within_the_branch_for_one(tmp_path):
    def compute(x):
        return x * 2 if x.shape[0] == 1 and x.shape[1] > 100 else x * 3

    calls = [(randn(shape),) for shape in ((3, 4), (1, 5), (1, 200), (1, 6))]
    check(compute, *calls, compilations=2).save(tmp_path / "m.anyshape")
    loaded = anyshape.load(tmp_path / "m.anyshape")
    assert loaded(torch.ones(1, 9))["output"].max() == 3
    with pytest.raises(anyshape.InputError, match="<= 100"):
        loaded(torch.ones(1, 200))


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
    assert "int" not in globals()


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


def test_results_that_are_inputs_or_each_other():
    module = Function(lambda x, y: (x.add_(1), y, z := y * 2, z, y.clone()))
    model, x, y = anyshape.compile(module, (randn(3), randn(3))), torch.zeros(4), randn(4)
    got = model(x, y)
    assert got[0] is x and got[1] is y and got[2] is got[3] and got[4].data_ptr() != y.data_ptr()
    assert_same(got, (torch.ones(4), y, y * 2, y * 2, y))


def test_a_write_that_depends_on_strides_is_refused():
    module = Function(lambda x, y: x.contiguous().add_(y.neg_()) * 2)
    model, y = anyshape.compile(module, (randn(3, 2), randn(3, 2))), torch.ones(2, 4).t()
    assert_same((model(torch.zeros(4, 2), y), y), (torch.full([4, 2], -2.0), -torch.ones(4, 2)))
    with pytest.raises(anyshape.InputError, match="must be contiguous"):
        model(randn(2, 4).t(), y)


@pytest.mark.parametrize("compute", [lambda x: x.unsqueeze_(0) * 2, lambda x: x.t_() * 2])
def test_an_input_cannot_change_its_shape(compute):
    with pytest.raises(anyshape.ModelError, match="changes the shape of input 'args_0' in place"):
        anyshape.compile(Function(compute), (torch.ones(3, 3),))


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
    assert not hasattr(torch.SymInt, "sqrt")


def test_float_constants_are_told_apart_by_their_bits():
    calls = [(torch.ones(2), float(text)) for text in ("0.0", "-0.0", "nan", "nan")]
    model = check(lambda x, number: x / number, *calls, compilations=3)
    assert len(model._traced) == 3


def test_the_module_runs_once_for_a_size_of_one():
    calls = []
    module = Function(lambda x: calls.append(x.shape) or x + 1)
    model = anyshape.compile(module, (randn(3, 2),))
    calls.clear()
    for shape in ((4, 5), (1, 5), (1, 7), (1, 5)):
        model(randn(shape))
    assert calls == [(1, 5)]


def test_broadcasting_after_equal_examples():
    check(torch.add, (randn(3, 2), randn(3, 2)), (randn(4, 2), randn(1, 2)), compilations=2)


def test_bad_calls_leave_the_model_usable():
    layer, x = nn.Linear(4, 2), randn(3, 4)
    model = anyshape.compile(layer, x, shapes={"input": ["1~8", None]})
    for args, kwargs, message in [
        ((randn(3, 5),), {}, r"must be float32\[input_0, 4\].*cannot be traced"),
        ((randn(9, 4),), {}, "input_0 <= 8"),
        ((), {"x": x}, "unknown input 'x'"),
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
    assert (model.stats.compilations, model.constraints) == (1, [])


def test_each_value_of_a_plain_size_is_traced_with_a_warning():
    with pytest.warns(UserWarning, match="traced 6 times"):
        check(lambda x: x / len(x), *((randn(n),) for n in range(2, 8)), compilations=6)


def test_what_cannot_be_traced():
    with pytest.raises(anyshape.ModelError, match="needs example_inputs"):
        anyshape.compile(nn.ReLU())
    with pytest.raises(anyshape.ModelError, match=r"test_modules.py:\d+.*torch.cond"):
        anyshape.compile(Function(lambda x: x if x.sum() > 0 else -x), randn(3))


def test_changes_to_the_module_are_never_stale():
    module = nn.Sequential(nn.Linear(300, 200), nn.LeakyReLU(0.1), nn.Dropout()).eval()
    x, first = randn(3, 300), module[0]
    model = anyshape.compile(module, x)
    changes = [
        lambda: first.weight[5, 7].add_(1),
        lambda: first.load_state_dict(nn.Linear(300, 200).state_dict()),
        lambda: first.weight.data.mul_(2),
        lambda: first.bias.data[77].fill_(5),
        lambda: setattr(first.weight, "data", randn(200, 300)),
        lambda: setattr(first, "bias", nn.Parameter(randn(200))),
        lambda: setattr(module[1], "negative_slope", 0.5),
        lambda: module.__setitem__(1, nn.Tanh()),
        lambda: first.register_forward_hook(lambda _, __, y: y / 9),
    ]
    with torch.no_grad():
        for count, change in enumerate(changes, 2):
            change()
            assert_same(model(x), module(x))
            assert_same(model(x), module(x))
            assert model.stats.compilations == count
        module.train()
        with pytest.raises(anyshape.ModelError, match="eval"):
            model(x)
        module.eval()
        assert_same(model(x), module(x))
    assert model.stats.compilations == count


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
    with pytest.raises(anyshape.InputError, match="cannot share memory"):
        model(x, x)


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
