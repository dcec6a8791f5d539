"""Image resizing, one axis at a time."""

from __future__ import annotations

from collections.abc import Collection

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.float_sizes import truncated
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.interpolation import (
    cubic_weight,
)
from anyshape.frontends.layers.sampling import sampled_type
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT64, INT64
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced

_ENOUGH_CHANNELS, _ENOUGH_ROWS = 8, 16


def resizing_order(x: Value, axes: Collection[int]) -> list[int]:
    """With the channels innermost, each gathered element is a whole vector."""
    interleave = x.rank > 2 and 1 not in axes and dims.estimate(x.shape[1]) >= _ENOUGH_CHANNELS
    return [0, *range(2, x.rank), 1] if interleave else list(range(x.rank))


def whole_size(b: GraphBuilder, real: Formula) -> Size:
    size = b.item(truncated(b, real.value, INT64))
    b.facts.require(le(0, size), "a size cannot be negative")
    return size


def interpolate(
    x: Value,
    place: int,
    source: Formula,
    cubic: float | None,
    sharpness: Formula | None = None,
    excludes_outside: bool = False,
) -> Value:
    """Samples axis `place` at the coordinates `source`: linear, or with the coefficient `cubic`.

    A `sharpness` below 1 widens the filter against aliasing. The result has the `sampled_type`.
    """
    b, length, count = source.b, x.shape[place], source.value.count
    if place == x.rank - 1 > 2 and dims.estimate(x.shape[-2]) >= _ENOUGH_ROWS:
        # Two transpositions cost less than gathering each tap of each pixel.
        rows = Formula(b, x).stored().value if x.operands else x
        columns = Formula(b, b.moveaxis(rows, -1, -2)).stored().value
        y = interpolate(columns, place - 1, source, cubic, sharpness, excludes_outside)
        return b.moveaxis(y, -2, -1)
    radius, normalises = 1 if cubic is None else 2, excludes_outside or sharpness is not None
    is_widened = sharpness is not None
    if sharpness is None:
        sharpness = Formula(b, b.scalar(1, source.value.dtype))
    reach = whole_size(b, (radius / (sharpness > 0).choose(sharpness, 1)).apply("ceil"))
    # The tables have a row for each tap, so that neighbouring results read them in vectors.
    source, offsets = source.reshape(1, count), Formula(b, b.iota(2 * reach, 0, 2)) + (1 - reach)
    taps = source.apply("floor") + offsets.to(source.value.dtype)
    distance = abs(taps - source) * sharpness
    if cubic is None:
        weights = (1 - distance).max(0)
    else:
        distance = distance.to(FLOAT64)
        weights = cubic_weight(distance, cubic)
    if excludes_outside:
        weights = ((taps >= 0) & (taps < length)).choose(weights, 0)
    if normalises:
        sums = weights.reduce("sum", 0)
        weights = weights / sums.apply("eq", 0).choose(1, sums)
    samples = b.gather(x, taps.to(INT64).clip(0, length - 1).stored().value, place)
    samples = b.cast(samples, sampled_type(x))
    weights = (
        weights.to(samples.dtype)
        .stored()
        .reshape(*replaced([1] * x.rank, place, *taps.value.shape))
    )
    terms = weights * samples
    if is_widened:  # spare taps lie outside the filter, where a NaN must not count
        terms = weights.apply("eq", 0).choose(0, terms)
    return terms.reduce("sum", place, keepdims=False).value
