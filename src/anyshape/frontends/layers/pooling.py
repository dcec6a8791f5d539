"""Pooling, as reductions over windows of a channels-last tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.windows import (
    Sliding,
    channels_first,
    channels_last,
    kernel_axes,
    patches,
    slide,
)
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import INT64, is_float, widened
from anyshape.loops.functions import REDUCTIONS, identity_of
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import numbers
from anyshape.primitives.views import Window

_NOWHERE = np.iinfo(INT64).max
_MANY_OVERLAPS = 64  # with an element in so many windows, each axis is reduced on its own
_RUN = 8
_ENOUGH_CHANNELS = 8  # to fill most of a vector


def rounded_up(window: Sliding) -> Sliding:
    """`ceil_mode` is more padding: enough to finish a last window that starts within the input."""
    if window.given_count is not None:
        return window
    after = dims.minimum(window.after + window.stride - 1, window.span - 1)
    return replace(window, after=dims.maximum(window.after, after))


def pool_maxima(b: GraphBuilder, x: Value, windows: Sequence[Sliding]) -> Value:
    return channels_first(b, _reduce_windows(b, "max", channels_last(b, x), windows))


def _reduce_windows(b: GraphBuilder, kind: str, x: Value, windows: Sequence[Sliding]) -> Value:
    fill, sizes = identity_of(kind, x.dtype), [window.size for window in windows]
    taps, step = dims.product(sizes), math.prod(window.stride for window in windows)
    if not isinstance(taps, int) or taps < _MANY_OVERLAPS * step:
        return b.reduce(kind, patches(b, x, windows, fill), kernel_axes(windows), keepdims=False)
    is_planar = dims.estimate(x.shape[-1]) < _ENOUGH_CHANNELS
    y = Formula(b, channels_first(b, x) if is_planar else x)
    for axis, window in enumerate(windows, 1 + is_planar):
        padded = b.pad(y.value, axis, window.before, window.after, fill)
        y = _reduce_in_stages(Formula(b, padded), kind, axis, window).stored()
    return channels_last(b, y.value) if is_planar else y.value


def _reduce_in_stages(x: Formula, kind: str, axis: int, window: Sliding) -> Formula:
    """Reduces runs of 8 elements, runs of 8 of those, and so on, so that windows share their work.

    A window then takes as many runs of each length as that digit of its size says.
    """
    b, (size,), dilation = x.b, numbers([window.size]), window.dilation
    if window.given_count is None:
        b.facts.require(le(window.span, window.padded), "a window must fit in its padded axis")

    def runs(y: Formula, start: int, count: Size, stride: int, taps: int, run: int) -> Formula:
        shifted = y.slice(axis, start, dims.maximum(y.value.shape[axis] - start, 0))
        view = b.emit(Window(axis, count, taps, stride, run * dilation), shifted.value)
        return Formula(b, view).reduce(kind, -1, keepdims=False)

    stages = {1: x}
    while size // (run := max(stages)) > 2 * _RUN * window.stride:
        count = dims.maximum(window.padded - (run * _RUN - 1) * dilation, 0)
        stages[run * _RUN] = runs(stages[run], 0, count, 1, _RUN, run).stored()
    parts, done = [], 0
    for run, y in reversed(stages.items()):
        if taps := (size - done) // run:
            parts.append(runs(y, done * dilation, window.count, window.stride, taps, run))
            done += taps * run
    return functools.reduce(lambda total, part: total.apply(REDUCTIONS[kind], part), parts)


def places_of_maxima(b: GraphBuilder, x: Value, windows: Sequence[Sliding], labels: Value) -> Value:
    """The least of `labels`, which has the shape of `x`, where a window has its maximum."""
    axes = kernel_axes(windows)
    elements = patches(b, channels_last(b, x), windows, identity_of("max", x.dtype))
    places = patches(b, channels_last(b, labels), windows, _NOWHERE)
    return channels_first(b, b.squeeze(place_of_maximum(b, elements, places, axes), axes))


def place_of_maximum(b: GraphBuilder, x: Value, places: Value, axes: Sequence[int]) -> Value:
    """The least of `places` where `x` is largest; or, as in torch, the greatest where it is NaN."""
    elements, own = Formula(b, x), Formula(b, places)
    keys = elements.apply("eq", elements.reduce("max", *axes)).choose(own, _NOWHERE)
    if not is_float(x.dtype):
        return keys.reduce("min", *axes).value
    least = elements.apply("ne", elements).choose(-1 - own, keys).reduce("min", *axes)
    return (least < 0).choose(-1 - least, least).value


def pool_means(
    b: GraphBuilder,
    x: Value,
    windows: Sequence[Sliding],
    counted: Sequence[Sliding] | None,
    fixed_divisor: int | None = None,
) -> Value:
    """Average pooling.

    The divisor counts the elements of `x` in each window, and the padding of `counted`.
    """
    wide = widened(x.dtype)
    total = _reduce_windows(b, "sum", b.cast(channels_last(b, x), wide), windows)
    divisor = b.unsqueeze(divisors(b, windows, counted, fixed_divisor, wide), [-1])
    return channels_first(b, b.cast(b.div(total, divisor), x.dtype))


def divisors(
    b: GraphBuilder,
    windows: Sequence[Sliding],
    counted: Sequence[Sliding] | None,
    fixed: int | None,
    dtype: DType,
) -> Value:
    """Those of `pool_means`, which broadcast to the positions."""
    divisor = b.scalar(fixed or 1, dtype)
    for axis, window in enumerate([] if fixed else windows, 1):
        start, length = (0, counted[axis - 1].padded) if counted else (window.before, window.length)
        counts = _counted(b, window, start, length, dtype)
        divisor = b.mul(divisor, b.reshape(counts, (counts.count, *[1] * (len(windows) - axis))))
    return divisor


def _counted(b: GraphBuilder, window: Sliding, start: Size, length: Size, dtype: DType) -> Value:
    """How many elements of each window are among the `length` from `start` of the padded axis."""
    if length == window.padded:
        return b.scalar(window.size, dtype)
    marks = b.pad(b.full([length], 1, dtype), 0, start, window.padded - start - length)
    return b.reduce("sum", slide(b, marks, 0, window), [1])
