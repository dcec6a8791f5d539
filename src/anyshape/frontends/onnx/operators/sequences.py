"""Converters for sequences and optionals.

A sequence is a list at compile time, one stacked tensor, or else a way to build any of its tensors.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Expr, Size
from anyshape.frontends.layers.slicing import split_into
from anyshape.frontends.onnx import packing
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import (
    Entry,
    Sequences,
    TensorList,
    TensorSequence,
    TensorStack,
    converter,
)
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64
from anyshape.primitives import GraphBuilder
from anyshape.primitives.regions import Joined

_LONGEST_LIST = 16_384


def _sequence(n: NodeContext) -> Sequences:
    """Input 0. A stack of a fixed length comes as a list."""
    sequence = n.inputs[0]
    n.expect(isinstance(sequence, Sequences), "input 0 must be a sequence")
    assert isinstance(sequence, Sequences)
    count = n.facts.simplify(packing.length_of(sequence))
    if isinstance(sequence, TensorStack) and isinstance(count, int):
        return TensorList(tuple(n.b.gather(sequence.stack, n.b.sizes(i)) for i in range(count)))
    return sequence


def _position(n: NodeContext, given: Value | None, sequence: Sequences, beyond: int = 0) -> Size:
    """A position from the start, by default the last, which is `beyond` the last tensor.

    It is a number wherever it must be one: in a list whose tensors have no common rank.
    """
    length = packing.length_of(sequence)
    last = length - 1 + beyond
    if given is None:
        position = last
    elif given.is_static or not packing.has_one_rank(sequence):
        (position,) = n.known_ints(given, "a position in a sequence")
    else:
        position = n.b.item(given)
    for low, high in ((-length, position), (position, last)):
        n.facts.require(dims.le(low, high), f"there is no position {position} among {length}")
    return n.facts.simplify(dims.if_zero(dims.lt(position, 0).truth, position, position + length))


@converter("SequenceEmpty", "SequenceConstruct", limits="no strings")
def construct(n: NodeContext) -> TensorList:
    return TensorList(tuple(n.operands) if n.inputs else ())


@converter("SequenceLength")
def length(n: NodeContext) -> Value:
    return n.b.sizes(packing.length_of(_sequence(n)))


@converter("SequenceAt", limits="tensors of different ranks need a fixed position")
def at(n: NodeContext) -> Value:
    if isinstance(sequence := n.inputs[0], TensorStack):
        return n.b.gather(sequence.stack, n.b.reshape(n[1], ()))
    position = _position(n, n[1], sequence := _sequence(n))
    if isinstance(sequence, TensorList) and isinstance(position, int):
        return sequence.tensors[position]
    return packing.indexable(n.b, sequence).at(n.b, position)


@converter("SequenceInsert", "SequenceErase")
def splice(n: NodeContext) -> Sequences:
    sequence, added = _sequence(n), (n[1],) if n.op_type == "SequenceInsert" else ()
    start = _position(n, n.optional(1 + len(added)), sequence, len(added))
    stop = start + 1 - len(added)
    if isinstance(sequence, TensorList) and isinstance(start, int) and isinstance(stop, int):
        return TensorList((*sequence.tensors[:start], *added, *sequence.tensors[stop:]))
    whole = packing.indexable(n.b, sequence)
    front = packing.part_of(whole, 0, start)
    if added:
        front = packing.chained(n.b, front, TensorSequence(1, lambda *_: added[0]))
    result = packing.chained(n.b, front, packing.part_of(whole, stop, whole.length))
    # Packed, since each further change would double the branches that find a tensor.
    elements, shapes = packing.packed(n.b, result)
    return packing.unpacked(n.b, elements, shapes, (None,) * n.fixed(shapes.shape[1], "a rank"))


@converter("SequenceMap")
def map_(n: NodeContext) -> Sequence[Sequences]:
    def body(b: GraphBuilder, given: Sequence[Entry | None]) -> list[Value]:
        results = [x for x in n.scope.subgraph(n.graph("body"), b, given) if isinstance(x, Value)]
        n.expect(len(results) == n.output_count, "the body must give a tensor for each output")
        return results

    count = packing.length_of(first := _sequence(n))
    inputs = [first, *n.inputs[1:]]
    sequences = {i: x for i, x in enumerate(inputs) if isinstance(x, Sequences)}
    for sequence in sequences.values():
        n.facts.require(dims.eq(packing.length_of(sequence), count), "the lengths must be equal")
    if isinstance(count, int) and all(isinstance(x, TensorList) for x in sequences.values()):
        rows = [
            body(n.b, [x.tensors[i] if isinstance(x, TensorList) else x for x in inputs])
            for i in range(count)
        ]
        return [TensorList(tuple(row[k] for row in rows)) for k in range(n.output_count)]
    sources = {i: packing.indexable(n.b, x) for i, x in sequences.items()}
    common: list[packing.Common] = []

    def step(r: GraphBuilder, position: Size) -> list[Value | Joined]:
        given = [sources[i].at(r, position) if i in sources else x for i, x in enumerate(inputs)]
        results = body(r, given)
        common[:] = map(packing.common_sizes, results)
        return [piece for x in results for piece in packing.pieces(r, x)]

    parts = iter(packing.collected(n.b, count, step))
    return [packing.unpacked(n.b, next(parts), next(parts), sizes) for sizes in common]


@converter("SplitToSequence")
def split(n: NodeContext) -> Sequences:
    b, x, given = n.b, n[0], n.optional(1)
    axis = b.axis(n.integer("axis", 0), x.rank)
    keeps_axis = given or n.flag("keepdims", True)
    lengths: Sequence[Size]
    if given and given.rank:
        if isinstance(n.facts.simplify(given.count), Expr):
            return _split_by(n, x, axis, packing.flat(b, b.cast(given, INT64)))
        lengths = n.sizes(given)
    else:
        each, size = b.item(given) if given else 1, b.shape_of(x)[axis]
        n.facts.require(dims.le(1, each), "parts cannot be empty")
        if each == 1 and isinstance(size, Expr):
            stack = b.moveaxis(x, axis, 0)
            return TensorStack(b.unsqueeze(stack, [axis + 1]) if keeps_axis else stack)
        count = n.facts.simplify(dims.ceildiv(size, each))
        if isinstance(count, Expr):

            def chunk(r: GraphBuilder, position: Size) -> Value:
                rest = dims.maximum(size - position * each, 0)
                return r.slice(x, axis, position * each, dims.minimum(each, rest))

            return TensorSequence(count, chunk)
        if count > _LONGEST_LIST:
            n.unsupported(f"a sequence of {count:,} tensors, more than {_LONGEST_LIST:,},")
        lengths = [*[each] * (count - 1), size - each * (count - 1)][:count]
    parts = split_into(b, x, axis, lengths)
    return TensorList(tuple(part if keeps_axis else b.squeeze(part, [axis]) for part in parts))


def _split_by(n: NodeContext, x: Value, axis: int, lengths: Value) -> TensorSequence:
    b, size = n.b, x.shape[axis]
    shortest, longest, total = (b.item(b.reduce(k, lengths, [0])) for k in ("min", "max", "sum"))
    n.facts.require(dims.le(0, shortest), "a part cannot have a negative size")
    for condition in (dims.le(longest, size), dims.eq(total, size)):  # a sum alone may wrap
        n.facts.require(condition, "the parts must add up to the axis")
    starts = packing.starts_of(b, lengths)

    def part(r: GraphBuilder, position: Size) -> Value:
        return r.slice(x, axis, *(packing.item_at(r, v, position) for v in (starts, lengths)))

    return TensorSequence(lengths.count, part)


@converter("ConcatFromSequence")
def concat(n: NodeContext) -> Value:
    if isinstance(sequence := n.inputs[0], TensorStack):
        return _concat_stack(n, sequence.stack)
    sequence, axis, is_new = _sequence(n), n.integer("axis"), n.flag("new_axis")
    if not isinstance(sequence, TensorList):
        return packing.concatenated(n.b, packing.indexable(n.b, sequence), axis, is_new)
    n.expect(bool(sequence.tensors), "the sequence is empty")
    return n.b.concat([n.b.unsqueeze(x, [axis]) if is_new else x for x in sequence.tensors], axis)


def _concat_stack(n: NodeContext, stack: Value) -> Value:
    b, (count, *shape) = n.b, stack.shape
    n.facts.require(dims.le(1, count), "the sequence is empty")
    if n.flag("new_axis"):
        return b.moveaxis(stack, 0, n.integer("axis"))
    axis = b.axis(n.integer("axis"), len(shape))
    shape[axis] *= count
    return b.reshape(b.moveaxis(stack, 0, axis), shape)


@converter("Optional", limits="not as an input or output of the model")
def optional(n: NodeContext) -> Sequence[Entry | None]:
    return n.inputs or [None]


@converter("OptionalHasElement")
def has_element(n: NodeContext) -> Value:
    return n.b.constant(any(n.inputs))


@converter("OptionalGetElement")
def get_element(n: NodeContext) -> Sequence[Entry | None]:
    n.expect(any(n.inputs), "the optional is empty")
    return n.inputs
