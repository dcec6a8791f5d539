"""Gathers, scatters, and selections whose size depends on the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Shape, Size, eq, le
from anyshape.frontends.aten.calls import Call, Number, Operand, first_result_is_read, lowers
from anyshape.frontends.aten.operators.pointwise import floored_quotient, multiply
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.indexing import (
    coordinates_along,
    distinct,
    nonzero_places,
    take_along,
    true_positions,
)
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, FLOAT64, INT64, is_float, is_integer, widened
from anyshape.loops.functions import identity_of
from anyshape.loops.terms import postorder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import Fusible
from anyshape.primitives.indexing import NotNegative
from anyshape.primitives.views import Broadcast, Reshape, unbroadcast

_COMBINATIONS = {
    "sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod",
    "amax": "max", "amin": "min",
}  # fmt: skip


def _from_zero(c: Call, indices: Value) -> Value:
    """Only subscripts count from the end in torch: elsewhere a negative index is an error."""
    if isinstance(indices.op, Broadcast | Reshape):
        return c.b.emit(indices.op, _from_zero(c, indices.operands[0]))
    behind = postorder([indices], lambda x: x.operands if is_integer(x.dtype) else ())
    is_from_data = any(not isinstance(x.op, Fusible) or is_float(x.dtype) for x in behind)
    return c.b.emit(NotNegative(), indices) if is_from_data else indices


@lowers("embedding")
def embedding(c: Call, table: Value, indices: Value, *_: Any) -> Value:
    return c.b.gather(table, _from_zero(c, indices))


@lowers("index_select")
def index_select(c: Call, x: Value, dim: int, indices: Value) -> Value:
    y = c.b.gather(x, c.with_axis(_from_zero(c, indices)), dim)
    return y if x.rank else c.b.reshape(y, ())


@lowers("take")
def take(c: Call, x: Value, indices: Value) -> Value:
    return c.b.gather(c.b.reshape(x, (x.count,)), indices)


@lowers("gather")
def gather(c: Call, x: Value, dim: int, indices: Value, *_: Any) -> Value:
    if indices.count == 0:
        return c.b.full(indices.shape, 0, x.dtype)
    y = take_along(c.b, c.with_axis(x), c.with_axis(_from_zero(c, indices)), c.axis(x, dim))
    return c.b.reshape(y, indices.shape)


def _subscripts(c: Call, x: Value, indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integer indices by axis. A mask becomes one for each of its axes."""
    b, axis, found = c.b, 0, {}
    for index in indices:
        if index is not None and index.dtype in (BOOL, np.uint8):
            places = nonzero_places(b, index)
            for row, size in enumerate(index.shape):
                c.facts.require(
                    eq(size, x.shape[axis]), "a mask must have the shape that it indexes"
                )
                found[axis] = b.squeeze(b.slice(places, 0, row, 1), [0])
                axis += 1
            continue
        if index is not None:
            found[axis] = index
        axis += 1
    return found


def _coordinates(b: GraphBuilder, x: Value, given: dict[int, Value]) -> tuple[list[Value], Shape]:
    """NumPy's advanced indexing: an index for every axis of `x`, and the shape of the result."""
    common = b.broadcast_shapes(*(index.shape for index in given.values()))
    others = [axis for axis in range(x.rank) if axis not in given]
    lead = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [x.shape[axis] for axis in others]
    shape, trailing = (*sizes[:lead], *common, *sizes[lead:]), (1,) * (len(others) - lead)
    places = {axis: b.reshape(index, (*index.shape, *trailing)) for axis, index in given.items()}
    for at, axis in enumerate(others):
        places[axis] = b.iota(x.shape[axis], at if at < lead else at + len(common), len(shape))
    return [places[axis] for axis in range(x.rank)], shape


@lowers("index.Tensor _unsafe_index.Tensor")
def index(c: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    given = _subscripts(c, x, indices)
    if len(given) == 1:
        ((axis, places),) = given.items()
        return c.b.gather(x, places, axis)
    return c.b.take(x, _coordinates(c.b, x, given)[0])


@lowers("index_put _unsafe_index_put")
def index_put(
    c: Call, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    b, values = c.b, c.b.cast(values, x.dtype)
    *skipped, mask = indices
    if mask and mask.dtype == BOOL and not any(skipped) and values.count == 1 and not accumulate:
        spread = b.reshape(mask, (*mask.shape, *[1] * (x.rank - len(skipped) - mask.rank)))
        return b.where(b.broadcast_to(spread, x.shape), b.reshape(values, ()), x)
    places, shape = _coordinates(b, x, _subscripts(c, x, indices))
    values = b.broadcast_to(b.squeeze(values, range(values.rank - len(shape))), shape)
    return _combine(b, x, places, values, "sum" if accumulate else None)


def _combine(
    b: GraphBuilder,
    x: Value,
    places: Sequence[Value],
    updates: Value,
    reduction: str | None,
    includes_self: bool = True,
) -> Value:
    if reduction is None:
        return b.scatter(x, places, updates)
    kind, wide = _COMBINATIONS[reduction], widened(x.dtype)
    function = {"sum": "add", "prod": "mul"}.get(kind, kind)
    if x.dtype == BOOL:
        function = {"add": "max", "mul": "min"}.get(function, function)
    start = b.cast(x, wide)
    identity, filling = identity_of(kind, wide), unbroadcast(x).constant
    if not includes_self and (filling is None or (filling != identity).any()):
        start = b.scatter(start, places, b.full(updates.shape, identity, wide))
    y = b.scatter(start, places, b.cast(updates, wide), function, precise=reduction == "mean")
    if reduction != "mean":
        return y
    counter = INT64 if is_float(wide) else wide  # torch counts integers in their own type
    own, ones = b.full(x.shape, int(includes_self), counter), b.full(updates.shape, 1, counter)
    counts = b.cast(b.apply("max", b.scatter(own, places, ones, "add"), 1), wide)
    return b.div(y, counts) if is_float(wide) else floored_quotient(b, y, counts)


@lowers("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def scatter(
    c: Call,
    x: Value,
    dim: int,
    indices: Value,
    source: Operand,
    reduction: str | None = None,
    includes_self: bool = True,
) -> Value:
    if indices.count == 0:
        return x
    b, indices, updates = c.b, c.with_axis(_from_zero(c, indices)), c.tensor(source, x.dtype)
    for axis, size in enumerate(indices.shape[: updates.rank]):
        c.facts.require(le(size, updates.shape[axis]), "there must be an update for each index")
        updates = b.slice(updates, axis, 0, size)
    places = coordinates_along(b, indices, c.axis(x, dim))
    updates = b.broadcast_to(updates, indices.shape)
    return b.reshape(
        _combine(b, c.with_axis(x), places, updates, reduction, includes_self), x.shape
    )


@lowers("scatter_add")
def scatter_add(c: Call, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(c, x, dim, indices, source, "sum")


@lowers("index_copy index_reduce")
def update_slices(
    c: Call,
    x: Value,
    dim: int,
    indices: Value,
    source: Value,
    reduction: str | None = None,
    includes_self: bool = True,
) -> Value:
    b, target = c.b, c.with_axis(x)
    places, shape = _coordinates(b, target, {c.axis(x, dim): c.with_axis(_from_zero(c, indices))})
    updates = b.reshape(b.cast(source, x.dtype), shape)
    return b.reshape(_combine(b, target, places, updates, reduction, includes_self), x.shape)


@lowers("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(c: Call, x: Value, dim: int, indices: Value, fill: Operand) -> Value:
    b, target = c.b, c.with_axis(x)
    places, shape = _coordinates(b, target, {c.axis(x, dim): c.with_axis(indices)})
    return b.reshape(
        b.scatter(target, places, b.broadcast_to(c.tensor(fill, x.dtype), shape)), x.shape
    )


@lowers("index_add")
def index_add(c: Call, x: Value, dim: int, indices: Value, source: Value, alpha: Number) -> Value:
    scaled = source if alpha == 1 else multiply(c, source, alpha)
    return update_slices(c, x, dim, indices, scaled, "sum")


@lowers("nonzero")
def nonzero(c: Call, x: Value) -> Value:
    return c.b.transpose(nonzero_places(c.b, x), (1, 0))


@lowers("masked_select")
def masked_select(c: Call, x: Value, mask: Value) -> Value:
    x, mask = c.b.broadcast_together([x, mask])
    return c.b.gather(c.b.reshape(x, (x.count,)), true_positions(c.b, mask))


@lowers("masked_scatter")
def masked_scatter(c: Call, x: Value, mask: Value, source: Value) -> Value:
    b = c.b
    x, mask = b.broadcast_together([x, mask])
    places = true_positions(b, mask)
    c.facts.require(le(places.count, source.count), "the source must cover the mask")
    updates = b.slice(b.reshape(source, (source.count,)), 0, 0, places.count)
    return b.reshape(b.scatter(b.reshape(x, (x.count,)), [places], updates), x.shape)


@lowers("_unique2 _unique")
def unique(c: Call, x: Value, *_: Any) -> list[Value]:
    values, _first, inverse, counts = distinct(c.b, c.b.reshape(x, (x.count,)), 0)
    return [values, c.b.reshape(inverse, x.shape), counts]


@lowers("unique_dim")
def unique_slices(c: Call, x: Value, dim: int, *_: Any) -> list[Value]:
    values, _first, inverse, counts = distinct(c.b, x, c.axis(x, dim))
    return [values, inverse, counts]


def _owners(b: GraphBuilder, starts: Value, count: Size) -> Value:
    """For each of `count` places, the last of the ascending `starts` at or before it."""
    marks = b.scatter(
        b.full([count + 1], 0, INT64), [starts], b.full(starts.shape, 1, INT64), "add"
    )
    return b.sub(b.cumulative("sum", b.slice(marks, 0, 0, count), 0), 1)


@lowers("repeat_interleave.Tensor")
def repeated_places(c: Call, repeats: Value, size: Size | None) -> Value:
    b, counts = c.b, c.b.cast(_from_zero(c, repeats), INT64)
    total = b.item(b.reduce("sum", counts, [0]))
    c.facts.require(le(0, total) if size is None else eq(total, size), "the repeats must add up")
    return _owners(b, b.sub(b.cumulative("sum", counts, 0), counts), total)


@lowers("bincount")
def bincount(c: Call, x: Value, weights: Value | None, least: Size) -> Value:
    b, x = c.b, c.b.cast(_from_zero(c, x), INT64)
    bins = dims.maximum(b.item(b.apply("max", b.reduce("max", x, [0]), -1), -1) + 1, least)
    updates = b.broadcast_to(c.wide(weights or 1), x.shape)
    return b.scatter(b.full([bins], 0, updates.dtype), [x], updates, "add")


@lowers("histc")
def histogram(c: Call, x: Value, bins: int, low: Number, high: Number) -> Value:
    b = c.b
    numbers = Formula(b, x).reshape(x.count).to(widened(x.dtype) if is_float(x.dtype) else FLOAT64)
    start, end = (Formula(b, c.tensor(bound, numbers.value.dtype)) for bound in (low, high))
    if low == high:
        start, end = numbers.reduce("min", 0), numbers.reduce("max", 0)
    margin = start.apply("eq", end).to(numbers.value.dtype)
    start, end = start - margin, end + margin
    places = ((numbers - start) * bins / (end - start)).to(INT64).clip(0, bins - 1)
    counted = ((numbers >= start) & (numbers <= end)).to(INT64)
    return b.scatter(b.full([bins], 0, INT64), [places.value], counted.value, "add")


@lowers("_embedding_bag _embedding_bag_forward_only", only_if=first_result_is_read)
def embedding_bag(
    c: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    _scales_gradient: bool,
    mode: int,
    _is_sparse: bool,
    weights: Value | None,
    has_last_offset: bool,
    padding: int,
) -> list[Value]:
    b, rows = c.b, c.wide(embedding(c, table, indices))
    bags = offsets.count - int(has_last_offset)
    owners = _owners(b, offsets, indices.count)
    if padding >= 0:  # an extra bag takes those, and is cut off
        owners = b.where(b.apply("eq", indices, padding), bags, owners)
    if weights:
        rows = b.mul(rows, b.unsqueeze(c.wide(weights), [1]))
    blank = b.full((bags + 1, table.shape[1]), 0, rows.dtype)
    places, reduction = _coordinates(b, blank, {0: owners})[0], ("sum", "mean", "amax")[mode]
    return [b.slice(_combine(b, blank, places, rows, reduction, mode == 0), 0, 0, bags)]
