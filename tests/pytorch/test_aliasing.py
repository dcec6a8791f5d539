"""Results have the strides and share the memory that they do in eager mode."""

import warnings

import pytest
import torch
from torch import randn
from torch_modules import Function, assert_same


def layout(tensors):
    """For each, its strides along axes that have one, and the first that it shares memory with."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    strides = [[s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1] for x in tensors]
    return strides, list(map(storages.index, storages))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: (x[:, x.shape[1] // 2 :], x, x.clone()),
        lambda x: (x.add_(1)[1:].t(), x * 2),
        lambda x: ((y := x.t() * 2), y[1], y.t(), y),
        lambda x: ((x + 1)[:, ::2], (x * 3)[0].expand(2, -1)),
        lambda x: (x.unsqueeze_(0) * 2,),
    ],
    ids=["input", "written", "shared", "gaps", "reshaped"],
)
def test_views_stay_views(way, compute):
    warnings.filterwarnings("ignore", "anyshape leaves the code")  # Dynamo breaks at `unsqueeze_`
    model = way(Function(compute), randn(3, 4))
    for rows, columns in ((3, 4), (5, 6), (2, 9)):
        whole = randn(rows + 1, columns)
        ours, theirs = whole.clone()[1:], whole.clone()[1:]
        got, wanted = [ours, *model(ours)], [theirs, *compute(theirs)]
        assert_same(got, wanted)
        assert layout(got) == layout(wanted)


def test_a_write_that_depends_on_strides(way):
    module = Function(lambda x: x.contiguous().add_(1) * 2)
    model = way(module, randn(3, 2))
    for x, after in ((torch.zeros(4, 2), 1), (torch.zeros(2, 4).t(), 0)):
        assert_same((model(x), x), (torch.full([4, 2], 2.0), torch.full([4, 2], 1.0 * after)))


def test_a_written_input_that_overlaps_another(way):
    module, whole = Function(lambda a, b: a.neg_() + b), torch.arange(5.0)
    model = way(module, (randn(3), randn(3)))
    model(randn(3), randn(3))
    with pytest.warns(UserWarning, match="share memory"):
        assert model(whole[:3], whole[1:4]).tolist() == [-1, -3, 1]


def test_complex_inputs_and_results(way):
    module, x = Function(lambda x: (x * x).t()), randn(3, 4, dtype=torch.complex64)
    assert_same(way(module, x)(x.conj()), (x.conj() ** 2).t())


def test_the_gaps_of_a_result_hold_no_old_memory(way):
    x = randn(4, 500)
    model = way(Function(lambda x: (x * 2)[:, 0]), x)
    for _ in range(3):
        torch.full([4, 500], 1234.0)
        assert 1234 not in model(x).as_strided([2000], [1])
