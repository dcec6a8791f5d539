"""Lowerings of views and data movement. Every tensor is taken as contiguous and row-major."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Shape, Size, eq, le, lt, ne, product
from anyshape.frontends.aten.calls import Call, Number, lowers
from anyshape.frontends.layers import slicing
from anyshape.graph import Value
from anyshape.primitives.base import replaced

_PAD_MODES = {"reflect": "reflect", "replicat": "edge", "circular": "wrap", "constant": "constant"}


@lowers(
    "alias clone contiguous detach lift_fresh lift_fresh_copy _to_copy type_as resolve_conj",
    "resolve_neg to.dtype to.device to.dtype_layout to.other",
)
def same(c: Call, x: Value, *_: Any) -> Value:
    return x


@lowers("view reshape _unsafe_view")
def reshape(c: Call, x: Value, shape: Sequence[Size]) -> Value:
    sizes = list(map(c.facts.simplify, shape))
    if -1 in sizes:
        given = [size for size in sizes if size != -1]
        sizes[sizes.index(-1)] = slicing.missing_size(c.facts, c.b.shape_of(x), given)
    return c.b.reshape(x, sizes)


@lowers("view.dtype")
def reinterpret(c: Call, x: Value) -> Value:
    """The last axis takes up a change of width. Every target is little-endian."""
    b, old, new = c.b, x.dtype.itemsize, c.dtype.itemsize
    if old == new:
        return b.bitcast(x, c.dtype)
    wide, ratio = np.dtype(f"u{max(old, new)}"), max(old, new) // min(old, new)
    shifts = b.constant(np.arange(ratio) * 8 * min(old, new), wide)
    bits, (*rows, length) = b.bitcast(x, np.dtype(f"u{old}")), x.shape
    if old > new:
        parts = b.apply("shift_right", b.unsqueeze(bits, [-1]), shifts)
        bits = b.reshape(b.cast(parts, np.dtype(f"u{new}")), (*rows, length * ratio))
    else:
        parts = b.cast(b.reshape(bits, (*rows, dims.floordiv(length, ratio), ratio)), wide)
        bits = b.reduce("sum", b.apply("shift_left", parts, shifts), [-1], keepdims=False)
    return b.bitcast(bits, c.dtype)


@lowers("flatten.using_ints")
def flatten(c: Call, x: Value, first: int, last: int) -> Value:
    start, end = c.axis(x, first), c.axis(x, last) + 1
    return c.b.reshape(x, (*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))


@lowers("unsqueeze")
def unsqueeze(c: Call, x: Value, dim: int) -> Value:
    return c.b.unsqueeze(x, [dim])


@lowers("squeeze")
def squeeze(c: Call, x: Value, removed: Sequence[int], kept: Sequence[int]) -> Value:
    """Ranks are fixed, so the trace has decided which of the given axes go."""
    for size in (c.b.shape_of(x)[axis] for axis in kept):
        c.facts.require(ne(size, 1), "squeeze kept this axis when it was traced")
    return c.b.squeeze(x, removed)


@lowers("permute")
def permute(c: Call, x: Value, order: Sequence[int]) -> Value:
    return c.b.transpose(x, order)


@lowers("transpose.int t")
def transpose(c: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {c.axis(x, first): c.axis(x, second), c.axis(x, second): c.axis(x, first)}
    return c.b.transpose(x, [swap.get(axis, axis) for axis in range(x.rank)])


@lowers("expand")
def expand(c: Call, x: Value, shape: Sequence[Size], *_: Any) -> Value:
    old = (1,) * (len(shape) - x.rank) + x.shape
    return c.b.broadcast_to(x, [a if n == -1 else n for a, n in zip(old, shape, strict=True)])


@lowers("prims::broadcast_in_dim")
def broadcast_in(c: Call, x: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
    added = [axis for axis in range(len(shape)) if axis not in axes]
    return c.b.broadcast_to(c.b.unsqueeze(x, added), shape)


@lowers("repeat")
def repeat(c: Call, x: Value, repeats: Sequence[Size]) -> Value:
    return slicing.tiled(c.b, c.b.unsqueeze(x, range(len(repeats) - x.rank)), repeats)


def _span(c: Call, length: Size, start: Size | None, end: Size | None, step: Size) -> Shape:
    start, end = 0 if start is None else start, length if end is None else end
    return slicing.slice_span(c.facts, length, start, end, step, True)


@lowers("slice.Tensor slice_copy.Tensor")
def slice_(c: Call, x: Value, dim: int, start: Size | None, end: Size | None, step: Size) -> Value:
    first, count = _span(c, c.b.shape_of(x)[dim], start, end, step)
    return c.b.slice(x, dim, first, count, 1 if count == 1 else step)


def _place(c: Call, length: Size, index: Size) -> Size:
    place = c.facts.simplify(dims.if_nonnegative(index, index, index + length))
    for condition in (le(0, place), lt(place, length)):
        c.facts.require(condition, f"index {index} must be within its axis")
    return place


@lowers("select.int")
def select(c: Call, x: Value, dim: int, index: Size) -> Value:
    return c.b.squeeze(c.b.slice(x, dim, _place(c, x.shape[dim], index), 1), [dim])


def _spliced(c: Call, x: Value, part: Value, axis: int, first: Size, count: Size) -> Value:
    b, length = c.b, x.shape[axis]
    first = c.facts.simplify(dims.minimum(first, length))
    part = b.broadcast_to(b.cast(part, x.dtype), replaced(x.shape, axis, count))
    rest = b.slice(x, axis, first + count, length - first - count)
    return b.concat([b.slice(x, axis, 0, first), part, rest], axis)


@lowers("slice_scatter")
def replace_slice(
    c: Call, x: Value, part: Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> Value:
    b, axis = c.b, c.axis(x, dim)
    first, count = _span(c, b.shape_of(x)[axis], start, end, step)
    if step == 1:
        return _spliced(c, x, part, axis, first, count)
    part = b.broadcast_to(b.cast(part, x.dtype), replaced(x.shape, axis, count))
    places = [b.iota(size, other, x.rank) for other, size in enumerate(part.shape)]
    places[axis] = b.add(b.mul(places[axis], step), first)
    return b.scatter(x, places, part)


@lowers("select_scatter")
def replace_element(c: Call, x: Value, part: Value, dim: int, index: Size) -> Value:
    axis = c.axis(x, dim)
    return _spliced(c, x, c.b.unsqueeze(part, [axis]), axis, _place(c, x.shape[axis], index), 1)


@lowers("split_with_sizes")
def split_by_sizes(c: Call, x: Value, sizes: Sequence[Size], dim: int) -> list[Value]:
    return slicing.split_into(c.b, x, c.axis(x, dim), sizes)


@lowers("split.Tensor")
def split(c: Call, x: Value, size: Size, dim: int) -> list[Value]:
    whole = len(c.dtypes) - 1
    last = x.shape[dim] - whole * size
    c.facts.require(le(last, size), f"the axis must split into {whole + 1} parts, as when traced")
    return split_by_sizes(c, x, [*[size] * whole, last], dim)


@lowers("chunk")
def chunk(c: Call, x: Value, count: int, dim: int) -> list[Value]:
    return split(c, x, c.facts.simplify(dims.ceildiv(x.shape[dim], count)), dim)


@lowers("unbind.int")
def unbind(c: Call, x: Value, dim: int) -> list[Value]:
    return [c.b.squeeze(part, [dim]) for part in split_by_sizes(c, x, [1] * len(c.dtypes), dim)]


@lowers("cat")
def concat(c: Call, tensors: Sequence[Value], dim: int) -> Value:
    # An empty vector joins tensors of any rank.
    kept = [c.b.cast(x, c.dtype) for x in tensors if x.shape != (0,)]
    return c.b.concat(kept, dim) if kept else tensors[0]


@lowers("cached")
def cached(
    c: Call, buffer: Value, new: Value | None, batch: Size, start: Size, total: Size
) -> Value:
    """A layer of a KV cache: `total` positions from `start` on, the last of them `new`."""
    past = total - (new.shape[2] if new else 0)
    for fits in (
        eq(buffer.shape[0], batch),
        le(0, start),
        le(0, past),
        le(start + past, buffer.shape[2]),
    ):
        c.facts.require(fits, "the cache must hold its past")
    return c.b.concat([c.b.slice(buffer, 2, start, past), *([new] if new else [])], 2)


@lowers("stack")
def stack(c: Call, tensors: Sequence[Value], dim: int) -> Value:
    return c.b.concat([c.b.unsqueeze(c.b.cast(x, c.dtype), [dim]) for x in tensors], dim)


@lowers("flip")
def flip(c: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(c.b.flip, axes if x.rank else [], x)


@lowers("roll")
def roll(c: Call, x: Value, shifts: Sequence[Size], axes: Sequence[int]) -> Value:
    b = c.b
    y = x if axes and x.rank else b.reshape(x, (x.count,))
    for shift, axis in zip(shifts, axes or [0], strict=True):
        length = y.shape[axis]
        moved = c.facts.simplify(dims.mod(shift, c.facts.simplify(dims.maximum(length, 1))))
        ends = b.slice(y, axis, length - moved, moved), b.slice(y, axis, 0, length - moved)
        y = b.concat(ends, axis)
    return b.reshape(y, x.shape)


@lowers("unfold")
def unfold(c: Call, x: Value, dim: int, size: Size, step: Size) -> Value:
    return c.b.window(x, dim, size, step) if x.rank else c.b.broadcast_to(x, [size])


@lowers("tril triu")
def triangle(c: Call, x: Value, offset: Size) -> Value:
    return slicing.keep_triangle(c.b, x, offset, c.op == "triu")


def _diagonal(
    c: Call, x: Value, offset: Size, first: int, second: int
) -> tuple[list[Value], Shape]:
    """The coordinates of a diagonal's elements, and its shape."""
    b, pair = c.b, (c.axis(x, first), c.axis(x, second))
    starts = dict(zip(pair, (dims.maximum(-offset, 0), dims.maximum(offset, 0)), strict=True))
    count = dims.maximum(dims.minimum(*(x.shape[a] - starts[a] for a in pair)), 0)
    others = [axis for axis in range(x.rank) if axis not in pair]
    shape = (*(x.shape[axis] for axis in others), c.facts.simplify(count))
    places = {axis: b.iota(x.shape[axis], at, len(shape)) for at, axis in enumerate(others)}
    places.update((axis, b.add(b.iota(shape[-1]), starts[axis])) for axis in pair)
    return [places[axis] for axis in range(x.rank)], shape


@lowers("diagonal")
def diagonal(c: Call, x: Value, offset: Size, first: int, second: int) -> Value:
    return c.b.take(x, _diagonal(c, x, offset, first, second)[0])


@lowers("diagonal_scatter")
def replace_diagonal(
    c: Call, x: Value, part: Value, offset: Size, first: int, second: int
) -> Value:
    places, shape = _diagonal(c, x, offset, first, second)
    return c.b.scatter(x, places, c.b.broadcast_to(c.b.cast(part, x.dtype), shape))


def _window(
    c: Call, x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size | None
) -> tuple[Value, Value]:
    """Returns the storage as a vector, and the places in it of a strided window."""
    b, start = c.b, 0 if offset is None else offset
    inside = dims.if_zero(product(shape), 0, start)
    c.facts.require(le(0, inside), "a strided window must lie within its tensor")
    places = b.sizes(start)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        places = b.add(places, b.mul(b.iota(size, axis, len(shape)), stride))
    return b.reshape(x, (x.count,)), places


@lowers("as_strided")
def strided(c: Call, x: Value, *window: Any) -> Value:
    """Capture has put `x` in the order of its memory, here and in the scatter."""
    return c.b.gather(*_window(c, x, *window))


@lowers("as_strided_scatter")
def replace_strided(c: Call, x: Value, part: Value, *window: Any) -> Value:
    b, (storage, places) = c.b, _window(c, x, *window)
    # torch writes the whole window back, so a stale copy of an element could undo a write to it.
    axes = list(zip(*window[:2], strict=True))
    for axis, (size, stride) in enumerate(axes):
        others = axes[:axis] + axes[axis + 1 :]
        reach = dims.total(dims.if_nonnegative(stride - s, (n - 1) * s, 0) for n, s in others)
        room = dims.if_nonnegative(size - 2, stride - reach, 1)
        c.facts.require(lt(0, room), "a strided window that is written cannot overlap itself")
    updates = b.broadcast_to(b.cast(part, x.dtype), places.shape)
    return b.reshape(b.scatter(storage, [places], updates), x.shape)


@lowers("pad")
def pad(c: Call, x: Value, amounts: Sequence[Size], mode: str, fill: Number | None) -> Value:
    mode = next(ours for theirs, ours in _PAD_MODES.items() if mode.startswith(theirs))
    filler = c.tensor(0 if fill is None else fill, x.dtype)
    for back, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if mode == "reflect":
            reach = dims.maximum(before, after)
            c.facts.require(lt(reach, x.shape[-back]), "a reflection must fit in its axis")
        if mode in ("reflect", "edge"):  # these also repeat elements that a negative amount removes
            low, high = (c.facts.simplify(dims.maximum(amount, 0)) for amount in (before, after))
            x = slicing.pad_axis(c.b, x, -back, low, high, mode, filler)
            if (low, high) != (before, after):
                x = slicing.pad_axis(c.b, x, -back, before - low, after - high, "constant", filler)
        else:
            x = slicing.pad_axis(c.b, x, -back, before, after, mode, filler)
    return x


@lowers(
    "constant_pad_nd",
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
)
def pad_as_named(c: Call, x: Value, amounts: Sequence[Size], fill: Number = 0) -> Value:
    return pad(c, x, amounts, c.op, fill)
