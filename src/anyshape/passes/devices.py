"""The rewrites that only a device wants."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape.dims import ceildiv
from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT32, is_float, widened
from anyshape.loops.functions import identity_of
from anyshape.passes.patterns import Patterns
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder, unbroadcast
from anyshape.primitives import GraphBuilder
from anyshape.primitives.indexing import Scatter
from anyshape.primitives.matmul import BlockMatMul, MatMul
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Concat, Copy, View

_LONGEST_REDUCTION = 1 << 16
_PARTS = 128


def narrow_products(graph: Graph) -> Graph:
    """Multiplies 16-bit floats as they are, where the graph widens both operands first.

    In attention, factors of the queries and keys move to the scores, so that both are plain
    loads. With 16-bit operands its weights are rounded to 16 bits too, as in FlashAttention.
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
        (product,), factors = node.results, list[Value]()
        if product in scores:
            operands = [_without_factors(b, x, factors) for x in operands]
        if product in scores_of:
            dtype = narrow[scores_of[product]]
            values = None if dtype is None else _narrowed(b, operands[1], dtype)
            pair = [values and b.cast(operands[0], values.dtype), values]
        else:
            dtype = next((d for d in map(_narrow_type, operands) if d is not None), None)
            pair = [None if dtype is None else _narrowed(b, x, dtype) for x in operands]
        left, right = pair
        narrow[product] = left.dtype if left and right else None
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
    """`x` but for the scalars that it was last multiplied by, which are added to `factors`."""
    if _is_plain_view(x) or _is_widening(x):
        return _with_operand(b, x, _without_factors(b, x.operands[0], factors))
    if x.op == Elementwise("mul"):
        for scalar, other in (x.operands[::-1], x.operands):
            if unbroadcast(scalar).count == 1:
                factors.append(unbroadcast(scalar))
                return _without_factors(b, other, factors)
    return x


def _narrow_type(x: Value) -> DType | None:
    while _is_plain_view(x):
        x = x.operands[0]
    return x.operands[0].dtype if _is_widening(x) else None


def _narrowed(b: GraphBuilder, x: Value, dtype: DType) -> Value | None:
    """The same numbers in `dtype`, if they were widened from it."""
    if _is_plain_view(x):
        source = _narrowed(b, x.operands[0], dtype)
        return source and _with_operand(b, x, source)
    if _is_widening(x):
        return x.operands[0] if x.operands[0].dtype == dtype else None
    if x.constant is None:
        return None
    with np.errstate(over="ignore"):  # the cast of a small constant has been folded
        rounded = x.constant.astype(dtype)
    return b.constant(rounded) if (rounded == x.constant).all() else None


def block_products(graph: Graph) -> Graph:
    """Marks the products that are worth the template. The rest are reductions in loop nests."""
    return rewrite(graph, _blocking_rule, SimplifyingBuilder)


def _blocking_rule(graph: Graph) -> Rule:
    matches = Patterns(graph).attentions()
    in_attention = {value for match in matches for value in (match.scores, match.result)}

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, MatMul) or node.results[0] in in_attention:
            return None
        left, right = operands
        if not is_float(left.dtype) or right.shape[-1] == 1 or 0 in (*left.shape, *right.shape):
            return None
        # With the inner axis last, rows stay aligned however odd the number of columns is.
        transposed = left.dtype.itemsize == 2 and unbroadcast(right).is_static
        if transposed:
            right = b.moveaxis(right, -1, -2)
        return b.emit(BlockMatMul(node.results[0].dtype, transposed), left, right)

    return rule


def split_long_reductions(graph: Graph) -> Graph:
    """A reduction to one number would run on one core. Its parts can run on many."""

    def is_long(node: Node) -> bool:
        if not isinstance(node.op, Reduce) or node.results[0].count != 1:
            return False
        (x,) = node.operands
        is_unrounded = x.dtype == widened(x.dtype)
        return is_unrounded and graph.facts.interval(x.count).high > _LONGEST_REDUCTION

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if not is_long(node):
            return None
        assert isinstance(node.op, Reduce)
        (x,), kind = operands, node.op.kind
        length = ceildiv(x.count, _PARTS)
        flat, missing = b.reshape(x, (x.count,)), _PARTS * length - x.count
        rows = b.reshape(b.pad(flat, 0, 0, missing, identity_of(kind, x.dtype)), (_PARTS, length))
        parts = b.emit(Copy(), b.reduce(kind, rows, [1]))
        return b.reshape(b.reduce(kind, parts, [0]), (1,) * x.rank)

    return rewrite(graph, lambda region: rule if any(map(is_long, region.nodes)) else None)


def widen_scatters(graph: Graph) -> Graph:
    """Atomic operations take 32 and 64 bits."""

    def is_narrow(node: Node) -> bool:
        combines = isinstance(node.op, Scatter) and node.op.combine is not None
        return combines and node.results[0].dtype.itemsize < 4

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        if not is_narrow(node):
            return None
        assert isinstance(node.op, Scatter)
        x, updates, *indices = operands
        wide = FLOAT32 if is_float(x.dtype) else INT32
        return b.cast(b.emit(node.op, b.cast(x, wide), b.cast(updates, wide), *indices), x.dtype)

    return rewrite(graph, lambda region: rule if any(map(is_narrow, region.nodes)) else None)
