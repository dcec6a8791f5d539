"""The primitives of linear quantization, in which an integer `q` stands for `(q - zero) * scale`.

Zero points are int32, and real numbers float32.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape
from anyshape.graph import Array, DType, TensorType, Value
from anyshape.graph.dtypes import FLOAT32, INT8, INT32, UINT8
from anyshape.primitives.base import Site
from anyshape.primitives.pointwise import Pointwise

if TYPE_CHECKING:
    from anyshape.loops import Term

BYTES = (UINT8, INT8)

# Adding this to a small float32 rounds it, halves to even, and leaves the integer in the low bits.
ROUNDER = np.float32(1.5 * 2**23)
MOST_ROUNDED = 2**22


@dataclass(frozen=True)
class LinearQuantize(Pointwise):
    """Rounds `steps`, adds `zero`, and saturates to bytes of `dtype`. NaN gives the lowest."""

    dtype: DType

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        steps, zero = operands
        assert (steps.dtype, zero.dtype) == (FLOAT32, INT32) and self.dtype in BYTES
        return TensorType(self.dtype, steps.shape)

    def evaluate(self, *operands: Array) -> Array:
        (steps, zero), limits = operands, np.iinfo(self.dtype)
        return np.asarray(
            np.fmin(np.fmax(np.rint(steps) + zero, limits.min), limits.max), self.dtype
        )

    def lower(self, site: Site, index: Shape) -> Term:
        terms, limits = site.terms, np.iinfo(self.dtype)
        steps, zero = site.read(0, index), site.read(1, index)
        low, high = (
            terms.convert(terms.apply("sub", terms.literal(limit, INT32), zero), FLOAT32)
            for limit in (limits.min, limits.max)
        )
        steps = terms.apply("select", terms.apply("lt", low, steps), steps, low)
        steps = terms.apply("select", terms.apply("lt", steps, high), steps, high)
        rounded = terms.apply("add", steps, terms.literal(float(ROUNDER), FLOAT32))
        return terms.convert(
            terms.apply("add", terms.reinterpret(rounded, INT32), zero), self.dtype
        )


@dataclass(frozen=True)
class LinearDequantize(Pointwise):
    """`(q - zero) * scale`. The integers `q` are bytes, or the int32 sums of their products."""

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        q, zero, scale = operands
        assert (zero.dtype, scale.dtype) == (INT32, FLOAT32) and q.dtype in (*BYTES, INT32)
        return TensorType(FLOAT32, q.shape)

    def evaluate(self, *operands: Array) -> Array:
        q, zero, scale = operands
        return np.asarray((q.astype(INT32) - zero).astype(FLOAT32) * scale)

    def lower(self, site: Site, index: Shape) -> Term:
        terms, (q, zero, scale) = site.terms, (site.read(n, index) for n in range(3))
        steps = terms.apply("sub", terms.convert(q, INT32), zero)
        return terms.apply("mul", terms.convert(steps, FLOAT32), scale)


def dequantizes_bytes(x: Value) -> bool:
    return isinstance(x.op, LinearDequantize) and x.operands[0].dtype in BYTES
