"""Lowerings of interpolation. Coordinates are computed as in torch, so that they round alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anyshape import dims
from anyshape.dims import Condition, Size, eq, le
from anyshape.frontends.aten.calls import Call, Number, lowers
from anyshape.frontends.aten.operators.sizes import whole
from anyshape.frontends.layers import resampling, sampling
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.slicing import repeat_elements
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float, widened
from anyshape.primitives.base import replaced

_NEAREST = [
    f"{kind}{rank}d"
    for kind in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
_SMOOTH = (
    "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
    "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa",
)  # fmt: skip
_SMALL_IMAGE = 128  # the height and the width together


@lowers(*(f"{name} {name}.vec" for name in (*_NEAREST, *_SMOOTH)))
def resize(c: Call, x: Value, counts: Sequence[Size] | None, *options: Any) -> Value:
    b, is_nearest, lengths = c.b, "nearest" in c.op, c.b.shape_of(x)[2:]
    aligned, given = (False, options) if is_nearest else (options[0], options[1:])
    scales = (given[0] or [None] * len(lengths)) if c.op.endswith(".vec") else given
    counts = counts or [_scaled(c, *pair) for pair in zip(lengths, scales, strict=True)]
    order = resampling.resizing_order(x, range(2, x.rank))
    y = b.transpose(x, order)
    if not is_nearest:
        y = b.cast(y, widened(x.dtype) if is_float(x.dtype) else FLOAT32)
    for axis, (length, count, scale) in enumerate(zip(lengths, counts, scales, strict=True), 2):
        if is_nearest:
            y = _nearest(c, y, order.index(axis), count, scale, dims.total(counts))
        elif not (c.facts.same(length, count) and scale in (None, 1)):
            y = _smooth(c, y, order.index(axis), count, scale, aligned)
    if not is_float(x.dtype) and not is_nearest:
        y = Formula(b, y).apply("round").clip(0, 255).value
    return b.transpose(y, [order.index(axis) for axis in range(x.rank)])


@lowers(*(f"{name}_backward" for name in _NEAREST))
def nearest_backward(
    c: Call, gradient: Value, counts: Sequence[Size], shape: Sequence[Size], *scales: Any
) -> Value:
    """Sums each element's copies, one axis at a time."""
    b, y = c.b, c.wide(gradient)
    for axis, (length, count, scale) in enumerate(zip(shape[2:], counts, scales, strict=True), 2):
        if times := _repeats(c, length, count, scale):
            copies = b.reshape(y, replaced(y.shape, axis, length, times))
            y = b.reduce("sum", copies, [axis + 1], keepdims=False)
            continue
        places = [b.iota(size, each, y.rank) for each, size in enumerate(y.shape)]
        places[axis] = _nearest(c, b.iota(length, axis, y.rank), axis, count, scale, 0)
        y = b.scatter(b.full(replaced(y.shape, axis, length), 0, y.dtype), places, y, "add")
    return y


def _repeats(c: Call, length: Size, count: Size, scale: Number | None) -> int | None:
    """Only the reciprocal of a power of two is exact, so other factors may round to a neighbour."""
    times = dims.exact_quotient(c.facts.simplify(count), c.facts.simplify(length))
    if isinstance(times, int) and times.bit_count() == 1 and scale in (None, times):
        return times
    return None


def _scaled(c: Call, length: Size, scale: Number) -> Size:
    if isinstance(scale, int | float) and float(scale).is_integer():
        return length * int(scale)
    count = whole(c, c.b.mul(c.tensor(length, FLOAT64), c.tensor(scale, FLOAT64)))
    c.facts.require(le(0, count), "a size cannot be negative")
    return count


def _step(c: Call, length: Size, count: Size, scale: Number | None, dtype: DType) -> Formula:
    """How far apart neighbours of the output are in the input."""
    if scale is None:
        return Formula(c.b, c.tensor(length, dtype)) / count
    return (1 / Formula(c.b, c.tensor(scale, FLOAT64))).to(dtype)


def _holds(c: Call, condition: Condition) -> Formula:
    return Formula(c.b, c.tensor(c.facts.simplify(condition.truth), BOOL))


def _nearest(
    c: Call, x: Value, axis: int, count: Size, scale: Number | None, sum_of_counts: Size
) -> Value:
    b, length = c.b, c.b.shape_of(x)[axis]
    if times := _repeats(c, length, count, scale):
        return repeat_elements(b, x, axis, times)
    target = Formula(b, b.iota(count)).to(FLOAT32) + (0.5 if "exact" in c.op else 0)
    step = _step(c, length, count, scale, FLOAT32)
    if scale is not None and c.op.startswith("upsample_nearest2d"):
        # torch's kernel for small images ignores the scale of an axis that stays or doubles.
        is_small = _holds(c, le(sum_of_counts, _SMALL_IMAGE))
        for factor in (1, 2):
            step = (is_small & _holds(c, eq(count, factor * length))).choose(1 / factor, step)
    source = (target * step).to(INT64).min(length - 1)
    return b.gather(x, source.stored().value, axis)


def _smooth(
    c: Call, x: Value, axis: int, count: Size, scale: Number | None, aligned: bool
) -> Value:
    b, length, antialias = c.b, x.shape[axis], "_aa" in c.op
    target = Formula(b, b.iota(count)).to(x.dtype)
    if aligned:
        spread = Formula(b, c.tensor(length - 1, x.dtype)) / dims.maximum(count - 1, 1)
        step = Formula(b, b.sizes(count)).apply("eq", 1).choose(0, spread)
    else:
        step = _step(c, length, count, scale, x.dtype)
        if scale is not None and (antialias or "linear" in c.op):
            # These kernels of torch copy an axis that keeps its length, whatever the scale.
            step = _holds(c, eq(count, length)).choose(1, step)
    source = step * target if aligned and not antialias else step * (target + 0.5) - 0.5
    cubic = (-0.5 if antialias else -0.75) if "cubic" in c.op else None
    source = source if cubic or antialias else source.max(0)  # which decides the taps of weight 0
    sharpness = (1 / step).min(1) if antialias else None
    return resampling.interpolate(x, axis, source, cubic, sharpness, antialias)


@lowers("grid_sampler grid_sampler_2d grid_sampler_3d")
def sample(c: Call, x: Value, grid: Value, mode: int, padding: int, aligned: bool) -> Value:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    is_volume, given = x.rank == 5, Formula(c.b, grid)
    if modes[mode] != "cubic" and (padding or is_volume):
        # torch moves a point that has no place to an edge, or out of a volume that ends in zeros.
        has_place = given.apply("eq", given) if padding == 1 else abs(given) < math.inf
        grid = has_place.choose(given, (1 if is_volume else -1) if padding else 4).value
    if (modes[mode], paddings[padding]) == ("nearest", "reflection"):
        # torch reflects a point before it rounds it, which decides where a tie goes.
        points = Formula(c.b, grid).to(widened(grid.dtype))
        reflected = 1 - abs(abs(points + 1).apply("rem", 4) - 2)
        grid = (abs(points) <= 1).choose(points, reflected).value
        return sampling.sample_grid(c.b, x, grid, "nearest", "border", aligned)
    return sampling.sample_grid(c.b, x, grid, modes[mode], paddings[padding], aligned)
