"""Finds the values that follow cheaply from gathered rows, as a graph network's messages do.

There are many more edges than nodes, so each kernel had better gather its rows again.
"""

from __future__ import annotations

from anyshape.graph import Graph, Value
from anyshape.loops.functions import FUNCTIONS
from anyshape.primitives.indexing import Gather, Take
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.views import Broadcast, Reshape

_GATHERING_COST, _MOST_COST = 2, 16


def gathered_rows(graph: Graph) -> set[Value]:
    costs: dict[Value, int] = {}
    for node in graph.nodes:
        op, sources = node.op, [x for x in node.operands if not isinstance(x.op, Broadcast)]
        if isinstance(op, Gather | Take) and _gathers_rows(node.results[0]):
            costs[node.results[0]] = _GATHERING_COST
        elif isinstance(op, Elementwise | Cast | Reshape) and sources:
            own = FUNCTIONS[op.function].cost if isinstance(op, Elementwise) else 0
            if (cost := own + sum(costs.get(x, _MOST_COST + 1) for x in sources)) <= _MOST_COST:
                costs[node.results[0]] = cost
    return set(costs)


def _gathers_rows(x: Value) -> bool:
    table, *indices = x.operands
    if table.is_weight or table.rank < 2 or x.shape[-1] != table.shape[-1]:
        return False
    if isinstance(x.op, Gather):
        return x.op.axis < table.rank - 1
    return all(isinstance(index.op, Broadcast) for index in indices)
