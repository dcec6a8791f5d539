"""A backward walk that finds the values of which only some rows are ever read.

A row is read where a mask lets attention see it, where a slice or a gather picks it, or where a
product or a select with a mask keeps it. Row-wise work hands that demand to its operands. All else
reads every row.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from anyshape.dims import Size, Symbol, estimate, exact_quotient
from anyshape.fusion.patterns import Attention, Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.loops.terms import postorder
from anyshape.passes.attention_masks import masking_steps
from anyshape.passes.factors import Factor
from anyshape.passes.padding.rows import Rows
from anyshape.primitives.indexing import Gather, Take
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.views import Slice, unbroadcast


@dataclass(frozen=True)
class MaskedAttention:
    match: Attention
    steps: Sequence[Value]
    batch: Factor | None = None  # among the batch axes

    @property
    def zeroes_masked_rows(self) -> bool:
        """Whether a row of -inf gives zeros, and not NaN."""
        return any(x.op == Elementwise("select") for x in {*self.match.chain} - {*self.steps})

    @property
    def mask_operands(self) -> list[Value]:
        inside = {self.match.scores, *self.steps}
        return [x for step in self.steps for x in step.operands if x not in inside]


@dataclass
class Demand:
    """`needs` has, for some nodes, the rows that they read of each operand; None is all."""

    batch: Size
    seq: Size
    late: set[Value]  # what follows from a masked attention, and so cannot tell the live rows
    wanted: dict[Value, Rows | None] = field(default_factory=dict)
    needs: dict[Node, Sequence[Rows | None]] = field(default_factory=dict)
    attentions: dict[Value, MaskedAttention] = field(default_factory=dict)  # by their results
    readers: list[Node] = field(default_factory=list)  # they pick or mask rows of one operand
    packed: dict[Value, Rows] = field(default_factory=dict)


def find_demand(graph: Graph) -> Demand | None:
    """Returns None unless some attention can leave rows out."""
    found = [
        MaskedAttention(match, steps)
        for match in Patterns(graph).attentions()
        if match.scores.dtype.itemsize >= 4 and (steps := masking_steps(match))
    ]
    late = _descendants(graph, {each.match.result for each in found})
    found = [each for each in found if late.isdisjoint(each.mask_operands)]
    if not found or (batch := _guess_batch(graph, found[0])) is None:
        return None
    seq = found[0].match.scores.shape[-1]
    demand = Demand(batch, seq, late, dict.fromkeys(graph.outputs))
    _walk_back(graph, demand, {each.match.result: each for each in found})
    _choose_packed(graph, demand)
    return demand if any(result in demand.packed for result in demand.attentions) else None


def _guess_batch(graph: Graph, attention: MaskedAttention) -> Size | None:
    """The batch size of the mask's input. A mask that is only indexed may have one of its own."""
    scores = attention.match.scores
    sources = postorder(attention.mask_operands, lambda x: x.operands)
    masks, others = (
        [x for x in values if x.op is None and x.rank and not x.is_weight]
        for values in (sources, graph.inputs)
    )
    sizes = [
        next((size for size in x.shape[:2] if size != scores.shape[-1]), x.shape[0])
        for x in masks + others
    ]
    if not masks:
        return None
    return next((size for size in sizes if size == 1 or _batch_factor(scores, size)), None)


def _descendants(graph: Graph, values: set[Value]) -> set[Value]:
    symbols: set[Symbol] = set()
    for node in graph.nodes:
        if not values.isdisjoint(node.operands) or (symbols and symbols & node.symbols):
            values.update(node.results)
            symbols.update(node.op.binds)
    return values


def _walk_back(graph: Graph, demand: Demand, masked: dict[Value, MaskedAttention]) -> None:
    wanted, needs = demand.wanted, demand.needs
    inside = {x for each in masked.values() for x in (each.match.scores, *each.match.chain)}
    for node in reversed(graph.nodes):
        result = node.results[0] if len(node.results) == 1 else None
        rows = wanted.get(result) if result else None
        if result in masked and _enter_attention(demand, masked[result]):
            pass
        elif rows and (behind := rows.behind(node)):
            needs[node] = behind
        elif result not in inside and (read := _rows_read(demand, node)):
            needs[node] = read
            demand.readers.append(node)
        for operand, need in zip(
            node.operands, needs.get(node, [None] * len(node.operands)), strict=True
        ):
            wanted[operand] = need if wanted.get(operand, need) == need else None


def _enter_attention(demand: Demand, attention: MaskedAttention) -> bool:
    scores, result = attention.match.scores, attention.match.result
    last, rows = scores.rank - 1, demand.wanted.get(result)
    down, across = Factor(last - 1, demand.seq), Factor(last, demand.seq)
    if scores.shape[-1] != demand.seq:
        return False
    if rows and (rows.seq != down or (rows.batch and rows.batch.axis >= last - 1)):
        rows = None
    batch = rows.batch if rows else _batch_factor(scores, demand.batch)
    if batch is None and demand.batch != 1:
        return False
    assert scores.producer and result.producer
    demand.wanted[result], demand.attentions[result] = rows, replace(attention, batch=batch)
    demand.needs[scores.producer] = rows, Rows(batch, across)
    demand.needs[result.producer] = None, Rows(batch, down)
    return True


def _batch_factor(scores: Value, batch: Size) -> Factor | None:
    for axis, size in enumerate(scores.shape[:-2] if batch != 1 else ()):
        if (heads := exact_quotient(size, batch)) is not None:
            return Factor(axis, batch, inner=heads)
    return None


def _rows_read(demand: Demand, node: Node) -> list[Rows | None] | None:
    """The needs of a node that picks or masks the rows of its only late operand."""
    op, late = node.op, [n for n, x in enumerate(node.operands) if x in demand.late]
    if len(late) != 1 or any(symbol.born for symbol in node.symbols):
        return None
    (place,), sizes = late, (demand.batch, demand.seq)
    x, rows = node.operands[place], None
    if isinstance(op, Slice | Gather | Take) and place == 0:
        if 2 * estimate(node.results[0].count) <= estimate(x.count):
            rows = Rows.within(x, *sizes, None if isinstance(op, Take) else op.axis)
    elif op == Elementwise("mul") or (op == Elementwise("select") and place):
        mask = unbroadcast(node.operands[not place])
        if mask.count == demand.batch * demand.seq and not mask.is_weight:
            rows = Rows.within(mask, *sizes)
    return [rows if n == place else None for n in range(len(node.operands))] if rows else None


def _choose_packed(graph: Graph, demand: Demand) -> None:
    """Packing starts at matmuls. What comes before them is cheap, and checks every row's inputs."""
    wanted, packed = demand.wanted, demand.packed
    for node in graph.nodes:
        if node in demand.needs and node not in demand.readers:
            (result,), first = node.results, node.operands[0]
            starts = result in demand.attentions or (isinstance(node.op, MatMul) and wanted[first])
            if (rows := wanted.get(result)) and (starts or packed.keys() & node.operands):
                packed[result] = rows
