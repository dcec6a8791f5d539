"""Converters for gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Shape
from anyshape.frontends.layers.indexing import coordinates_along, take_along
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT64, is_float, widened
from anyshape.primitives.base import replaced, require_same_shape


def _element_axis(n: NodeContext) -> int:
    x, indices = n[0], n[1]
    n.expect(indices.rank == x.rank, f"indices must have rank {x.rank}, not {indices.rank}")
    return n.b.axis(n.integer("axis", 0), x.rank)


@converter("Gather")
def gather(n: NodeContext) -> Value:
    return n.b.gather(n[0], n[1], n.integer("axis", 0))


@converter("GatherElements")
def gather_elements(n: NodeContext) -> Value:
    return take_along(n.b, n[0], n[1], _element_axis(n))


def _tuples(n: NodeContext, x: Value, indices: Value, shared: int) -> tuple[list[Value], Shape]:
    """One index tensor per axis of `x`, and their common shape, for tuples along the last axis."""
    b = n.b
    depth = n.fixed(indices.shape[-1], "a length of index tuples")
    valid = 0 <= shared < indices.rank and shared + depth <= x.rank
    n.expect(valid, f"tuples of {depth} after {shared} batch axes cannot index rank {x.rank}")
    require_same_shape(n.facts, x.shape[:shared], indices.shape[:shared], "batch axes")
    outer, inner = indices.shape[:-1], x.shape[shared + depth :]
    shape = (*outer, *inner)
    given = [
        b.reshape(b.slice(indices, -1, i, 1), (*outer, *[1] * len(inner))) for i in range(depth)
    ]
    passed = [
        b.iota(shape[a], a, len(shape)) for a in (*range(shared), *range(len(outer), len(shape)))
    ]
    return [*passed[:shared], *given, *passed[shared:]], shape


@converter("GatherND")
def gather_nd(n: NodeContext) -> Value:
    b, x, indices, shared = n.b, n[0], n[1], n.integer("batch_dims", 0)
    if indices.shape[-1] == 1:
        return b.gather(x, b.squeeze(indices, [-1]), shared, shared)
    coordinates, shape = _tuples(n, x, indices, shared)
    return b.take(x, [b.broadcast_to(index, shape) for index in coordinates])


def _scatter(n: NodeContext, coordinates: Sequence[Value], updates: Value) -> Value:
    b, x = n.b, n[0]
    reduction = n.choice("reduction", "none", "add", "mul", "max", "min", "mean")
    if reduction == "mean":
        wide = widened(x.dtype) if is_float(x.dtype) or x.dtype.itemsize == 8 else INT64
        total = b.scatter(b.cast(x, wide), coordinates, b.cast(updates, wide), "add", precise=True)
        ones = b.full(updates.shape, 1, INT64)
        counts = b.cast(b.scatter(b.full(x.shape, 1, INT64), coordinates, ones, "add"), wide)
        if not is_float(wide):  # rounds down, not toward zero
            total = b.sub(total, b.apply("mod", total, counts))
        return b.cast(b.div(total, counts), x.dtype)
    if x.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return b.scatter(x, coordinates, updates, None if reduction == "none" else reduction)


@converter("Scatter", "ScatterElements")
def scatter_elements(n: NodeContext) -> Value:
    axis, indices, updates = _element_axis(n), n[1], n[2]
    require_same_shape(n.facts, indices.shape, updates.shape, "indices and updates")
    return _scatter(n, coordinates_along(n.b, indices, axis), updates)


@converter("ScatterND")
def scatter_nd(n: NodeContext) -> Value:
    coordinates, shape = _tuples(n, n[0], n[1], 0)
    require_same_shape(n.facts, shape, n[2].shape, "the indexed slices and the updates")
    return _scatter(n, coordinates, n[2])


@converter("TensorScatter")
def tensor_scatter(n: NodeContext) -> Value:
    b, cache, update = n.b, n[0], n[1]
    axis = b.axis(n.integer("axis", -2), cache.rank)
    n.expect(axis > 0, "the axis cannot be the batch axis")
    across = [replaced(x.shape, axis, 0) for x in (cache, update)]
    require_same_shape(n.facts, across[0], across[1], "the other axes of cache and update")
    places = b.iota(update.shape[axis], axis, cache.rank)
    if starts := n.optional(2):
        places = b.add(places, b.reshape(starts, (cache.shape[0], *[1] * (cache.rank - 1))))
    if n.choice("mode", "linear", "circular") == "circular":
        places = b.apply("mod", places, dims.maximum(cache.shape[axis], 1))
    return b.scatter(
        cache, coordinates_along(b, b.broadcast_to(places, update.shape), axis), update
    )


@converter("ReverseSequence")
def reverse_sequence(n: NodeContext) -> Value:
    b, x = n.b, n[0]
    time, batch = n.integer("time_axis", 0), n.integer("batch_axis", 1)
    n.expect({time, batch} == {0, 1}, "the time and batch axes must be 0 and 1")
    lengths = b.reshape(n[1], replaced((1,) * x.rank, batch, x.shape[batch]))
    steps = b.iota(x.shape[time], time, x.rank)
    places = b.where(b.apply("lt", steps, lengths), b.sub(b.sub(lengths, 1), steps), steps)
    return take_along(b, x, b.broadcast_to(places, x.shape), time)
