"""Operators whose number of results depends on the data."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT64
from anyshape.primitives import GraphBuilder, build_loop


def true_positions(b: GraphBuilder, mask: Value) -> Value:
    """Where a boolean tensor is true, as ascending positions in its flattened form."""
    length = mask.count
    mask = b.reshape(mask, (length,))
    ones = b.cast(mask, INT64)
    count = b.item(b.reduce("sum", ones, [0]), 0, length)
    # Slot 0 takes the positions that are false, and is then cut off.
    slots = b.where(mask, b.cumulative("sum", ones, 0), 0)
    return b.slice(b.scatter(b.full((count + 1,), 0, INT64), [slots], b.iota(length)), 0, 1, count)


@converter("NonZero")
def non_zero(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    flat = b.unsqueeze(true_positions(b, b.cast(x, BOOL)), [0])
    rows: list[Value] = []
    for size in reversed(x.shape[1:]):
        # The positions are not negative, so the cheaper truncating division serves.
        divisor = dims.maximum(size, 1)
        outer = b.div(flat, divisor)
        rows.append(b.sub(flat, b.mul(outer, divisor)))
        flat = outer
    return b.concat([flat, *reversed(rows)], 0) if x.rank else b.slice(flat, 0, 0, 0)


def _along_axis(n: NodeContext) -> tuple[Value, int]:
    x = n[0]
    if n.has("axis"):
        return x, n.b.axis(n.integer("axis"), x.rank)
    return n.b.reshape(x, (x.count,)), 0


@converter("Compress")
def compress(n: NodeContext) -> Value:
    b, (x, axis), mask = n.b, _along_axis(n), n[1]
    n.expect(mask.rank == 1 and mask.dtype == BOOL, "the condition must be a boolean vector")
    mask = b.slice(mask, 0, 0, n.facts.simplify(dims.minimum(mask.shape[0], x.shape[axis])))
    return b.gather(x, true_positions(b, mask), axis)


@converter("Unique")
def unique(n: NodeContext) -> Sequence[Value]:
    b, (x, axis) = n.b, _along_axis(n)
    length, width = x.shape[axis], dims.product(x.shape[:axis] + x.shape[axis + 1 :])
    rows = b.reshape(b.moveaxis(x, axis, 0), (length, width))
    order, places = _lexicographic_order(b, rows), b.iota(length)
    previous = b.gather(order, b.apply("max", b.sub(places, 1), 0))
    differs = b.apply("ne", b.gather(rows, order), b.gather(rows, previous))
    is_first = b.apply("or", b.reduce("max", differs, [1], False), b.apply("eq", places, 0))
    starts = true_positions(b, is_first)
    first = b.gather(order, starts)
    counts = b.sub(b.slice(b.pad(starts, 0, 0, 1, length), 0, 1, starts.shape[0]), starts)
    group = b.sub(b.cumulative("sum", b.cast(is_first, INT64), 0), 1)
    if not n.flag("sorted", True):
        by_appearance = b.argsort(first, 0)
        first, counts = b.gather(first, by_appearance), b.gather(counts, by_appearance)
        group = b.gather(_unpermuted(b, b.iota(first.shape[0]), by_appearance), group)
    return b.gather(x, first, axis), first, _unpermuted(b, group, order), counts


def _unpermuted(b: GraphBuilder, x: Value, order: Value) -> Value:
    return b.scatter(b.full(x.shape, 0, x.dtype), [order], x)


def _lexicographic_order(b: GraphBuilder, rows: Value) -> Value:
    """The stable order of a matrix's rows: sorted by each column in turn, from the last."""
    length, width = b.shape_of(rows)
    if width == 1:
        return b.argsort(b.reshape(rows, (length,)), 0)

    def by_column(
        body: GraphBuilder, iteration: Size, states: list[Value]
    ) -> tuple[Value, list[Value], list[Value]]:
        (order,) = states
        column = body.squeeze(body.slice(rows, 1, width - 1 - iteration, 1), [1])
        refined = body.gather(order, body.argsort(body.gather(column, order), 0))
        return body.constant(True), [refined], []

    return build_loop(b, width, [b.iota(length)], by_column)[0]
