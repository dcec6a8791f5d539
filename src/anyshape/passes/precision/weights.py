"""Rounds a matrix of weights in init, and gives the views that matmuls and gathers read."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from anyshape.dims import Size
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT16, FLOAT32, INT8, INT16, INT32, is_float
from anyshape.loops.weight_formats import Nibbles, WeightFormat
from anyshape.passes.precision.nibbles import decode_nibbles, encode_nibbles
from anyshape.passes.weight_packing import padded
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import numbers
from anyshape.primitives.row_quantization import (
    ROW_UNIT,
    SMALLEST_SCALE,
    QuantizeRows,
    Rotate,
    RowScales,
)
from anyshape.primitives.views import Copy

_SMALLEST_ROTATION, _LARGEST_ROTATION = 64, 256
_MOST_BALANCE = 4


class Basis(NamedTuple):
    """Rows are multiplied by `factors` and weights divided by them; then both are rotated.

    That leaves their products as they are, and spreads an outlier over `rotation` terms.
    """

    factors: Value | None
    rotation: int = 1

    def of_rows(self, b: GraphBuilder, x: Value) -> Value:
        """Makes `x` ready for `QuantizeRows`."""
        return self._padded(b, b.mul(x, self.factors) if self.factors else x)

    def of_weights(self, b: GraphBuilder, w: Value) -> Value:
        return self._padded(b, b.div(w, b.mul(self.factors, self.rotation)) if self.factors else w)

    def undone(self, b: GraphBuilder, w: Value, terms: Size) -> Value:
        w = b.slice(b.emit(Rotate(self.rotation), w) if self.factors else w, -1, 0, terms)
        return b.mul(w, self.factors) if self.factors else w

    def _padded(self, b: GraphBuilder, x: Value) -> Value:
        return padded(b, x, -1, max(self.rotation, ROW_UNIT))


def basis_for(b: GraphBuilder, format: WeightFormat, sharing: list[Value]) -> Basis:
    """Returns the basis for the weights `[..., columns, terms]` that one left operand meets.

    A term with large weights gives half of that size to the rows, whose outliers tend to meet small
    weights. Scrambled signs keep a row's mean from becoming an outlier itself.
    """
    if format.dtype.itemsize == 2:
        return Basis(None)
    (terms,) = numbers(sharing[0].shape[-1:])
    length = terms + -terms % _SMALLEST_ROTATION
    rotation = min(length & -length, _LARGEST_ROTATION)
    first, *others = (b.reduce("sum", b.apply("abs", w), range(w.rank - 1), False) for w in sharing)
    for other in others:
        first = b.add(first, other)
    balance = b.apply("sqrt", b.div(first, b.mean(first, [0])))
    balance = b.where(b.apply("lt", 1 / _MOST_BALANCE, balance), balance, 1 / _MOST_BALANCE)
    # No factor exceeds 1/rotation, so a finite row stays finite.
    shrunk = b.div(b.apply("min", balance, _MOST_BALANCE), _MOST_BALANCE * rotation)
    return Basis(b.emit(Copy(), b.mul(shrunk, b.constant(_signs(terms)))), rotation)


@functools.cache
def _signs(count: int) -> Array:
    """Always the same array, so that equal bases are common subexpressions."""
    return np.where(np.random.RandomState(0).random_sample(count) < 0.5, -1, 1).astype(FLOAT32)


class Rounded(NamedTuple):
    """A row of `stored` is a column of the weights, and its numbers are multiples of its scale."""

    format: WeightFormat
    stored: Value
    scales: Value  # [..., columns, 1]

    def integers(self, b: GraphBuilder) -> Value:
        if isinstance(self.format, Nibbles):
            return decode_nibbles(b, self.format, self.stored)
        return b.cast(self.stored, INT32)

    def restored(self, b: GraphBuilder, basis: Basis, terms: Size) -> Value:
        """Returns the float32 weights `[..., columns, terms]` that these stand for."""
        levels = self.stored if is_float(self.format.dtype) else self.integers(b)
        return basis.undone(b, b.mul(b.cast(levels, FLOAT32), self.scales), terms)


def round_weights(b: GraphBuilder, w: Value, format: WeightFormat, basis: Basis) -> Rounded:
    """`w` is `[..., columns, terms]`."""
    if format.dtype == FLOAT16:
        peaks = b.reduce("max", b.apply("abs", w), [-1])
        scales = b.apply("max", b.div(peaks, np.iinfo(INT16).max), SMALLEST_SCALE)
        return Rounded(format, b.cast(b.div(w, scales), FLOAT16), scales)
    if is_float(format.dtype):  # the weights are bfloat16 already
        ones = b.full((*w.shape[:-1], 1), 1, FLOAT32)
        return Rounded(format, b.cast(padded(b, w, -1, 2), format.dtype), ones)
    rows, dtype = basis.of_weights(b, w), INT16 if format.dtype == INT16 else INT8
    quantized = b.emit(QuantizeRows(dtype, basis.rotation), rows)
    stored = b.slice(quantized, -1, 0, rows.shape[-1])
    stored = encode_nibbles(b, format, stored) if isinstance(format, Nibbles) else stored
    return Rounded(format, stored, b.emit(Copy(), b.emit(RowScales(), quantized)))
