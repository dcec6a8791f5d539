"""Two-stage reduction for devices: a long reduction to one number is split between cores."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import ceildiv
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import widened
from anyshape.loops.functions import identity_of
from anyshape.passes.rewrite import rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Copy

_LONGEST_REDUCTION = 1 << 16
_PARTS = 128


def split_long_reductions(graph: Graph) -> Graph:
    """Reduces equal parts on many cores, then their results. One stage would use one core."""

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
