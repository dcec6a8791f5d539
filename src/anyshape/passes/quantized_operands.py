"""Finds the bytes behind an operand of a product, through any views and padding.

The windows of a dequantized image that is padded with 0, for example, are the dequantized windows
of its bytes, padded with their zero point.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anyshape.dims import Shape, Size
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT32, INT32, UINT8
from anyshape.passes.simplify import uniform_number
from anyshape.primitives import GraphBuilder
from anyshape.primitives.linear_quantization import BYTES, dequantizes_bytes
from anyshape.primitives.pointwise import Bitcast, Cast, Elementwise
from anyshape.primitives.views import (
    Broadcast,
    Concat,
    Copy,
    Reshape,
    Slice,
    Transpose,
    Window,
    reshape_groups,
    unbroadcast,
)

_TOP_BIT = 0x80
_LARGEST_SCALE = 2.0**40  # so that no order of the multiplications overflows


class QuantizedOperand(NamedTuple):
    """Stands for `(q - zero) * scale`. The last two have size 1 on axes along which they repeat."""

    q: Value
    zero: Value
    scale: Value

    def is_uniform_along(self, axes: Sequence[int]) -> bool:
        return all(x.shape[axis] == 1 for x in (self.zero, self.scale) for axis in axes)


def quantized_operand(b: GraphBuilder, x: Value, dtype: DType | None) -> QuantizedOperand | None:
    """Returns the bytes that the int32 or float32 `x` stands for, in `dtype` if that is given."""
    if isinstance(x.op, Concat):
        return _joined(b, x.op, x.operands, dtype)
    if isinstance(x.op, Reshape | Transpose | Broadcast | Slice | Window):
        if (inner := quantized_operand(b, x.operands[0], dtype)) is None:
            return None
        zero, scale = (_viewed(b, x, each) for each in (inner.zero, inner.scale))
        # Only padding with 0 is free. Any other is written once, and not for each window.
        is_padded = isinstance(inner.q.op, Concat) and uniform_number(zero) != 0
        q = b.emit(Copy(), inner.q) if is_padded and isinstance(x.op, Window) else inner.q
        return QuantizedOperand(b.emit(x.op, q), zero, scale)
    if x.op == Elementwise("sub") and x.dtype == INT32:
        inner = quantized_operand(b, x.operands[0], dtype)
        return inner and inner._replace(zero=b.add(compact(b, x.operands[1]), inner.zero))
    if dequantizes_bytes(x) and not _is_huge(b, x.operands[2]):
        q, zero, scale = x.operands[0], compact(b, x.operands[1]), compact(b, x.operands[2])
    elif x.op == Cast(INT32) and x.operands[0].dtype in BYTES:
        ones = (1,) * x.rank
        q, zero, scale = x.operands[0], b.full(ones, 0, INT32), b.full(ones, 1, FLOAT32)
    else:
        return None
    if dtype is not None and q.dtype != dtype:
        q, zero = flipped(b, q), flipped_zero(b, zero, dtype)
    return QuantizedOperand(q, zero, scale)


def compact(b: GraphBuilder, parameter: Value) -> Value:
    """Undoes the broadcast of a scale or a zero point, also one that has been folded."""
    parameter = unbroadcast(parameter)
    if uniform_number(parameter) is not None:
        for axis in range(parameter.rank):
            parameter = b.slice(parameter, axis, 0, 1)
    return parameter


def _is_huge(b: GraphBuilder, scale: Value) -> bool:
    scales = b.known(unbroadcast(scale))
    return scales is not None and not np.all(np.abs(scales) <= _LARGEST_SCALE)


def flipped(b: GraphBuilder, q: Value) -> Value:
    """Flips the top bits, which moves every number by 128, between int8 and uint8."""
    if isinstance(q.op, Reshape | Transpose):
        return b.emit(q.op, flipped(b, q.operands[0]))
    if original := before_flip(q):
        return original
    other = BYTES[q.dtype == UINT8]
    return b.bitcast(b.apply("bit_xor", b.bitcast(q, UINT8), _TOP_BIT), other)


def flipped_zero(b: GraphBuilder, zero: Value, dtype: DType) -> Value:
    """The zero point of bytes once they have been flipped to `dtype`."""
    return b.add(zero, _TOP_BIT if dtype == UINT8 else -_TOP_BIT)


def before_flip(q: Value) -> Value | None:
    def bits(x: Value) -> Value:
        return x.operands[0] if isinstance(x.op, Bitcast) else x

    xor = bits(q)
    if xor.op != Elementwise("bit_xor") or uniform_number(xor.operands[1]) != _TOP_BIT:
        return None
    original = bits(xor.operands[0])
    return original if original.dtype in BYTES and original.dtype != q.dtype else None


def _viewed(b: GraphBuilder, view: Value, parameter: Value) -> Value:
    """Takes a compact parameter of the operand of `view` through that view."""
    op, before = view.op, view.operands[0].shape
    if parameter.count == 1:
        return b.reshape(parameter, (1,) * view.rank)
    if isinstance(op, Broadcast):
        sizes = zip(parameter.shape, view.shape, strict=True)
        return b.broadcast_to(parameter, [1 if own == 1 else size for own, size in sizes])
    if isinstance(op, Reshape):
        return _reshaped(b, parameter, before, view.shape)
    if isinstance(op, Slice | Window) and parameter.shape[op.axis] == 1:
        return parameter if isinstance(op, Slice) else b.unsqueeze(parameter, [-1])
    assert isinstance(op, Transpose | Slice | Window)
    return b.emit(op, parameter)


def _reshaped(b: GraphBuilder, parameter: Value, before: Shape, after: Shape) -> Value:
    spread: list[Size] = []
    shape: list[Size] = []
    for old, new in reshape_groups(before, after):
        varies = any(size != 1 for size in parameter.shape[old])
        spread += [size if varies else 1 for size in before[old]]
        shape += [size if varies else 1 for size in after[new]]
    return b.reshape(b.broadcast_to(parameter, spread), shape)


def _joined(
    b: GraphBuilder, op: Concat, pieces: Sequence[Value], dtype: DType | None
) -> QuantizedOperand | None:
    """Pieces that are quantized alike, with padding among them."""
    found = {x: quantized_operand(b, x, dtype) for x in pieces if uniform_number(x) != 0}
    first = next(iter(found.values()), None)
    if first is None or not first.is_uniform_along([op.axis]):
        return None
    parts = {
        x: each.q
        for x, each in found.items()
        if each and (each.q.dtype, *each[1:]) == (first.q.dtype, *first[1:])
    }
    if len(parts) < len(found) or not (len(found) == len(pieces) or _is_byte(first)):
        return None
    # A load that is masked off gives 0 for free, so the kernel may as well know that number.
    zero = 0 if uniform_number(first.zero) == 0 else b.cast(first.zero, first.q.dtype)
    joined = [parts.get(x) or b.full(x.shape, zero, first.q.dtype) for x in pieces]
    return first._replace(q=b.emit(op, *joined))


def _is_byte(x: QuantizedOperand) -> bool:
    """Whether the zero point is surely a number that its bytes can hold."""
    zero, shift, limits = x.zero, 0, np.iinfo(x.q.dtype)
    while True:
        if zero.constant is not None:
            low, high = int(zero.constant.min()), int(zero.constant.max())
            break
        if zero.op == Cast(INT32) and zero.operands[0].dtype in BYTES:
            own = np.iinfo(zero.operands[0].dtype)
            low, high = own.min, own.max
            break
        if zero.op == Elementwise("add") and (step := uniform_number(zero.operands[1])):
            shift += int(step)
        elif not isinstance(zero.op, Reshape | Transpose | Broadcast):
            return False
        zero = zero.operands[0]
    return limits.min <= low + shift and high + shift <= limits.max
