"""Image resampling: separable resizing, one axis at a time, and grid sampling."""

from __future__ import annotations

from collections.abc import Collection

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.float_sizes import truncated
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.interpolation import (
    Tap,
    cubic_taps,
    cubic_weight,
    linear_taps,
    total,
    weighted_corners,
)
from anyshape.frontends.layers.windows import channels_first, channels_last
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT64, INT64, is_float, widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import replaced

_ENOUGH_CHANNELS = 8


def framed(b: GraphBuilder, x: Value, margin: int = 0) -> Formula:
    """Returns `x` channels-last, padded with `margin` zeros for outside positions to clamp to."""
    image = b.cast(channels_last(b, x), widened(x.dtype) if is_float(x.dtype) else FLOAT64)
    for axis in range(1, x.rank - 1):
        image = b.pad(image, axis, margin, margin)
    return Formula(b, image).stored()


def sample_grid(
    b: GraphBuilder, x: Value, grid: Value, mode: str, padding: str, aligned: bool
) -> Value:
    """`mode` is nearest, linear or cubic; `padding` is zeros, border or reflection."""
    lengths, margin = x.shape[2:], int(padding == "zeros")
    points, taps = Formula(b, grid).to(widened(grid.dtype)), []
    for axis, length in enumerate(lengths):
        unit = points.slice(-1, len(lengths) - 1 - axis) + 1
        coordinate = unit / 2 * (length - 1) if aligned else (unit * length - 1) / 2
        if mode == "nearest":
            around = [Tap(coordinate.apply("round"), Formula(b, b.scalar(1, unit.value.dtype)))]
        else:
            around = linear_taps(coordinate) if mode == "linear" else cubic_taps(coordinate, -0.75)
        if padding == "reflection":
            around = [Tap(_reflect(place, length, aligned), weight) for place, weight in around]
        taps.append([Tap(place + margin, weight) for place, weight in around])
    batch, channels = b.iota(x.shape[0], 0, x.rank), b.iota(x.shape[1], -1, x.rank)
    y = total(weighted_corners(framed(b, x, margin), batch, taps, channels))
    return channels_first(b, y.to(x.dtype).value)


def _reflect(position: Formula, length: Size, aligned: bool) -> Formula:
    """Mirrors at the centres of the outer elements if `aligned`, else at their far edges."""
    period = dims.maximum(2 * length - 2 * aligned, 1)
    phase = position.to(INT64).apply("mod", period)
    return phase.min(-phase + (period - (not aligned))).to(position.value.dtype)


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

    A `sharpness` below 1 widens the filter against aliasing.
    """
    b, length, count = source.b, x.shape[place], source.value.count
    radius, normalises = 1 if cubic is None else 2, excludes_outside or sharpness is not None
    is_widened = sharpness is not None
    if sharpness is None:
        sharpness = Formula(b, b.scalar(1, source.value.dtype))
    reach = whole_size(b, (radius / (sharpness > 0).choose(sharpness, 1)).apply("ceil"))
    source = source.reshape(count, 1)
    taps = source.apply("floor") + (Formula(b, b.iota(2 * reach)) + (1 - reach)).to(
        source.value.dtype
    )
    distance = abs(taps - source) * sharpness
    if cubic is None:
        weights = (1 - distance).max(0)
    else:
        distance = distance.to(FLOAT64)
        weights = cubic_weight(distance, cubic)
    if excludes_outside:
        weights = ((taps >= 0) & (taps < length)).choose(weights, 0)
    if normalises:
        sums = weights.reduce("sum", 1)
        weights = weights / sums.apply("eq", 0).choose(1, sums)
    samples = b.gather(x, taps.to(INT64).clip(0, length - 1).stored().value, place)
    weights = (
        weights.to(x.dtype).stored().reshape(*replaced([1] * x.rank, place, *taps.value.shape))
    )
    terms = weights * samples
    if is_widened:  # spare taps lie outside the filter, where a NaN must not count
        terms = weights.apply("eq", 0).choose(0, terms)
    return terms.reduce("sum", place + 1, keepdims=False).value
