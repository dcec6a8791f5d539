"""How scatter mean and its gradient line up values with an index."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array

FLOATS = ("float32", "float16", "bfloat16", "float64")
INDICES = ("int32", "int64")
OUT_OF_RANGE = "index {value} is out of range for {limit} targets"


class Layout(NamedTuple):
    """The index is `[before, length, after]`; its targets are `[before, targets, after]`.

    Each entry and each target has a row of `tail` elements.
    """

    before: Size
    length: Size
    after: Size
    tail: Size
    targets: Size

    @classmethod
    def of(
        cls, values: tuple[Size, ...], index: tuple[Size, ...], dim: int, targets: Size
    ) -> Layout:
        dim %= len(index)  # a negative `dim` counts from the rank of the index
        before, after = kit.product(index[:dim]), kit.product(index[dim + 1 :])
        return cls(before, index[dim], after, kit.product(values[len(index) :]), targets)

    @property
    def indices(self) -> Size:
        return self.before * self.length * self.after


def resolve_dim(call: kit.Call, values: Any, name: str) -> int:
    """`dim` as an axis. Checks that the index's other axes match the leading ones of `values`."""
    rank, dim = call.index.rank, call.dim
    call.require(1 <= rank <= values.rank, f"index must have rank 1 to {values.rank}, not {rank}")
    call.require(-rank <= dim < rank, f"dim must be in [{-rank}, {rank}), not {dim}")
    for axis in range(rank):
        if axis != dim % rank:
            same = kit.eq(call.index.shape[axis], values.shape[axis])
            call.require(same, f"index must match the leading axes of {name}")
    return int(dim % rank)


def require_targets(call: kit.Call, targets: Size) -> None:
    call.require(
        kit.le(kit.minimum(call.index.count, 1), targets), "an index has no target to point at"
    )


def in_range(k: kit.Kernel, index: kit.Scalar, targets: Size) -> kit.Scalar:
    wide = index.to(np.int64)
    return k.checked(wide, (wide >= 0) & (wide < targets), OUT_OF_RANGE, targets)


def positions(index: Array, dim: int) -> tuple[Array, ...]:
    """Where each position of `index` points, for NumPy's indexing."""
    grid: list[Any] = list(np.indices(index.shape))
    grid[dim] = index
    return tuple(grid)
