"""Widens the totals of scatters, which are kept in memory and so rounded at each step."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.graph import DType, Graph, Node, Value
from anyshape.graph.dtypes import INT32, is_float, widened
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.indexing import Scatter
from anyshape.target import Device, TargetMachine


def widen_accumulators(graph: Graph, target: TargetMachine) -> Graph:
    def rule_for(region: Graph) -> Rule | None:
        wider = {node: _wider_type(node, target.device) for node in region.nodes}

        def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
            if (wide := wider[node]) is None:
                return None
            assert isinstance(node.op, Scatter)
            values, indices = (b.cast(x, wide) for x in operands[:2]), operands[2:]
            return b.cast(b.emit(node.op, *values, *indices), operands[0].dtype)

        return rule if any(wide is not None for wide in wider.values()) else None

    return rewrite(graph, rule_for)


def _wider_type(node: Node, device: Device | None) -> DType | None:
    op = node.op
    if not isinstance(op, Scatter) or op.combine is None:
        return None
    dtype = node.results[0].dtype
    if device and dtype.itemsize < 4 and not is_float(dtype):
        return INT32  # atomics take only 32 and 64 bits
    has_float64 = device is None or device.is_gpu
    wide = op.accumulator(dtype) if has_float64 else widened(dtype)
    return None if wide == dtype else wide
