"""Takes the zero points out of quantized matmuls, so that they use int8 dot instructions.

With K terms, `sum((a - za) * (b - zb))` is `sum(a*b) - za*sum(b) - zb*(sum(a) - K*za)`. That is
exact in int32 even where it wraps. The corrections become the matmul's epilogue.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import INT8, INT32, UINT8
from anyshape.loops.dots import Dot, select_dot
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.views import Broadcast, Reshape, Transpose, unbroadcast
from anyshape.target import TargetMachine


def use_int8_matmuls(graph: Graph, target: TargetMachine) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        rule = functools.partial(_rule, select_dot(INT8, target))
        return rule if any(map(_is_integer_matmul, region.nodes)) else None

    return rewrite(graph, rule_for, SimplifyingBuilder)


def _is_integer_matmul(node: Node) -> bool:
    return isinstance(node.op, MatMul) and node.results[0].dtype == INT32


def _rule(dot: Dot, b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
    if not _is_integer_matmul(node):
        return None
    left, right = _as_bytes(b, operands[0], dot.left, -1), _as_bytes(b, operands[1], dot.right, -2)
    if left is None or right is None:
        return None
    (rows, row_zero), (columns, column_zero) = left, right
    result = b.emit(MatMul(), rows, columns)
    if not _is_zero(row_zero):
        result = b.sub(result, b.mul(row_zero, b.reduce("sum", columns, [-2])))
    if not _is_zero(column_zero):
        centred_sums = b.sub(b.reduce("sum", rows, [-1]), b.mul(row_zero, rows.shape[-1]))
        result = b.sub(result, b.mul(column_zero, centred_sums))
    return result


def _as_bytes(b: GraphBuilder, x: Value, dtype: DType, inner: int) -> tuple[Value, Value] | None:
    """Splits `x` into a cast from `dtype` and a zero point that is constant along `inner`."""
    parts = _without_zero_point(b, x)
    if parts is None or unbroadcast(parts[1]).shape[inner] != 1:
        return None
    raw, zero = parts[0], unbroadcast(parts[1])
    if raw.dtype != dtype:  # flipping the top bit moves every value by 128
        raw = b.bitcast(b.apply("bit_xor", b.bitcast(raw, UINT8), 0x80), dtype)
        zero = b.add(zero, 128 if dtype == UINT8 else -128)
    return b.cast(raw, INT32), zero


def _without_zero_point(b: GraphBuilder, x: Value) -> tuple[Value, Value] | None:
    """Returns bytes and int32 zero points in the shape of `x`, whose difference is `x`."""
    if isinstance(x.op, Cast) and x.operands[0].dtype in (UINT8, INT8):
        return x.operands[0], b.full(x.shape, 0, INT32)
    if isinstance(x.op, Reshape | Transpose | Broadcast):
        parts = _without_zero_point(b, x.operands[0])
        return parts and (b.emit(x.op, parts[0]), b.emit(x.op, parts[1]))
    if x.op == Elementwise("sub") and (parts := _without_zero_point(b, x.operands[0])):
        return parts[0], b.add(parts[1], x.operands[1])
    return None


def _is_zero(x: Value) -> bool:
    while isinstance(x.op, Cast | Reshape | Transpose | Broadcast):
        x = x.operands[0]
    return x.constant is not None and not np.any(x.constant)
