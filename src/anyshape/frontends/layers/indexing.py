"""Index computations: take-along-axis, argmax, binary search, nonzero and unique."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT32, INT64, is_float
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.regions import Turn
from anyshape.primitives.selection import TruePositions


def coordinates_along(b: GraphBuilder, indices: Value, axis: int) -> list[Value]:
    """Returns `indices` for `axis`, and each element's own position for every other axis."""
    return [
        indices if other == axis else b.iota(size, other, indices.rank)
        for other, size in enumerate(indices.shape)
    ]


def take_along(b: GraphBuilder, x: Value, indices: Value, axis: int) -> Value:
    """NumPy's `take_along_axis`, where `indices` may be smaller than `x` on the other axes."""
    return b.take(x, coordinates_along(b, indices, axis))


def position_of_extreme(
    b: GraphBuilder, kind: str, x: Value, axis: int, last: bool = False
) -> Value:
    """The argmax or argmin along `axis`, which is kept. NaN beats every number."""
    found = b.apply("eq", x, b.reduce(kind, x, [axis]))
    if is_float(x.dtype):
        found = b.apply("or", found, b.apply("ne", x, x))
    # Narrow positions have twice the lanes.
    dtype = INT32 if b.facts.proves(dims.le(x.shape[axis], 2**31 - 1)) else INT64
    positions = b.cast(b.iota(x.shape[axis], axis, x.rank), dtype)
    places = b.where(found, positions, -1 if last else np.iinfo(dtype).max)
    return b.cast(b.reduce("max" if last else "min", places, [axis]), INT64)


def insertion_points(b: GraphBuilder, ordered: Value, x: Value, is_right: bool) -> Value:
    """`searchsorted` along the last axis: a binary search, in as many steps as its length needs."""
    length = ordered.shape[-1]

    def halve(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        below, step = states
        probe = r.apply("min", r.add(below, step), length)
        seen = r.gather(r.pad(ordered, -1, 1, 0), probe, -1, ordered.rank - 1)
        is_past = r.apply("lt" if is_right else "le", x, seen)
        halved = r.div(r.add(step, 1), 2)
        return r.apply("lt", 1, step), [r.where(is_past, below, probe), halved], []

    return build_loop(b, 64, [b.full(x.shape, 0, INT64), b.sizes(length)], halve)[0]


def true_positions(b: GraphBuilder, mask: Value) -> Value:
    """Returns the ascending flat positions at which a boolean tensor is true."""
    length = mask.count
    mask = b.reshape(mask, (length,))
    count = b.item(b.reduce("sum", b.cast(mask, INT64), [0]), 0, length)
    return b.emit(TruePositions(count), mask)


def nonzero_places(b: GraphBuilder, x: Value) -> Value:
    """Returns the coordinates of the nonzero elements as `[rank, count]`, in row-major order."""
    flat = b.unsqueeze(true_positions(b, b.cast(x, BOOL)), [0])
    rows: list[Value] = []
    for size in reversed(x.shape[1:]):
        # The positions are not negative, so the cheaper truncating division serves.
        divisor = dims.maximum(size, 1)
        outer = b.div(flat, divisor)
        rows.append(b.sub(flat, b.mul(outer, divisor)))
        flat = outer
    return b.concat([flat, *reversed(rows)], 0) if x.rank else b.slice(flat, 0, 0, 0)


def distinct(b: GraphBuilder, x: Value, axis: int, is_sorted: bool = True) -> Sequence[Value]:
    """Returns the unique slices, their first indices, the inverse indices, and the counts."""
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
    if not is_sorted:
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

    def by_column(body: GraphBuilder, iteration: Size, states: list[Value]) -> Turn:
        (order,) = states
        column = body.squeeze(body.slice(rows, 1, width - 1 - iteration, 1), [1])
        refined = body.gather(order, body.argsort(body.gather(column, order), 0))
        return body.constant(True), [refined], []

    return build_loop(b, width, [b.iota(length)], by_column)[0]
