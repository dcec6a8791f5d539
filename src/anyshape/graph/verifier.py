"""The graph IR's verifier: the invariants that every pass must keep."""

from __future__ import annotations

from collections.abc import Set

from anyshape.dims import Symbol
from anyshape.graph.ir import Graph


def verify_graph(graph: Graph, outer: Set[Symbol] = frozenset()) -> None:
    """Raises AssertionError unless values and symbols are defined once, before their uses."""
    defined, bound = set(graph.inputs), set(outer)
    for node in graph.nodes:
        label = f"{type(node.op).__name__} of {node.origin}"
        if not defined.issuperset(node.operands):
            raise AssertionError(f"{label} reads a value that is not yet defined")
        if any(result in defined or result.producer is not node for result in node.results):
            raise AssertionError(f"{label} has a result that is not its own")
        if unbound := {symbol for symbol in node.symbols - bound if symbol.born}:
            raise AssertionError(f"{label} uses {unbound} before a run can know it")
        defined.update(node.results)
        bound.update(node.op.binds)
        for region in node.op.regions:
            verify_graph(region, bound)
    if not defined.issuperset(graph.outputs):
        raise AssertionError("the graph returns a value that it does not define")
