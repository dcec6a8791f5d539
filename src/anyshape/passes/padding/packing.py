"""Packs a padded batch into one sequence of its live rows, for all row-wise work.

Attention keeps the padded shape. It reads and writes through views of the packed rows, and is told
the range that each sequence has. docs/architecture.md has an example.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import INT32
from anyshape.loops.terms import postorder
from anyshape.passes.factors import Factor
from anyshape.passes.padding.demand import Demand, find_demand
from anyshape.passes.padding.live_rows import LiveRows, find_live_rows, sources
from anyshape.passes.padding.rows import Rows
from anyshape.passes.rewrite import eliminate_dead_code, replay
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive
from anyshape.primitives.matmul import LiveRange
from anyshape.primitives.views import Broadcast, Copy, Reshape


def skip_padding(graph: Graph) -> Graph:
    if (demand := find_demand(graph)) is None:
        return graph
    b = SimplifyingBuilder(graph.facts)
    inputs = [b.input(x.type, x.name, x.kind) for x in graph.inputs]
    # The live rows are needed before the first matmul, so all that they follow from moves up.
    early = _nodes_for(graph, demand)
    known = [*graph.inputs, *(x for node in early for x in node.results)]
    made = replay(b, Graph(graph.facts, graph.inputs, list(early), known), inputs)
    live = find_live_rows(b, demand, dict(zip(known, made, strict=True)))
    rest = Graph(graph.facts, known, [n for n in graph.nodes if n not in early], graph.outputs)
    return eliminate_dead_code(b.finish(replay(b, rest, made, _Packer(demand, live).rule)))


def _nodes_for(graph: Graph, demand: Demand) -> dict[Node, None]:
    binders = [n for n in graph.nodes if n.op.binds and demand.late.isdisjoint(n.operands)]
    roots = [*sources(demand), *(x for node in binders for x in node.operands)]
    needed = {*binders, *(x.producer for x in postorder(roots, lambda x: x.operands))}
    return {node: None for node in graph.nodes if node in needed}


class _Packer:
    def __init__(self, demand: Demand, live: LiveRows) -> None:
        self._demand, self._live = demand, live

    def rule(self, b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        demand, live, op, (result,) = self._demand, self._live, node.op, node.results
        assert isinstance(op, Primitive)
        rows = demand.packed.get(result)
        if rows and result not in demand.attentions:
            triples = zip(node.operands, operands, demand.needs[node], strict=True)
            operands = [
                self._pack(b, new, need) if need and old not in demand.packed else new
                for old, new, need in triples
            ]
            if isinstance(op, Reshape | Broadcast):
                op = replace(op, shape=rows.packed_shape(result.shape, live.listed.count))
            return b.emit(op, *operands)
        operands = [self._unpack(b, *pair) for pair in zip(node.operands, operands, strict=True)]
        if result in demand.attentions:
            operands[1] = b.emit(LiveRange(), operands[1], self._ranges(b, node))
        padded = b.emit(op, *operands)
        return rows.pack(b, padded, live.listed) if rows else padded

    def _pack(self, b: GraphBuilder, x: Value, rows: Rows) -> Value:
        if isinstance(x.op, Broadcast) and x.producer and rows.behind(x.producer) == [None]:
            shape = rows.packed_shape(x.shape, self._live.listed.count)
            return b.broadcast_to(x.operands[0], shape)
        return rows.pack(b, x, self._live.listed)

    def _unpack(self, b: GraphBuilder, old: Value, new: Value) -> Value:
        rows, live = self._demand.packed.get(old), self._live
        return rows.unpack(b, new, live.places, live.listed.count, old.shape) if rows else new

    def _ranges(self, b: GraphBuilder, node: Node) -> Value:
        (result,), live = node.results, self._live
        rows = [live.first, live.end]
        if result not in self._demand.packed:
            rows = [b.full(live.end.shape, size, INT32) for size in (0, result.shape[-2])]
        table = b.emit(Copy(), b.concat([*rows, live.end], 1))
        columns = Rows(self._demand.attentions[result].batch, Factor(result.rank - 1, 3))
        return columns.spread(b, table, (*result.shape[:-2], 1, 3))
