"""The primitives that round each row of a matrix to integers, with a scale of its own.

Their evaluations have the kernels' very bits, on every CPU: no sum of floats depends on an order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import FLOAT32, INT16, INT32, UINT8
from anyshape.loops import Axis, Buffer, Kernel, Store
from anyshape.loops.row_kernels import QuantizeKernel
from anyshape.primitives.base import Fusible, Site, Standalone, numbers

if TYPE_CHECKING:
    from anyshape.loops import Term

ROW_UNIT = 16  # a row's length is a multiple of this
TRAILER_BYTES = 64  # begin with the scale, and keep the next row aligned
UNSIGNED_ZERO = 128
SMALLEST_SCALE = 2.0**-126  # its reciprocal is finite

# Rows of int16 have at most this norm before they are rounded, and 46,032 after. So by
# Cauchy-Schwarz no sum of their products, nor any part of one, leaves int32.
LARGEST_NORM = 46_000
LONGEST_INT16_ROW = 4096
# The norm is bounded from numbers that are cut to so many steps, whose squares sum exactly.
NORM_STEPS = 511


def rotated(x: Array, size: int) -> Array:
    """Multiplies each `size` elements of a row by Sylvester's Hadamard matrix of 1 and -1."""
    for stride in (1 << n for n in range(size.bit_length() - 1)):
        low, high = np.moveaxis(x.reshape(-1, 2, stride), 1, 0)
        x = np.stack([low + high, low - high], 1).reshape(x.shape)
    return x


def _kernel(site: Site, result: Buffer, rotation: int) -> Kernel:
    terms, (*outer, length) = site.terms, site.operands[0].shape
    (rows, row), staged = terms.domain(outer), Buffer(FLOAT32, "row")

    def body(index: Shape, axes: tuple[Axis, ...]) -> list[Store]:
        return [terms.store(staged, index[0], site.read(0, (*row, *index)), axes)]

    fill = site.nest((length,), body, rows)
    length, pitch = numbers([length, site.result.shape[-1]])
    return QuantizeKernel(rows, length, pitch, rotation, fill, result)


@dataclass(frozen=True)
class Rotate(Standalone):
    """Rows of float32, `rotated`. Doing so twice multiplies them by `size`."""

    size: int

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        return rotated(operands[0], self.size)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        return _kernel(site, result, self.size)


@dataclass(frozen=True)
class QuantizeRows(Standalone):
    """Rounds rows of float32, after a `Rotate(rotation)`, and appends a trailer to each.

    A row that is not finite becomes zeros, and its scale is not finite.
    """

    dtype: DType
    rotation: int = 1

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        *outer, length = operands[0].shape
        assert isinstance(length, int) and length % max(ROW_UNIT, self.rotation) == 0
        assert self.dtype != INT16 or length <= LONGEST_INT16_ROW
        return TensorType(self.dtype, (*outer, length + TRAILER_BYTES // self.dtype.itemsize))

    def evaluate(self, *operands: Array) -> Array:
        x = rotated(operands[0], self.rotation)
        peak = np.abs(x).max(-1, keepdims=True)
        is_finite = np.isfinite(peak)
        x, bound = np.where(is_finite, x, 0), np.where(is_finite, peak, 0)
        scale = np.maximum(bound / largest_level(self.dtype), SMALLEST_SCALE)
        if self.dtype == INT16:
            step = np.maximum(bound / NORM_STEPS, SMALLEST_SCALE)
            squares = np.square((x * (1 / step)).astype(INT32)).sum(-1, keepdims=True)
            norm = np.sqrt(squares.astype(FLOAT32)) + np.sqrt(np.float32(x.shape[-1]))
            scale = np.maximum(scale, norm / LARGEST_NORM * step)
        q = np.rint(x * (1 / scale)) + UNSIGNED_ZERO * (self.dtype == UINT8)
        trailer = np.zeros((*x.shape[:-1], TRAILER_BYTES // FLOAT32.itemsize), FLOAT32)
        trailer[..., :1] = np.where(is_finite, scale, peak)
        return np.concatenate([q.astype(self.dtype), trailer.view(self.dtype)], -1)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        return _kernel(site, result, self.rotation)


def largest_level(dtype: DType) -> int:
    return (1 << 8 * dtype.itemsize - 1) - 1


@dataclass(frozen=True)
class RowScales(Fusible):
    """Reads the float32 `[..., 1]` out of the trailers that `QuantizeRows` has written."""

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(FLOAT32, (*operands[0].shape[:-1], 1))

    def evaluate(self, *operands: Array) -> Array:
        (q,) = operands
        return q[..., -TRAILER_BYTES // q.itemsize :].copy().view(FLOAT32)[..., :1]

    def lower(self, site: Site, index: Shape) -> Term:
        terms, (q,) = site.terms, site.operands
        size, bits = q.dtype.itemsize, terms.literal(0, INT32)
        for n in range(FLOAT32.itemsize // size):
            piece = site.read(0, (*index[:-1], q.shape[-1] - TRAILER_BYTES // size + n))
            piece = terms.convert(terms.reinterpret(piece, np.dtype(f"u{size}")), INT32)
            placed = terms.apply("shift_left", piece, terms.literal(8 * size * n, INT32))
            bits = terms.apply("bit_or", bits, placed)
        return terms.reinterpret(bits, FLOAT32)
