"""The part of the graph that finds each call's live rows, from the values of its masks."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from anyshape.frontends.layers.indexing import true_positions
from anyshape.graph import Node, Value
from anyshape.graph.dtypes import BOOL, INT32, INT64, is_float
from anyshape.passes.attention_masks import MASKED_GAP, is_wild, mask_of, reaches
from anyshape.passes.factors import Factor
from anyshape.passes.padding.demand import Demand, MaskedAttention
from anyshape.passes.padding.rows import Rows
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Primitive
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.views import Copy, unbroadcast


class LiveRows(NamedTuple):
    listed: Value  # each as `sequence*seq + position`
    places: Value  # [batch, seq]: a row's number in that list, or -1
    first: Value  # [batch, 1]: a sequence's first live position
    end: Value


def entries(demand: Demand) -> dict[Value, Rows]:
    """The activations that the first packed nodes read."""
    return {
        x: rows
        for value in demand.packed
        if value.producer
        for x, rows in zip(value.operands, demand.needs[value.producer], strict=True)
        if rows and x not in demand.packed and x not in demand.late
        if is_float(x.dtype) and not unbroadcast(x).is_weight
    }


def sources(demand: Demand) -> list[Value]:
    """All values that `find_live_rows` reads."""
    masks = [x for attention in demand.attentions.values() for x in attention.mask_operands]
    given = [x for node in demand.readers for x in node.operands if x not in demand.late]
    return [*masks, *given, *entries(demand)]


def find_live_rows(b: GraphBuilder, demand: Demand, new: Mapping[Value, Value]) -> LiveRows:
    shape = demand.batch, demand.seq
    sights = {y: _sight(b, each, new) for y, each in demand.attentions.items()}
    read = [_rows_read(b, demand, node, new) for node in demand.readers]
    # A NaN reaches other rows through any mask, so a row that has one is computed.
    wild = [_any_in_row(b, rows, is_wild(b, new[x])) for x, rows in entries(demand).items()]
    live = b.broadcast_to(_either(b, *(x.is_seen for x in sights.values()), *read, *wild), shape)
    needing_all = [x.is_poisoned for x in sights.values()] + [
        b.apply("and", x.is_blind, live) if result in demand.packed else x.is_blind
        for result, x in sights.items()
    ]
    live = _either(b, live, *(b.reduce("max", x, [1]) for x in needing_all))

    flat = b.reshape(b.emit(Copy(), live), (live.count,))
    live = b.reshape(flat, shape)
    numbers = b.reshape(b.cumulative("sum", b.cast(flat, INT64), 0), shape)
    positions = b.cast(b.iota(demand.seq, 1, 2), INT32)
    return LiveRows(
        true_positions(b, flat),
        b.emit(Copy(), b.where(live, b.sub(numbers, 1), -1)),
        b.reduce("min", b.where(live, positions, demand.seq), [1]),
        b.reduce("max", b.where(live, b.add(positions, 1), 0), [1]),
    )


def _either(b: GraphBuilder, *tests: Value) -> Value:
    return functools.reduce(functools.partial(b.apply, "or"), dict.fromkeys(tests))


def _any_in_row(b: GraphBuilder, rows: Rows, test: Value) -> Value:
    return b.reduce("max", rows.exposed(b, test), [0, 1, 4], keepdims=False)


class _Sight(NamedTuple):
    """What a mask means for each `[sequence, position]`."""

    is_seen: Value  # by any query
    is_blind: Value  # it sees no key, and so takes the mean of all
    is_poisoned: Value  # its weights are NaN, which the next layer hands to every query


def _sight(b: GraphBuilder, attention: MaskedAttention, new: Mapping[Value, Value]) -> _Sight:
    mask = mask_of(b, attention.match, attention.steps, new.__getitem__)
    sizes = zip(mask.shape, attention.match.scores.shape, strict=True)
    mask = b.broadcast_to(mask, [1 if own == 1 else full for own, full in sizes])
    batch = attention.batch if attention.batch and mask.shape[attention.batch.axis] != 1 else None
    queries, keys = (Rows(batch, Factor(n, mask.shape[n])) for n in (mask.rank - 2, mask.rank - 1))
    peak = b.reduce("max", mask, [-1])
    size = peak if attention.zeroes_masked_rows else b.apply("abs", peak)
    return _Sight(
        _any_in_row(b, keys, reaches(b, mask, -MASKED_GAP)),
        _any_in_row(b, queries, b.apply("lt", peak, -MASKED_GAP / 2)),
        _any_in_row(b, queries, reaches(b, size, math.inf)),
    )


def _rows_read(b: GraphBuilder, demand: Demand, node: Node, new: Mapping[Value, Value]) -> Value:
    place, rows = next((n, rows) for n, rows in enumerate(demand.needs[node]) if rows)
    shape, count = (demand.batch, demand.seq), demand.batch * demand.seq
    if isinstance(node.op, Elementwise):
        mask = unbroadcast(new[node.operands[not place]])
        is_kept = b.apply("not", mask) if place == 2 else b.cast(mask, BOOL)
        return _any_in_row(
            b, rows, b.broadcast_to(is_kept, unbroadcast(node.operands[not place]).shape)
        )
    # The same pick, made among the rows' numbers, tells which rows it takes.
    assert isinstance(node.op, Primitive)
    b.facts.origin = node.origin
    numbers = rows.spread(b, b.reshape(b.iota(count), shape), node.operands[0].shape)
    picked = b.emit(node.op, numbers, *(new[x] for x in node.operands[1:]))
    marks = b.scatter(b.full((count,), False, BOOL), [picked], b.full(picked.shape, True, BOOL))
    return b.reshape(marks, shape)
