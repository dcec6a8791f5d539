"""Strength reduction: a division by a constant becomes a multiplication by its reciprocal.

That can change the last bit, so it is done only where the quotient just feeds exp, erf or tanh,
whose own last bits differ between libraries. `ceil(n / 7)`, or a quotient that is an output,
stays a true division.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import uniform_number
from anyshape.primitives import GraphBuilder
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import View

_ROUNDED = [Elementwise(name) for name in ("exp", "erf", "tanh")]
_CONTINUOUS = [Elementwise(name) for name in ("add", "sub", "mul", "neg", "select")]
_DIVIDE = Elementwise("div")
_WIDEST_DIVISOR = 2.0**20


def use_reciprocals(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for)


def _rule_for(graph: Graph) -> Rule | None:
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        passes_on = node.op in _CONTINUOUS or isinstance(node.op, View | Reduce)
        if node.op not in _ROUNDED and not (passes_on and exact.isdisjoint(node.results)):
            exact.update(node.operands)

    factors: dict[Node, float] = {}
    for node in graph.nodes:
        if node.op == _DIVIDE and node.results[0] not in exact and node.results[0].dtype == FLOAT32:
            divisor = uniform_number(node.operands[1])
            if divisor is not None and 1 / _WIDEST_DIVISOR < abs(divisor) < _WIDEST_DIVISOR:
                factors[node] = 1 / float(divisor)

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        return b.mul(operands[0], factors[node]) if node in factors else None

    return rule if factors else None
