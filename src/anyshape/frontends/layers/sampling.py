"""Samples images at coordinates that are data."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from anyshape import dims
from anyshape.dims import Size, le, product
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.interpolation import Tap, cubic_taps, linear_taps, total
from anyshape.frontends.layers.windows import channels_first, channels_last
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT64, INT64, is_float, widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.regions import build_if

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_ENOUGH_CHANNELS = 8  # to fill most of a vector
_PIXELS_PER_GATHER = 3  # so many are transposed in the time that one is gathered


def sampled_type(x: Value) -> DType:
    return widened(x.dtype) if is_float(x.dtype) else FLOAT64


def pixels_of(b: GraphBuilder, x: Value, transposes: bool = True) -> Formula:
    """`x` as `[n, spatial..., c]`. If it `transposes`, many channels make a few vectors."""
    image = Formula(b, channels_last(b, x)).to(sampled_type(x))
    return image.stored() if transposes and _has_many_channels(x) else image


def laid_out(samples: Formula, x: Value) -> Formula:
    """Keeps the samples of `x` channels-last, so that their kernel's vectors are its pixels'."""
    return samples.stored() if _has_many_channels(x) else samples


def _has_many_channels(x: Value) -> bool:
    return dims.estimate(x.shape[1]) >= _ENOUGH_CHANNELS


def weighted_corners(
    image: Formula, batch: Value, taps: Sequence[Sequence[Tap]], channels: Value, is_framed: bool
) -> Iterator[Formula]:
    """The terms of an interpolation in `[n, spatial..., c]`.

    Outside the image are zeros if it `is_framed`, and else its edge.
    """
    b, lengths = image.b, image.value.shape[1:-1]
    for corner in itertools.product(*taps):
        places = [(tap.position, n) for tap, n in zip(corner, lengths, strict=True)]
        indices = [place.to(INT64).clip(0, n - 1).value for place, n in places]
        pixel = Formula(b, b.take(image.value, [batch, *indices, channels]))
        if is_framed:
            inside = ((place >= 0) & (place < n) for place, n in places)
            pixel = functools.reduce(operator.and_, inside).choose(pixel, 0)
        weight = functools.reduce(operator.mul, (tap.weight for tap in corner))
        yield weight.to(image.value.dtype) * pixel


def sample_grid(
    b: GraphBuilder, x: Value, grid: Value, mode: str, padding: str, aligned: bool
) -> Value:
    """`mode` is nearest, linear or cubic; `padding` is zeros, border or reflection."""
    lengths = x.shape[2:]

    def taps_along(points: Formula, axis: int, length: Size) -> list[Tap]:
        unit = points.slice(-1, len(lengths) - 1 - axis) + 1
        coordinate = unit / 2 * (length - 1) if aligned else (unit * length - 1) / 2
        if mode == "linear":  # the point is moved inside, and not its taps
            if padding == "reflection":
                coordinate = _reflect(coordinate, length, aligned)
            return linear_taps(coordinate if padding == "zeros" else coordinate.clip(0, length - 1))
        one = Formula(points.b, points.b.scalar(1, unit.value.dtype))
        taps = (
            [Tap(coordinate.apply("round"), one)]
            if mode == "nearest"
            else cubic_taps(coordinate, -0.75)
        )
        if padding == "reflection":
            return [Tap(_reflect(place, length, aligned), weight) for place, weight in taps]
        return taps

    def samples(r: GraphBuilder, transposes: bool) -> list[Value]:
        points = Formula(r, grid).to(widened(grid.dtype))
        taps = [taps_along(points, *pair) for pair in enumerate(lengths)]
        if mode == "linear" and _has_many_channels(x):
            taps = list(map(_tabulated, taps))
        batch, channels = r.iota(x.shape[0], 0, x.rank), r.iota(x.shape[1], -1, x.rank)
        is_framed = padding == "zeros" or mode == "linear"
        y = total(weighted_corners(pixels_of(r, x, transposes), batch, taps, channels, is_framed))
        return [laid_out(y.to(x.dtype), x).value]

    # An input of which little is read is left as it lies. Any other image costs its size anyway.
    reads = product(grid.shape[1:-1]) * _TAPS[mode] ** len(lengths)
    is_sparse = le(reads * _PIXELS_PER_GATHER, product(lengths)).truth
    test = is_sparse if x.op is None and _has_many_channels(x) else 0
    (y,) = build_if(b, test, lambda r: samples(r, False), lambda r: samples(r, True), False)
    return channels_first(b, y)


def _reflect(position: Formula, length: Size, aligned: bool) -> Formula:
    """Mirrors at the centres of the outer elements if `aligned`, else at their far edges."""
    period, edge = dims.maximum(2 * length - 2 * aligned, 1), 0 if aligned else -0.5
    phase = abs(position - edge).apply("rem", period)
    return phase.min(-phase + period) + edge


def _tabulated(taps: Sequence[Tap]) -> list[Tap]:
    """Stores two linear taps, so that they are computed in vectors, and not point by point."""
    first, share = taps[0].position.to(INT64).stored(), taps[1].weight.stored()
    return [Tap(first, 1 - share), Tap(first + 1, share)]
