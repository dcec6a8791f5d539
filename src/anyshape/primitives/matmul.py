"""The matmul primitives: the general one, and its forms for a CPU and for a device."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape, Size, eq
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import widened
from anyshape.loops.dots import Dot
from anyshape.loops.functions import FUNCTIONS
from anyshape.loops.kernels import Lines
from anyshape.loops.weight_formats import WeightFormat
from anyshape.primitives.base import (
    Fusible,
    Primitive,
    Site,
    expect,
    numbers,
    require_same_dtype,
    require_same_shape,
)

if TYPE_CHECKING:
    from anyshape.loops import Term


def _multiply(a: Array, b: Array, bounds: Array | None = None) -> Array:
    if bounds is not None:
        terms = np.arange(a.shape[-1])
        inside = (bounds[..., :1] <= terms) & (terms < bounds[..., 1:])
        a, b = np.where(inside, a, 0), np.where(inside.swapaxes(-1, -2), b, 0)
    wide = widened(a.dtype)
    return np.asarray(a.astype(wide, copy=False) @ b.astype(wide, copy=False), a.dtype)


@dataclass(frozen=True)
class MatMul(Fusible):
    """Multiplies `[..., m, k]` by `[..., k, n]`, with equal batch axes.

    Weight packing turns all but the narrowest into a `TiledMatMul`, unless they form an attention.
    """

    widens: bool = False  # 16-bit floats give a float32 result; only devices ask for this

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        a, b = operands
        require_same_dtype(facts, operands)
        expect(FUNCTIONS["mul"].takes(a.dtype), facts, f"cannot multiply matrices of {a.dtype}")
        require_same_shape(facts, a.shape[:-2], b.shape[:-2], "the batch axes of a matrix product")
        facts.require(
            eq(a.shape[-1], b.shape[-2]), "the inner sizes of a matrix product must agree"
        )
        dtype = widened(a.dtype) if self.widens else a.dtype
        return TensorType(dtype, (*a.shape[:-1], b.shape[-1]))

    def evaluate(self, *operands: Array) -> Array:
        return _multiply(*(x.astype(widened(x.dtype)) if self.widens else x for x in operands))

    def lower(self, site: Site, index: Shape) -> Term:
        *batch, row, column = index
        inner = site.new_axis(site.operands[0].shape[-1])
        a, b = site.read(0, (*batch, row, inner.size)), site.read(1, (*batch, inner.size, column))
        a, b = (site.terms.convert(x, site.result.dtype) for x in (a, b))
        return site.terms.reduce("sum", inner, site.terms.apply("mul", a, b))


@dataclass(frozen=True)
class RoundedScores(MatMul):
    """The first matmul of an attention whose two products may round their operands to int16."""


@dataclass(frozen=True)
class SegmentMatMul(Primitive):
    """`a[i, :, s:e] @ b[i, s:e]` for each `i`, where `[s, e]` is `bounds[i, 0]`. Only for a CPU.

    The bounds are trusted. Weight packing turns it into a `StridedMatMul`.
    """

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return MatMul().infer(facts, *operands[:2])

    def evaluate(self, *operands: Array) -> Array:
        return _multiply(*operands)


@dataclass(frozen=True)
class BlockMatMul(Primitive):
    """Multiplies `[..., m, k]` by `[..., k, n]`, or by the transpose of `[..., n, k]`, on a device.

    Fusion lowers it to the block template, together with its neighbours.
    """

    dtype: DType
    transposed: bool

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        a, b = operands
        return TensorType(self.dtype, (*a.shape[:-1], b.shape[-2 if self.transposed else -1]))

    def evaluate(self, *operands: Array) -> Array:
        a, b = (x.astype(self.dtype) for x in operands)
        return _multiply(a, b.swapaxes(-1, -2) if self.transposed else b)


@dataclass(frozen=True)
class VisibleKeys(Fusible):
    """Passes attention weights on. The second operand says where each row has only zeros left."""

    is_view = True

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def lower(self, site: Site, index: Shape) -> Term:
        return site.read(0, index)


@dataclass(frozen=True)
class LiveRange(VisibleKeys):
    """Passes attention's values on. The second operand, `[..., 1, 3]`, bounds each head's work.

    It has the first and the end of the result's rows that anything reads, and the end of the keys
    that those rows see.
    """


@dataclass(frozen=True)
class TiledMatMul(Primitive):
    """Multiplies `[..., m, k]` by a matrix of `columns` columns that is stored in `format`.

    Fusion lowers this node to the CPU's matmul template, together with its neighbours.
    """

    columns: Size
    format: WeightFormat
    dot: Dot
    turn: Size = field(default=0, kw_only=True)  # counts the iterations of the loop around it

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        a, panels, *_ = operands
        assert (a.dtype, panels.dtype) == (self.dot.left, self.format.dtype)
        return TensorType(self.dot.sum, (*a.shape[:-1], self.columns))


@dataclass(frozen=True)
class PanelMatMul(TiledMatMul):
    """The right operand is packed, as `[..., panels, lines, width, terms]`."""

    def evaluate(self, *operands: Array) -> Array:
        (a, panels), (columns,) = operands, numbers([self.columns])
        *batch, count, lines, width, terms = panels.shape
        stored = panels.swapaxes(-3, -2).reshape(*batch, count * width, lines * terms)
        b = self.format.unpack(stored)[..., :columns, : a.shape[-1]].swapaxes(-1, -2)
        return _multiply(a.astype(self.dot.sum), b.astype(self.dot.sum))


@dataclass(frozen=True)
class StridedMatMul(TiledMatMul):
    """The matrices lie within the dense right operand, from `offset` on, and are read there.

    `strides` has one entry for each batch axis, and then that of the `lines`. A third operand has
    the bounds of a `SegmentMatMul`.
    """

    lines: Lines
    offset: Size
    strides: Shape

    def evaluate(self, *operands: Array) -> Array:
        (a, source, *bounds), lines = operands, self.lines
        columns, offset, *steps, stride = numbers([self.columns, self.offset, *self.strides])
        steps += [1, stride] if lines.are_columns else [stride, 1]
        index = np.indices((*a.shape[:-2], a.shape[-1], columns), sparse=True)
        b = source.ravel()[offset + sum(i * step for i, step in zip(index, steps, strict=True))]
        firsts = np.arange(0, a.shape[-1], len(lines.positions))
        terms = np.add.outer(firsts, lines.positions).ravel()
        return _multiply(a[..., terms], b.astype(a.dtype), *bounds)
