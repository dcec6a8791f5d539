"""Takes work out of the way from one quantized tensor to the next.

Bytes that are only moved or pooled by their maximum, and then quantized as they were, stay bytes.
And the division by the next scale joins the factor of a product's sums.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import INT32
from anyshape.loops.terms import postorder
from anyshape.passes.quantized_operands import compact
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder, uniform_number
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive
from anyshape.primitives.linear_quantization import LinearDequantize, LinearQuantize
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Reshape, Transpose, View, unbroadcast

_WIDEST_SCALE = 2.0**40
_EXTREMES = (Elementwise("max"), Elementwise("min"))
_DEEPEST = 24


def simplify_requantization(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for, SimplifyingBuilder)


def _rule_for(graph: Graph) -> Rule | None:
    if not any(isinstance(node.op, LinearQuantize) for node in graph.nodes):
        return None
    users, outputs = graph.users(), set(graph.outputs)
    shared: set[Value] = set()  # of the new graph

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        for old, new in zip(node.operands, operands, strict=True):
            if len(users[old]) > 1 or old in outputs:
                shared.add(new)
        if not isinstance(node.op, LinearQuantize) or operands[0].op != Elementwise("div"):
            return None
        (x, divisor), zero = operands[0].operands, operands[1]
        scale = uniform_number(divisor)
        if scale is None or not 1 / _WIDEST_SCALE < scale < _WIDEST_SCALE:
            return None
        divisor = b.reshape(compact(b, divisor), ())
        if steps := _divided(b, x, divisor, shared, _DEEPEST):
            return b.emit(node.op, steps, zero)
        if uniform_number(zero) is None:
            return None
        return _as_bytes(b, x, b.reshape(compact(b, zero), ()), divisor, node.op.dtype)

    return rule


def _divided(
    b: GraphBuilder, x: Value, divisor: Value, shared: set[Value], depth: int
) -> Value | None:
    """`x / divisor`, if `x` is a product's scaled sums, with a bias or a clamp after them.

    The last bit may change, as it does with the order of any sum of floats.
    """
    if x in shared or not depth:
        return None
    if isinstance(x.op, LinearDequantize) and x.operands[0].dtype == INT32:
        sums, offset, scale = x.operands
        return b.dequantize(sums, offset, _quotient(b, scale, divisor))
    if isinstance(x.op, Reshape | Transpose):
        inner = _divided(b, x.operands[0], divisor, shared, depth - 1)
        return inner and b.emit(x.op, inner)
    if isinstance(x.op, Elementwise) and x.op in (Elementwise("add"), *_EXTREMES):
        other, constant = sorted(x.operands, key=lambda y: unbroadcast(y).is_static)
        if unbroadcast(constant).is_static and (
            inner := _divided(b, other, divisor, shared, depth - 1)
        ):
            return b.apply(x.op.function, inner, _quotient(b, constant, divisor))
    return None


def _quotient(b: GraphBuilder, x: Value, divisor: Value) -> Value:
    return b.precomputed(b.div(unbroadcast(x), divisor))


def _as_bytes(b: GraphBuilder, x: Value, zero: Value, scale: Value, dtype: DType) -> Value | None:
    """The quantized `x`, if that takes no arithmetic. Quantizing keeps the order of numbers."""

    def picked_from(y: Value) -> Sequence[Value]:
        picks = y.op in _EXTREMES or (isinstance(y.op, Reduce) and y.op.kind in ("max", "min"))
        return y.operands if (picks or isinstance(y.op, View)) and not _is_number(y) else ()

    def is_alike(y: Value) -> bool:
        if not isinstance(y.op, LinearDequantize) or y.operands[0].dtype != dtype:
            return False
        return list(map(uniform_number, y.operands[1:])) == list(map(uniform_number, (zero, scale)))

    order = postorder([x], picked_from)
    if not all(picked_from(y) or _is_number(y) or is_alike(y) for y in order):
        return None
    new: dict[Value, Value] = {}
    for y in order:
        if _is_number(y):
            q = b.quantize(b.div(b.scalar(uniform_number(y), y.dtype), scale), zero, dtype)
            new[y] = b.full(y.shape, q if uniform_number(q) else 0, dtype)  # masked loads give 0
        elif is_alike(y):
            new[y] = y.operands[0]
        else:
            assert isinstance(y.op, Primitive)
            new[y] = b.emit(y.op, *map(new.__getitem__, y.operands))
    return new[x]


def _is_number(x: Value) -> bool:
    number = uniform_number(x)
    return number is not None and not math.isnan(number)
