"""Sequences of unequal tensors, whose length is known only at run time.

In memory such a sequence is packed: one vector of all its elements, and a row of sizes for each.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from anyshape import dims
from anyshape.dims import Size
from anyshape.errors import UnsupportedError
from anyshape.frontends.boundary import NO_AXIS
from anyshape.frontends.onnx.registry import Sequences, TensorList, TensorSequence, TensorStack
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64
from anyshape.primitives import GraphBuilder, build_if, build_loop
from anyshape.primitives.regions import Joined, Turn

# The sizes that the tensors of a sequence share, with None where they may differ.
Common: TypeAlias = "tuple[Size | None, ...]"


def flat(b: GraphBuilder, x: Value) -> Value:
    return b.reshape(x, (x.count,))


def length_of(sequence: Sequences) -> Size:
    if isinstance(sequence, TensorList):
        return len(sequence.tensors)
    return sequence.stack.shape[0] if isinstance(sequence, TensorStack) else sequence.length


def item_at(b: GraphBuilder, vector: Value, position: Size) -> Size:
    """An element of a vector of sizes."""
    return dims.maximum(b.item(b.slice(vector, 0, position, 1)), 0)


def starts_of(b: GraphBuilder, lengths: Value) -> Value:
    return b.sub(b.cumulative("sum", lengths, 0), lengths)


def unpacked(b: GraphBuilder, elements: Value, shapes: Value, common: Common) -> TensorSequence:
    starts = starts_of(b, b.reduce("prod", shapes, [1], keepdims=False))

    def at(r: GraphBuilder, position: Size) -> Value:
        sizes = flat(r, r.slice(shapes, 0, position, 1))
        shape = [item_at(r, sizes, a) if size is None else size for a, size in enumerate(common)]
        start, count = item_at(r, starts, position), dims.product(shape)
        r.facts.require(dims.le(start + count, elements.count), "a sequence must hold its tensors")
        return r.reshape(r.slice(elements, 0, start, count), shape)

    return TensorSequence(shapes.shape[0], at)


def packed(b: GraphBuilder, sequence: Sequences) -> Sequence[Value]:
    """The elements and the shapes. A list must have tensors, or their dtype would be unknown."""
    if isinstance(sequence, TensorSequence):
        return collected(b, sequence.length, lambda r, i: pieces(r, sequence.at(r, i)))
    if isinstance(sequence, TensorStack):
        count, *shape = sequence.stack.shape
        return flat(b, sequence.stack), b.broadcast_to(b.sizes(shape), (count, len(shape)))
    if not (tensors := sequence.tensors):
        raise UnsupportedError(f"{b.facts.origin}: a run cannot choose an empty sequence")
    rank = max(x.rank for x in tensors)
    rows = [b.sizes([*x.shape, *[NO_AXIS] * (rank - x.rank)]) for x in tensors]
    shapes = b.concat([b.unsqueeze(row, [0]) for row in rows], 0)
    return b.concat([flat(b, x) for x in tensors], 0), shapes


def pieces(b: GraphBuilder, x: Value) -> list[Value | Joined]:
    """What an iteration of a loop gives, for the loop to give a packed sequence."""
    return [Joined(flat(b, x)), b.sizes(x.shape)]


def collected(
    b: GraphBuilder, count: Size, body: Callable[[GraphBuilder, Size], Sequence[Value | Joined]]
) -> Sequence[Value]:
    def step(r: GraphBuilder, position: Size, _: list[Value]) -> Turn:
        return r.constant(True), [], body(r, position)

    return build_loop(b, count, [], step)


def common_sizes(x: Value) -> Common:
    """Those of a tensor from inside a region that are sure to mean the same outside it."""
    return tuple(size if isinstance(size, int) else None for size in x.shape)


def has_one_rank(sequence: Sequences) -> bool:
    return not isinstance(sequence, TensorList) or len({x.rank for x in sequence.tensors}) == 1


def indexable(b: GraphBuilder, sequence: Sequences) -> TensorSequence:
    if isinstance(sequence, TensorSequence):
        return sequence
    if isinstance(sequence, TensorStack):
        stack = sequence.stack
        return TensorSequence(stack.shape[0], lambda r, i: r.squeeze(r.slice(stack, 0, i, 1), [0]))
    if sequence.tensors and not has_one_rank(sequence):
        raise UnsupportedError(f"{b.facts.origin}: a run cannot choose among tensors of two ranks")
    elements, shapes = packed(b, sequence)
    axes = zip(*map(b.shape_of, sequence.tensors), strict=True)
    common = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
    return unpacked(b, elements, shapes, common)


def part_of(sequence: TensorSequence, start: Size, stop: Size) -> TensorSequence:
    return TensorSequence(stop - start, lambda r, position: sequence.at(r, start + position))


def chained(b: GraphBuilder, first: TensorSequence, second: TensorSequence) -> TensorSequence:
    if b.facts.same(first.length, 0):
        return second
    if b.facts.same(second.length, 0):
        return first

    def at(r: GraphBuilder, position: Size) -> Value:
        return build_if(
            r,
            dims.lt(position, first.length).truth,
            lambda inner: [first.at(inner, position)],
            lambda inner: [second.at(inner, position - first.length)],
        )[0]

    return TensorSequence(first.length + second.length, at)


def concatenated(b: GraphBuilder, sequence: TensorSequence, axis: int, is_new: bool) -> Value:
    def leading(r: GraphBuilder, position: Size) -> Value:
        x = sequence.at(r, position)
        return r.unsqueeze(x, [0]) if is_new else r.moveaxis(x, axis, 0)

    def piece(r: GraphBuilder, position: Size) -> list[Value | Joined]:
        x = leading(r, position)
        for own, size in zip(x.shape[1:], rest, strict=True):
            r.facts.require(dims.eq(own, size), "the tensors must agree on their other axes")
        return [Joined(flat(r, x)), r.sizes(x.shape[0], INT64)]

    b.facts.require(dims.le(1, sequence.length), "the sequence is empty")
    rest = leading(b, 0).shape[1:]
    elements, lengths = collected(b, sequence.length, piece)
    total = sequence.length if is_new else b.item(b.reduce("sum", lengths, [0]), 0)
    return b.moveaxis(b.reshape(elements, (total, *rest)), 0, axis)
