"""Makes the products of quantized operands multiply bytes, and sum them exactly in int32.

With K terms, `sum((a - za) * (b - zb))` is `sum(a*b) - za*sum(b) - zb*(sum(a) - K*za)`. That is
exact in int32 even where it wraps. The corrections and the scales become the matmul's epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape.dims import Size, le, product
from anyshape.fusion.patterns import attention_matmuls
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT8, INT32, INT64
from anyshape.loops.dots import Dot, select_dot
from anyshape.passes.quantized_operands import (
    QuantizedOperand,
    before_flip,
    flipped,
    flipped_zero,
    quantized_operand,
)
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.linear_quantization import (
    BYTES,
    MOST_ROUNDED,
    ROUNDER,
    LinearQuantize,
    dequantizes_bytes,
)
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Reshape, reshape_groups, unbroadcast
from anyshape.target import TargetMachine

_MOST_TERMS = (2**31 - 1) // 255**2  # beyond these, int32 may wrap where a float would not
_TENSOR_CORES = Dot("mma", INT8, INT8, INT32)


def use_int8_matmuls(graph: Graph, target: TargetMachine) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        if not any(x.dtype in BYTES for node in region.nodes for x in node.operands):
            return None
        return _Products(region, _TENSOR_CORES if target.device else select_dot(INT8, target)).rule

    return rewrite(graph, rule_for, SimplifyingBuilder)


class _Products:
    def __init__(self, graph: Graph, dot: Dot) -> None:
        self._dot = dot
        # Attention in floats never stores its scores, which gains more than bytes would.
        self._in_attention = attention_matmuls(graph)

    def rule(self, b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        (result,), op, dtype = node.results, node.op, self._dot.left
        # Activations are stored as the instruction takes them, and the flips between them cancel.
        if isinstance(op, LinearQuantize) and op.dtype != dtype and not result.is_weight:
            return flipped(b, b.quantize(operands[0], flipped_zero(b, operands[1], dtype), dtype))
        if dequantizes_bytes(result) and (q := before_flip(operands[0])):
            return b.dequantize(q, flipped_zero(b, operands[1], q.dtype), operands[2])
        if result.dtype not in (INT32, FLOAT32) or any(0 in x.shape for x in operands):
            return None
        if isinstance(op, MatMul) and result not in self._in_attention:
            return _matmul(b, self._dot, *operands)
        if isinstance(op, Reduce) and op.kind == "sum" and operands[0].op == Elementwise("mul"):
            return _weighted_sum(b, operands[0], op.axes)
        return None


def _matmul(b: GraphBuilder, dot: Dot, left: Value, right: Value) -> Value | None:
    terms = left.shape[-1]
    if not _sums_fit(b, left, terms):
        return None
    rows, columns = quantized_operand(b, left, dot.left), quantized_operand(b, right, dot.right)
    if not (rows and columns and rows.is_uniform_along([-1]) and columns.is_uniform_along([-2])):
        return None
    sums = b.emit(MatMul(), b.cast(rows.q, INT32), b.cast(columns.q, INT32))
    if not _is_zero(b, columns.zero):
        centred_sums = b.sub(_row_sums(b, rows.q), b.mul(rows.zero, terms))
        sums = b.sub(sums, b.mul(columns.zero, centred_sums))
    offset = 0 if _is_zero(b, rows.zero) else b.mul(rows.zero, _sums(b, columns.q, [-2]))
    return _scaled(b, sums, offset, rows, columns, left)


def _weighted_sum(b: GraphBuilder, products: Value, axes: Sequence[int]) -> Value | None:
    """A depthwise convolution. Its few weights lose their zero points in init."""
    x, weights = products.operands
    terms = product(x.shape[axis] for axis in axes)
    if not unbroadcast(weights).is_static or not _sums_fit(b, x, terms):
        return None
    pixels, taps = quantized_operand(b, x, None), quantized_operand(b, unbroadcast(weights), None)
    if not (pixels and taps and pixels.is_uniform_along(axes) and taps.is_uniform_along(axes)):
        return None
    if any(taps.q.shape[axis] != x.shape[axis] for axis in axes):
        return None
    if (centred := b.known(b.sub(b.cast(taps.q, INT32), taps.zero))) is None:
        return None
    total = b.constant(centred.sum(tuple(axes), INT32, keepdims=True), is_data=True)
    offset = b.mul(pixels.zero, total)
    # Floats multiply faster than int32, and hold such sums exactly.
    is_small = 255 * np.abs(centred.astype(INT64)).sum(tuple(axes)).max() < MOST_ROUNDED
    dtype = FLOAT32 if is_small else INT32
    factors = b.constant(np.ascontiguousarray(centred, dtype), is_data=True)
    sums = b.reduce("sum", b.mul(b.cast(pixels.q, dtype), factors), axes)
    if is_small:
        sums = b.bitcast(b.add(sums, float(ROUNDER)), INT32)
        offset = b.add(offset, int(ROUNDER.view(INT32)))
    return _scaled(b, sums, offset, pixels, taps, x)


def _sums_fit(b: GraphBuilder, x: Value, terms: Size) -> bool:
    return x.dtype == INT32 or b.facts.proves(le(terms, _MOST_TERMS))


def _scaled(
    b: GraphBuilder,
    sums: Value,
    offset: Value | int,
    left: QuantizedOperand,
    right: QuantizedOperand,
    like: Value,
) -> Value:
    offset = b.precomputed(b.scalar(offset, INT32))
    if like.dtype == INT32:
        return b.sub(sums, offset)
    return b.dequantize(sums, offset, b.mul(left.scale, right.scale))


def _sums(b: GraphBuilder, q: Value, axes: Sequence[int]) -> Value:
    """Sums of weights are taken now, which costs less than compiling a kernel for them."""
    source = unbroadcast(q)
    if (
        any(source.shape[axis] != q.shape[axis] for axis in axes)
        or (array := b.known(source)) is None
    ):
        return b.reduce("sum", b.cast(q, INT32), axes)
    return b.constant(array.sum(tuple(axes), INT32, keepdims=True), is_data=True)


def _row_sums(b: GraphBuilder, rows: Value) -> Value:
    """The row of a convolution is summed along its window's own axes, whose offsets are linear."""
    if isinstance(rows.op, Reshape):
        (source,) = rows.operands
        *_, (old, new) = reshape_groups(source.shape, rows.shape)
        if len(rows.shape[new]) == 1:
            sums = _sums(b, source, range(source.rank)[old])
            return b.reshape(sums, (*rows.shape[:-1], 1))
    return _sums(b, rows, [-1])


def _is_zero(b: GraphBuilder, x: Value) -> bool:
    return (array := b.known(x)) is not None and not array.any()
