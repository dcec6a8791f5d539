"""Type legalization for devices: scatters of narrow types are computed in 32 bits."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT32, is_float
from anyshape.passes.rewrite import rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.indexing import Scatter


def widen_scatters(graph: Graph) -> Graph:
    """Widens the scatters that combine values, since atomics take only 32 and 64 bits."""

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
