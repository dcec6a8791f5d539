"""Graphs are never edited: a pass builds the next graph from the last, node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape.dims import symbols_of
from anyshape.graph import Graph, Node, Value
from anyshape.loops.terms import postorder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive
from anyshape.primitives.control import Control

# Given a node of the old graph and its operands in the new one: its new result, or None to keep it.
Rule = Callable[[GraphBuilder, Node, Sequence[Value]], Value | None]


def rewrite(
    graph: Graph,
    rule_for: Callable[[Graph], Rule | None] | None = None,
    builder: type[GraphBuilder] = GraphBuilder,
    adds_guards: bool = False,
) -> Graph:
    """`rule_for` is asked once for the graph and once for each region, and may study it first.

    It gives None where it has nothing to do. A rule that `adds_guards` gets a copy of the facts,
    since the old graph does not bind the new one's symbols.
    """
    facts = graph.facts.copy() if adds_guards else graph.facts
    b, rule = builder(facts), rule_for(graph) if rule_for else None
    regions = {
        region: rewrite(region, rule_for, builder, adds_guards)
        for node in graph.nodes
        for region in node.op.regions
    }
    if rule_for and rule is None and all(new is old for old, new in regions.items()):
        return graph
    inputs = [b.input(value.type, value.name, value.kind) for value in graph.inputs]
    return eliminate_dead_code(b.finish(replay(b, graph, inputs, rule, regions.__getitem__)))


def replay(
    b: GraphBuilder,
    graph: Graph,
    inputs: Sequence[Value],
    rule: Rule | None = None,
    rewrite_region: Callable[[Graph], Graph] = rewrite,
) -> list[Value]:
    """Builds the nodes of `graph` in `b`, from `inputs`, and returns its outputs there."""
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        graph.facts.origin = b.facts.origin = node.origin
        op, operands = node.op, [new[operand] for operand in node.operands]
        if isinstance(op, Control):
            regions = tuple(map(rewrite_region, op.regions))
            results = b.emit_control(op.with_regions(regions), *operands)
        else:
            assert isinstance(op, Primitive)
            results = ((rule and rule(b, node, operands)) or b.emit(op, *operands),)
        new.update(zip(node.results, results, strict=True))
    return [new[output] for output in graph.outputs]


def remade(b: GraphBuilder, value: Value, kind: type[Primitive] = Primitive) -> Value:
    """`value` built again in `b`, as far back as its operations are of `kind`.

    That gives a static value of the old graph, which the rewrite may not have reached yet.
    """
    new: dict[Value, Value] = {}
    for x in postorder([value], lambda x: x.operands if isinstance(x.op, kind) else ()):
        new[x] = b.emit(x.op, *(new[y] for y in x.operands)) if isinstance(x.op, kind) else x
    return new[value]


def eliminate_dead_code(graph: Graph) -> Graph:
    values = set(graph.outputs)
    symbols = {symbol for guard in graph.facts.guards for symbol in guard.condition.symbols}
    symbols.update(s for output in graph.outputs for size in output.shape for s in symbols_of(size))
    has_binders = any(node.op.binds for node in graph.nodes)
    live: list[Node] = []
    for node in reversed(graph.nodes):
        is_read = not (values.isdisjoint(node.results) and symbols.isdisjoint(node.op.binds))
        if is_read or (isinstance(node.op, Control) and node.op.has_effect):
            live.append(node)
            values.update(node.operands)
            if has_binders:
                symbols |= node.symbols
    return Graph(graph.facts, graph.inputs, live[::-1], graph.outputs)
