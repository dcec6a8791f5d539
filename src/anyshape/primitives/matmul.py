"""Matrix products."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape, Size, eq
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import widened
from anyshape.loops.functions import FUNCTIONS
from anyshape.loops.kernels import BlockCodes
from anyshape.primitives.base import (
    Fusible,
    Primitive,
    Site,
    expect,
    numbers,
    require_same_dtype,
    require_same_shape,
)
from anyshape.primitives.dequantize import Dequantize

if TYPE_CHECKING:
    from anyshape.loops import Term


def _multiply(a: Array, b: Array) -> Array:
    wide = widened(a.dtype)
    return np.asarray(a.astype(wide, copy=False) @ b.astype(wide, copy=False), a.dtype)


@dataclass(frozen=True)
class MatMul(Fusible):
    """`[..., m, k]` times `[..., k, n]`, with equal batch axes.

    The layout pass turns all but the narrowest into `PanelMatMul`, unless they form an attention.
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
class BlockMatMul(Primitive):
    """`[..., m, k]` times `[..., k, n]`, or times the transpose of `[..., n, k]`, on a device.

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
    """Attention weights, unchanged. The second operand is where each row has only zeros left."""

    is_view = True

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]

    def lower(self, site: Site, index: Shape) -> Term:
        return site.read(0, index)


@dataclass(frozen=True)
class PanelMatMul(Primitive):
    """`[..., m, k]` times a matrix of `columns` columns, cut into `[..., panels, k/g, width, g]`.

    Either operand may be stored in a narrower type than `dtype`. Fusion lowers the product to
    the matmul template, together with its neighbours.
    """

    columns: Size
    dtype: DType
    codes: BlockCodes | None = None  # then the panels are `[panels, blocks, rows, width]`

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        a = operands[0]
        return TensorType(self.dtype, (*a.shape[:-1], self.columns))

    def evaluate(self, *operands: Array) -> Array:
        a, panels = operands
        if self.codes:
            rows = np.moveaxis(panels, 3, 1).reshape(-1, *panels.shape[1:3])
            header = np.moveaxis(rows[..., : 1 + self.codes.has_zeros], 2, 0).view(self.dtype)
            weights = Dequantize(self.codes).evaluate(rows[..., len(header) :], *header)
            return _multiply(a, weights[: numbers([self.columns])[0]].T)
        *batch, count, steps, width, group = panels.shape
        (columns,) = numbers([self.columns])
        b = np.moveaxis(panels, (-4, -2), (-2, -1)).reshape(*batch, steps * group, count * width)
        return _multiply(a.astype(self.dtype), b[..., :columns].astype(self.dtype))
