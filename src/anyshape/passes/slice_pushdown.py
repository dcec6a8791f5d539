"""Slice pushdown: where a model ends by picking some rows, computes only those.

A classifier reads the first token, and a decoder the last. The slice moves up through row-wise
operations, so the last layer's matmuls run on those rows alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anyshape.dims import Facts, Shape, Size, estimate, le, lt, symbols_of
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import first_element
from anyshape.passes.factors import Factor, factors_behind
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive, replaced
from anyshape.primitives.indexing import Gather
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import as_sizes
from anyshape.primitives.views import Broadcast, Reshape, Slice


@dataclass(frozen=True)
class _Part(Factor):
    """The positions `start` to `start + count` of a factor."""

    start: Size
    count: Size

    @property
    def is_known_early(self) -> bool:
        """Whether the range is free of data-dependent sizes, which may be bound too late."""
        return not any(s.born for size in (self.start, self.count) for s in symbols_of(size))

    def shape_in(self, whole: Shape) -> Shape:
        return replaced(whole, self.axis, self.outer * self.count * self.inner)

    def of(self, b: GraphBuilder, x: Value) -> Value:
        cut = b.reshape(x, replaced(x.shape, self.axis, self.outer, self.extent, self.inner))
        return b.reshape(
            b.slice(cut, self.axis + 1, self.start, self.count), self.shape_in(x.shape)
        )


def push_down_slices(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for, SimplifyingBuilder)


def _rule_for(graph: Graph) -> Rule | None:
    wanted: dict[Value, _Part | None] = dict.fromkeys(graph.outputs)  # None is the whole
    needs: dict[Node, Sequence[_Part | None]] = {}
    for node in reversed(graph.nodes):
        part = wanted.get(node.results[0]) if node.results else None
        if part and (parts := factors_behind(node, part)):
            needs[node] = parts
        else:
            wanted.update(dict.fromkeys(node.results))
            picked = _picked(node, graph.facts)
            parts = [picked if picked and picked.is_known_early else None]
            parts += [None] * len(node.operands)
        for operand, need in zip(node.operands, parts, strict=False):
            wanted[operand] = need if wanted.get(operand, need) == need else None
    # Inlining pushes slices through all else, so only a matmul and what follows it are rebuilt.
    sliced: set[Value] = set()
    for node in graph.nodes:
        is_due = isinstance(node.op, MatMul) or not sliced.isdisjoint(node.operands)
        if is_due and node in needs:
            sliced.add(node.results[0])

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        op, (result,) = node.op, node.results
        if result not in sliced:
            is_picking = not sliced.isdisjoint(node.operands)
            return b.reshape(operands[0], result.shape) if is_picking else None
        part = wanted[result]
        assert part and isinstance(op, Primitive)
        operands = [
            need.of(b, new) if need and old not in sliced else new
            for old, new, need in zip(node.operands, operands, needs[node], strict=True)
        ]
        if isinstance(op, Reshape | Broadcast):
            op = replace(op, shape=part.shape_in(result.shape))
        return b.emit(op, *operands)

    return rule if sliced else None


def _picked(node: Node, facts: Facts) -> _Part | None:
    """What a slice, or a gather at one known position, takes of its operand."""
    op = node.op
    if isinstance(op, Slice) and op.step == 1:
        part = _Part(op.axis, node.operands[0].shape[op.axis], op.start, op.count)
        rest = part.extent - part.count
        is_most = isinstance(rest, int) and rest < estimate(part.count)
        return None if is_most else part
    if isinstance(op, Gather) and not op.batch_dims:
        x, index = node.operands
        if index.contents is not None and index.contents.size == 1:
            extent, given = x.shape[op.axis], first_element(as_sizes(index.contents))
            for position in (given, given + extent):
                if facts.proves(le(0, position)) and facts.proves(lt(position, extent)):
                    return _Part(op.axis, extent, position, 1)
    return None
