"""Pooling, as reductions over windows of a channels-last tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.layers.windows import (
    Sliding,
    channels_first,
    channels_last,
    kernel_axes,
    patches,
    slide,
)
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import INT64, widened
from anyshape.loops.functions import identity_of
from anyshape.primitives import GraphBuilder


def rounded_up(window: Sliding) -> Sliding:
    """`ceil_mode` is more padding: enough to finish a last window that starts within the input."""
    if window.given_count is not None:
        return window
    after = dims.minimum(window.after + window.stride - 1, window.span - 1)
    return replace(window, after=dims.maximum(window.after, after))


def pool_maxima(b: GraphBuilder, x: Value, windows: Sequence[Sliding]) -> Value:
    elements = patches(b, channels_last(b, x), windows, identity_of("max", x.dtype))
    return channels_first(b, b.reduce("max", elements, kernel_axes(windows), keepdims=False))


def places_of_maxima(
    b: GraphBuilder, x: Value, windows: Sequence[Sliding], numbers: Value
) -> Value:
    """The least of `numbers`, which has the shape of `x`, where a window has its maximum."""
    axes, nowhere = kernel_axes(windows), np.iinfo(INT64).max
    elements = patches(b, channels_last(b, x), windows, identity_of("max", x.dtype))
    largest = b.reduce("max", elements, axes)
    places = patches(b, channels_last(b, numbers), windows, nowhere)
    wins = b.apply("or", b.apply("eq", elements, largest), b.apply("ne", elements, elements))
    return channels_first(b, b.reduce("min", b.where(wins, places, nowhere), axes, keepdims=False))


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
    elements = patches(b, b.cast(channels_last(b, x), wide), windows)
    total = b.reduce("sum", elements, kernel_axes(windows), keepdims=False)
    divisor = b.scalar(fixed_divisor or 1, wide)
    for axis, window in enumerate([] if fixed_divisor else windows, 1):
        start, length = (0, counted[axis - 1].padded) if counted else (window.before, window.length)
        counts = _counted(b, window, start, length, wide)
        divisor = b.mul(divisor, b.reshape(counts, (counts.count, *[1] * (x.rank - 1 - axis))))
    return channels_first(b, b.cast(b.div(total, divisor), x.dtype))


def _counted(b: GraphBuilder, window: Sliding, start: Size, length: Size, dtype: DType) -> Value:
    """How many elements of each window are among the `length` from `start` of the padded axis."""
    if length == window.padded:
        return b.scalar(window.size, dtype)
    marks = b.pad(b.full([length], 1, dtype), 0, start, window.padded - start - length)
    return b.reduce("sum", slide(b, marks, 0, window), [1])
