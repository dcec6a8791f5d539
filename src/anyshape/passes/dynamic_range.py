"""The run-time test that keeps Winograd's convolution from spreading an outlier.

Its rounding error follows the largest number in a tile, where that of the direct sum follows the
largest in a window. The two are alike only if no pixel is far above any window.
"""

from __future__ import annotations

import math

import numpy as np

from anyshape.dims import Size, floordiv, terms_of
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.views import Copy, Window

# Between the norms of two pixels. The largest error is about 1e-5 of the quieter one's outputs,
# times their ratio. In ResNet-50 that stays below 8.
_WIDEST_RATIO = 16
# Where the weighted squares are finite, with no weight below this, no transform overflows.
_LEAST_WEIGHT = 2.0**-20
_LARGEST_FLOAT = 2.0**127
_STREAMS = 8


def has_narrow_range(b: GraphBuilder, image: Value, filters: Value) -> Size:
    """1 if each padded, channels-last image is finite and has no outlier, and else 0.

    `filters` is `[9, channels, outputs]`. A channel counts by its largest weight, so that one in
    other units hides no outlier.
    """
    weighted = b.mul(image, _largest_weights(b, filters))
    pixels = b.emit(Copy(), b.reduce("sum", b.mul(weighted, weighted), [3], keepdims=False))
    windows = pixels
    for axis in (1, 2):
        windows = b.emit(Window(axis, pixels.shape[axis] - 2, 3, 1, 1), windows)
    quietest = b.reduce("min", b.reduce("max_number", windows, [3, 4], False), [1, 2])
    limit = b.apply("min", b.mul(quietest, _WIDEST_RATIO**2), _LARGEST_FLOAT)
    fits = b.apply("le", b.reduce("max", pixels, [1, 2]), limit)  # not if either is NaN
    return b.item(b.reduce("min", fits, [0], keepdims=False))


def has_no_spikes(b: GraphBuilder, lines: Value, filters: Value, reach: int) -> Size:
    """The same for filters `[taps, channels, outputs]` that run along axis 1 of `lines`.

    A window is only compared with what lies within `reach`, since a signal may well fade out.
    """
    taps, weighted = filters.shape[0], b.mul(lines, _largest_weights(b, filters))
    norms = b.emit(Copy(), b.reduce("sum", b.mul(weighted, weighted), [3], keepdims=False))

    def peaks(margin: int) -> Value:
        padded, count = b.pad(norms, 1, margin, margin), norms.shape[1] - taps + 1
        return b.reduce("max", b.emit(Window(1, count, taps + 2 * margin, 1, 1), padded), [3])

    limit = b.apply("min", b.mul(peaks(0), _WIDEST_RATIO**2), _LARGEST_FLOAT)
    return b.item(b.reduce("min", b.apply("le", peaks(reach), limit), range(4), keepdims=False))


def _largest_weights(b: GraphBuilder, filters: Value) -> Value:
    """Live filters are read as models store them, a few outputs at a time, so that they stream."""
    if filters.is_static:  # NumPy is done sooner than three kernels are compiled
        return b.constant(np.abs(b.evaluate(filters)).max((0, 2), initial=_LEAST_WEIGHT))
    taps, channels, outputs = filters.shape
    group = math.gcd(_STREAMS, *(factor for _, factor in terms_of(outputs)))
    shape = floordiv(outputs, group), group, channels * taps
    largest = b.apply("abs", b.reshape(b.transpose(filters, (2, 1, 0)), shape))
    for axis in (1, 0):
        largest = b.emit(Copy(), b.reduce("max_number", largest, [axis], keepdims=False))
    largest = b.reduce("max_number", b.reshape(largest, (channels, taps)), [1], keepdims=False)
    return b.emit(Copy(), b.apply("max", largest, _LEAST_WEIGHT))
