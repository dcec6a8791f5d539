"""Winograd convolution for wide layers whose filters are a line of 3 to 7 taps, with stride 1.

A tile of 8 inputs gives `9 - taps` outputs for 8 multiplications: with 5 taps, in place of 20. As
in two dimensions, a call whose input has an outlier, an infinity or a NaN takes the direct sum.
"""

from __future__ import annotations

import numpy as np

from anyshape import dims
from anyshape.dims import Size, product
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.passes.dynamic_range import has_no_spikes
from anyshape.passes.rewrite import remade
from anyshape.primitives import GraphBuilder, build_if
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.tile_transform import TileTransform
from anyshape.primitives.views import Reshape, Transpose, View, Window

_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # and infinity
_SIDE = len(_POINTS) + 1
_LEAST_SAVING = 300  # multiplications for each number that is transformed
_LARGEST_FILTERS = 512 * 512  # channels times outputs; both forms are kept
_FEWEST_TILES = 12  # below this, the larger filters are not worth reading


def convolve_line(b: GraphBuilder, patches: Value, filters: Value) -> Value | None:
    """Returns `patches @ filters`, if that is such a convolution and the transforms pay."""
    window = _only_window(patches)
    if window is None or window.is_static or not (filters.is_static and filters.dtype == FLOAT32):
        return None
    assert isinstance(window.op, Window)
    (image,), axis, taps = window.operands, window.op.axis, window.op.size
    if not isinstance(taps, int) or not 3 <= taps < _SIDE:
        return None
    channels, outputs = dims.floordiv(filters.shape[0], taps), filters.shape[1]
    assert isinstance(channels, int) and isinstance(outputs, int)
    step, length = _SIDE + 1 - taps, window.op.count
    saving = channels * outputs * (taps - _SIDE / step)
    if saving <= _LEAST_SAVING * (channels + outputs) or channels * outputs > _LARGEST_FILTERS:
        return None
    # The last axes of `image` are its channels, and then those of size 1 from other windows.
    rank = (patches.operands[0].rank + 2) // 2
    outer, inner = product(image.shape[:axis]), product(image.shape[axis + 1 : rank - 1])
    lines = b.reshape(_in_same_order(image), (outer, image.shape[axis], inner, channels))
    tiles, by_tap = dims.ceildiv(length, step), b.reshape(filters, (taps, channels, outputs))

    def directly(r: GraphBuilder) -> list[Value]:
        sums = r.emit(MatMul(), remade(r, patches, View), filters)
        return [_padded(r, r.reshape(sums, (outer, length, inner, outputs)), step * tiles)]

    is_worth = dims.le(_FEWEST_TILES, outer * tiles * inner).truth
    (result,) = build_if(
        b,
        is_worth * has_no_spikes(b, lines, by_tap, step - 1),
        lambda r: [_convolve(r, remade(r, lines, View), by_tap, step, tiles)],
        directly,
        informs=False,
    )
    return b.reshape(b.slice(result, 1, 0, length), (patches.shape[0], outputs))


def _only_window(patches: Value) -> Value | None:
    """The one window longer than 1 among those that the rows of `patches` are, channels-last."""
    if not isinstance(patches.op, Reshape) or patches.rank != 2:
        return None
    x = patches.operands[0]
    spatial = (x.rank - 2) // 2
    if x.op != Transpose((*range(spatial + 1), *range(spatial + 2, x.rank), spatial + 1)):
        return None
    if product(x.shape[spatial + 1 :]) != patches.shape[1]:
        return None
    long = []
    for axis in range(spatial, 0, -1):
        x = x.operands[0]
        size = x.shape[-1]
        if x.op != Window(axis, x.shape[axis], size, 1, 1):
            return None
        if x.shape[axis] != x.operands[0].shape[axis] - size + 1:
            return None
        long += [x] if size != 1 else []
    return long[0] if len(long) == 1 else None


def _in_same_order(x: Value) -> Value:
    """Looks behind a transpose that only moves axes of size 1."""
    if not isinstance(x.op, Transpose):
        return x
    moved = [axis for axis, size in zip(x.op.order, x.shape, strict=True) if size != 1]
    return x.operands[0] if moved == sorted(moved) else x


def _padded(b: GraphBuilder, lines: Value, length: Size) -> Value:
    return b.pad(lines, 1, 0, b.facts.simplify(length - lines.shape[1]))


def _convolve(b: GraphBuilder, lines: Value, filters: Value, step: int, tiles: Size) -> Value:
    (outer, _, inner, channels), (taps, _, outputs) = lines.shape, filters.shape
    inputs, weights, results = map(_transform, _toom_cook(step), (0, 0, 2))
    padded = _padded(b, lines, step * tiles + taps - 1)
    left = b.emit(inputs, b.moveaxis(b.emit(Window(1, tiles, _SIDE, step, 1), padded), -1, 0))
    rows = b.reshape(left, (_SIDE, outer * tiles * inner, channels))
    products = b.emit(MatMul(), rows, b.emit(weights, filters))
    tiled = b.moveaxis(b.reshape(products, (_SIDE, outer, tiles, inner, outputs)), 0, 2)
    return b.reshape(b.emit(results, tiled), (outer, tiles * step, inner, outputs))


def _toom_cook(step: int) -> tuple[Array, Array, Array]:
    """The matrices for inputs, filters and results that give `step` outputs."""

    def powers(count: int) -> Array:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    others = [np.poly(np.delete(_POINTS, n)) for n in range(len(_POINTS))]
    divisors = [*map(np.polyval, others, _POINTS), 1]
    inputs = np.array([*([*each[::-1], 0] for each in others), np.poly(_POINTS)[::-1]])
    return inputs, powers(_SIDE + 1 - step) / np.c_[divisors], powers(step).T


def _transform(matrix: Array, axis: int) -> TileTransform:
    return TileTransform(tuple(tuple(map(float, row)) for row in matrix), line=axis)
