"""Selects the matmuls that a device computes with its block template."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.fusion.patterns import Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import is_float
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import BlockMatMul, MatMul
from anyshape.primitives.views import unbroadcast


def select_block_matmuls(graph: Graph) -> Graph:
    """Marks the matmuls that are worth the template. The rest are reductions in loop nests."""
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
