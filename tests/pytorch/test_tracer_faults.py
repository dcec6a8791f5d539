"""Programs that torch's own tracer records wrongly, and views that address a storage."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch_modules import assert_same

pytestmark = pytest.mark.filterwarnings("error:anyshape leaves")


@torch.no_grad()
def agree(function, *shapes):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="anyshape", dynamic=True)
    for x in map(randn, shapes):
        torch.manual_seed(1)
        wanted = function(x)
        torch.manual_seed(1)
        assert_same(compiled(x), wanted)


def test_sizes_are_rounded_as_in_python():
    def compute(x):
        n = x.shape[0]
        return x + round(n, -1), x * 2 if round(n, -1) == 20 else x - round(n, 1)

    agree(compute, 14, 15, 25, 26, 35, 4)


def test_sizes_are_floor_divided_as_in_python():
    agree(lambda x: (x + x.shape[0] // 0.1, x + x.shape[0] / 10 // 0.1), 3, 7, 12)


def test_a_write_through_unfold_keeps_what_lies_between_the_windows():
    def compute(x):
        y = x.T * 1
        y.unfold(1, 2, 3).mul_(2)
        y.unfold(0, 2, 2).add_(1)
        return y

    agree(compute, (8, 4), (13, 7))


def test_a_write_through_overlapping_windows_is_refused():
    def compute(x):
        y = x * 1
        y.as_strided((3, 3), (1, 1)).copy_(x[:3])
        return y

    torch.compiler.reset()
    with pytest.raises(UserWarning, match="cannot overlap"):
        torch.compile(compute, backend="anyshape")(randn(8))


def test_as_strided_addresses_the_storage():
    def compute(x):
        y, (rows, columns) = x + 1, x.shape
        column = y[1:, 1:].as_strided((rows - 1,), (columns,)) * 1
        before = y[2].as_strided((2, 2), (1, 2), 1) * 1
        y.as_strided((rows,), (columns,), 1).mul_(-2)
        return column, before, y

    agree(compute, (3, 4), (6, 7))


def test_interpolation_and_dropout_are_those_of_eager_mode():
    def compute(x):
        return (
            F.interpolate(x, scale_factor=(1.05, 2.1)),
            F.interpolate(x, scale_factor=1.05, mode="bilinear"),
            F.dropout(x.mT, 0.3),
        )

    agree(compute, (2, 2, 5, 6), (2, 2, 23, 11))


def test_narrow_starts_where_a_tensor_says():
    agree(lambda x: x.narrow(0, x[:3].argmax(), 2) * 2, 5, 9)
