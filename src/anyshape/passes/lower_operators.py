"""Lowers each call of a kit operator to the kernel, body or fallback that the target runs."""

from __future__ import annotations

from anyshape.graph import Graph, Value
from anyshape.passes.rewrite import rewrite
from anyshape.primitives import GraphBuilder
from anyshape.primitives.control import Control, OperatorCall
from anyshape.tiling.targets import KernelTarget


def lower_operators(graph: Graph, target: KernelTarget) -> Graph:
    class Lowering(GraphBuilder):
        """Lowers calls as they are emitted, so also those that an operator's body makes."""

        def emit_control(self, op: Control, *operands: Value) -> tuple[Value, ...]:
            if isinstance(op, OperatorCall):
                return tuple(op.lower(self, operands, target))
            return super().emit_control(op, *operands)

    return rewrite(graph, builder=Lowering) if _has_calls(graph) else graph


def _has_calls(graph: Graph) -> bool:
    return any(
        isinstance(node.op, OperatorCall) or any(map(_has_calls, node.op.regions))
        for node in graph.nodes
    )
