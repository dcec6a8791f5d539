"""Packs the right operands of matrix products into the panels that the micro-kernel streams.

Packing is ordinary views and a copy. So constant weights are packed in init like all that is
static, and other operands by a kernel that fuses with whatever computes them.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import ceildiv
from anyshape.graph import Graph, Node, Value
from anyshape.passes.patterns import Patterns
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import unbroadcast
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul, PanelMatMul
from anyshape.primitives.views import Copy
from anyshape.target import Target
from anyshape.tiling.matmul import matmul_tile


def pack_products(graph: Graph, target: Target) -> Graph:
    def rule_for(region: Graph) -> Rule:
        attentions = Patterns(region).attentions()
        in_attention = {value for match in attentions for value in (match.scores, match.result)}

        def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
            if not isinstance(node.op, MatMul) or node.results[0] in in_attention:
                return None
            left, right = operands
            return None if _is_plain_reduction(left, right) else _packed(b, left, right, target)

        return rule

    return rewrite(graph, rule_for)


def _is_plain_reduction(left: Value, right: Value) -> bool:
    """Where no packed element would be used twice, a loop nest does better."""
    one_pass = left.shape[-2] == 1 and not right.is_static
    return one_pass or right.shape[-1] == 1 or 0 in (*left.shape, *right.shape)


def _packed(b: GraphBuilder, left: Value, right: Value, target: Target) -> Value:
    *batch, inner, columns = right.shape
    if unbroadcast(right).shape[-2:] == (inner, columns):
        right = unbroadcast(right)
    width = matmul_tile(target, right.dtype.itemsize, columns).width
    count = ceildiv(columns, width)
    padded = b.pad(right, -1, 0, b.facts.simplify(count * width - columns))
    panels = b.moveaxis(b.reshape(padded, (*right.shape[:-1], count, width)), -2, -3)
    spread = b.broadcast_to(b.emit(Copy(), panels), (*batch, count, inner, width))
    return b.emit(PanelMatMul(columns), left, spread)
