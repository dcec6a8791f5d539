"""Graphs that code bytes in the format `Nibbles`, and that decode them again."""

from __future__ import annotations

import numpy as np

from anyshape.dims import floordiv
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, INT32, UINT32
from anyshape.loops.weight_formats import Nibbles
from anyshape.primitives import GraphBuilder
from anyshape.primitives.views import Copy

_GROUP, _TOP, _LARGEST = Nibbles.group, 15, 127
# The grids that are tried: by how much the step is finer than one that spans the group, and by how
# many steps the grid is off its centre. Ten times as many would gain 2% of the error.
_FINER, _OFF_CENTRE = np.meshgrid([0, 1], [-0.3, -0.1, 0.1, 0.3])
_WORST_ERROR = 2**15 - 1  # it shares an int32 with a grid, and the best is far below it


def encode_nibbles(b: GraphBuilder, format: Nibbles, weights: Value) -> Value:
    """Codes rows of int8 within 127. Each group takes the grid with the least squared error."""
    *outer, length = weights.shape
    blocks = floordiv(weights.count, format.block)
    x = b.cast(b.reshape(weights, (2 * blocks, 1, _GROUP)), FLOAT32)
    low, high = (b.reduce(kind, x, [2]) for kind in ("min", "max"))
    finer, off = (b.constant(each.reshape(1, -1, 1), FLOAT32) for each in (_FINER, _OFF_CENTRE))
    step = _clamped(b, b.sub(b.apply("round", b.div(b.sub(high, low), _TOP)), finer), 1, 16)
    base = b.add(b.mul(b.add(high, low), 0.5), b.mul(b.sub(off, _TOP / 2), step))
    base = _clamped(b, b.apply("round", base), -_LARGEST, b.sub(_LARGEST, b.mul(step, _TOP)))
    miss = b.sub(b.sub(x, base), b.mul(_codes(b, x, step, base), step))
    error = b.apply("min", b.reduce("sum", b.mul(miss, miss), [2]), _WORST_ERROR)
    error, step, base = (b.cast(each, INT32) for each in (error, step, base))
    ranked = b.add(b.mul(error, 1 << 16), b.add(b.mul(b.apply("bit_and", base, 0xFF), 256), step))
    grids = b.emit(Copy(), b.apply("bit_and", b.reduce("min", ranked, [1]), 0xFFFF))
    step, base = (b.cast(each, FLOAT32) for each in _grid(b, grids))
    codes = b.reshape(b.cast(_codes(b, x, step, base), INT32), (blocks, 8, 8))
    parts = (b.reshape(grids, (blocks, 1, 2)), [0, 16]), (codes, format.shifts)
    words = [
        b.reduce("sum", b.apply("shift_left", fields, b.constant(shifts, INT32)), [2])
        for fields, shifts in parts
    ]
    stored = b.bitcast(b.concat(words, 1), UINT32)
    return b.reshape(stored, (*outer, floordiv(length, format.block) * format.block_elements))


def decode_nibbles(b: GraphBuilder, format: Nibbles, stored: Value) -> Value:
    """Returns the weights as int32."""
    *outer, length = stored.shape
    blocks = floordiv(length, format.block_elements)
    words = b.reshape(b.bitcast(stored, INT32), (*outer, blocks, format.block_elements))
    header = b.unsqueeze(b.slice(words, -1, 0, 1), [-1, -2])
    step, base = _grid(b, b.apply("shift_right", header, b.constant([[[0]], [[16]]], INT32)))
    fields = b.reshape(b.slice(words, -1, 1, 8), (*outer, blocks, 2, 4, 1))
    codes = b.apply("shift_right", fields, b.constant(format.shifts, INT32))
    weights = b.add(b.mul(b.apply("bit_and", codes, _TOP), step), base)
    return b.reshape(weights, (*outer, blocks * format.block))


def _grid(b: GraphBuilder, bits: Value) -> tuple[Value, Value]:
    base = b.apply("shift_right", b.apply("shift_left", bits, 16), 24)
    return b.apply("bit_and", bits, 0xFF), base


def _codes(b: GraphBuilder, x: Value, step: Value, base: Value) -> Value:
    return _clamped(b, b.apply("round", b.mul(b.sub(x, base), b.div(1, step))), 0, _TOP)


def _clamped(b: GraphBuilder, x: Value, low: int, high: Value | int) -> Value:
    return b.apply("min", b.apply("max", x, low), high)
