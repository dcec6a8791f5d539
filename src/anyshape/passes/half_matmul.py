"""Keeps the operands of 16-bit matmuls in 16 bits, for a device's matrix units."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape.fusion.patterns import Patterns
from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, is_float, widened
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.views import Concat, View, unbroadcast


def narrow_matmuls(graph: Graph) -> Graph:
    """Multiplies 16-bit floats as they are, where the graph widens both operands first.

    In attention, factors of the queries and keys move to the scores, so that both are plain
    loads. With 16-bit operands the softmax weights are rounded too, as in FlashAttention.
    """
    return rewrite(graph, _narrowing_rule, SimplifyingBuilder)


def _narrowing_rule(graph: Graph) -> Rule:
    matches = Patterns(graph).attentions()
    scores = {match.scores for match in matches}
    scores_of = {match.result: match.scores for match in matches}
    narrow: dict[Value, DType | None] = {}

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, MatMul) or not is_float(operands[0].dtype):
            return None
        (matmul,), factors = node.results, list[Value]()
        if matmul in scores:
            operands = [_without_factors(b, x, factors) for x in operands]
        if matmul in scores_of:
            dtype = narrow[scores_of[matmul]]
            values = None if dtype is None else narrowed(b, operands[1], dtype)
            pair = [values and b.cast(operands[0], values.dtype), values]
        else:
            dtype = next((d for d in map(narrow_type, operands) if d is not None), None)
            pair = [None if dtype is None else narrowed(b, x, dtype) for x in operands]
        left, right = pair
        narrow[matmul] = left.dtype if left and right else None
        result = (
            b.emit(MatMul(widens=True), left, right)
            if left and right
            else b.emit(node.op, *operands)
        )
        for factor in factors:
            result = b.mul(result, b.cast(b.reshape(factor, ()), result.dtype))
        return result

    return rule


def _is_plain_view(x: Value) -> bool:
    return isinstance(x.op, View) and not isinstance(x.op, Concat)


def _is_widening(x: Value) -> bool:
    return x.op == Cast(FLOAT32) and widened(x.operands[0].dtype) == FLOAT32


def _with_operand(b: GraphBuilder, x: Value, operand: Value) -> Value:
    assert isinstance(x.op, View | Cast)
    return b.emit(x.op, operand)


def _without_factors(b: GraphBuilder, x: Value, factors: list[Value]) -> Value:
    """`x` without the scalars that it was last multiplied by, which are added to `factors`."""
    if _is_plain_view(x) or _is_widening(x):
        return _with_operand(b, x, _without_factors(b, x.operands[0], factors))
    if x.op == Elementwise("mul"):
        for scalar, other in (x.operands[::-1], x.operands):
            if unbroadcast(scalar).count == 1:
                factors.append(unbroadcast(scalar))
                return _without_factors(b, other, factors)
    return x


def narrow_type(x: Value) -> DType | None:
    while _is_plain_view(x):
        x = x.operands[0]
    return x.operands[0].dtype if _is_widening(x) else None


def narrowed(b: GraphBuilder, x: Value, dtype: DType) -> Value | None:
    """`x` in `dtype`, if it was widened from `dtype` or is a constant that `dtype` holds."""
    if _is_plain_view(x):
        source = narrowed(b, x.operands[0], dtype)
        return source and _with_operand(b, x, source)
    if isinstance(x.op, Cast):
        return x.operands[0] if x.operands[0].dtype == dtype else None
    if x.constant is None:
        return None
    with np.errstate(over="ignore"):  # the cast of a small constant has been folded
        rounded = x.constant.astype(dtype)
    return b.constant(rounded) if (rounded == x.constant).all() else None
