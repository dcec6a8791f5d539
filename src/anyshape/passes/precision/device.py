"""Half precision on a device: rounds operands to float16, which its matrix units multiply."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.fusion.patterns import Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT16, FLOAT32
from anyshape.passes.half_matmul import narrow_type
from anyshape.passes.precision.selection import find_linears
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.views import unbroadcast


def round_to_float16(graph: Graph) -> Graph:
    """Only adds casts. The pass `half-matmuls` then sees that both operands are narrow."""
    return rewrite(graph, _rule_for)


def _rule_for(graph: Graph) -> Rule:
    # For each matmul, the operands to round. Attention's weights follow its values.
    places = {linear.node.results[0]: (0, 1) for linear in find_linears(graph)}
    places_in_attention = {
        matmul: rounded
        for match in Patterns(graph).attentions()
        if match.scores.dtype == FLOAT32
        for matmul, rounded in ((match.scores, (0, 1)), (match.result, (1,)))
    }

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        result = node.results[0]
        own = places.get(result) or places_in_attention.get(result)
        if not own or all(narrow_type(operands[n]) is not None for n in own):
            return None
        return b.emit(
            MatMul(), *(_rounded(b, x) if n in own else x for n, x in enumerate(operands))
        )

    return rule


def _rounded(b: GraphBuilder, x: Value) -> Value:
    return b.broadcast_to(b.cast(b.cast(unbroadcast(x), FLOAT16), FLOAT32), x.shape)
