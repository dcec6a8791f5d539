"""Index arithmetic with which kernels split their work into tasks and row tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from anyshape.backends.cpu.frame import KernelFunction
from anyshape.backends.llvm.ir import I64, Function, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.loops import Axis


def count_of(function: KernelFunction, axes: Sequence[Axis]) -> Value:
    return math.prod(
        (function.sizes(axis.extent) for axis in axes), start=function.fn.constant(1, I64)
    )


def bind_flat(sizes: Sizes, axes: Sequence[Axis], flat: Value) -> None:
    """Sets `axes` to the point that is number `flat` in row-major order."""
    for axis in reversed(axes[1:]):
        extent = sizes(axis.extent)
        sizes.values[axis], flat = flat % extent, flat / extent
    if axes:
        sizes.values[axes[0]] = flat


def ceil_div(count: Value, unit: Value | int) -> Value:
    return (count + (unit - 1)) / unit


@contextmanager
def row_tiles(
    fn: Function, start: Value, stop: Value, most: int
) -> Iterator[tuple[Value, Value, Value]]:
    """Loops over (number, first row, end row) of even tiles: 7 rows are 4 and 3, not 6 and 1."""
    count = ceil_div(stop - start, most)
    each, extra = (stop - start) / count, (stop - start) % count
    with fn.loop(0, count, opaque=True) as number:
        first = start + each * number + fn.min(number, extra)
        yield number, first, first + each + (number < extra).to(I64)
