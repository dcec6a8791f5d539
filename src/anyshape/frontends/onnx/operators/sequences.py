"""Converters for sequences and optionals.

A sequence is a list at compile time, or else one stacked tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Expr, Size
from anyshape.frontends.layers.slicing import split_into
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Entry, TensorList, TensorStack, converter
from anyshape.graph import Value

_LIMITS = "not as an input or output of the model; of fixed length"
_LONGEST_LIST = 16_384
_STACK_LIMITS = f"{_LIMITS}, or of tensors of one shape"


def _elements(n: NodeContext) -> list[Value]:
    sequence = n.inputs[0]
    if isinstance(sequence, TensorStack):
        count = n.fixed(sequence.stack.shape[0], "a length of a sequence")
        return [n.b.gather(sequence.stack, n.b.sizes(position)) for position in range(count)]
    n.expect(isinstance(sequence, TensorList), "input 0 must be a sequence")
    assert isinstance(sequence, TensorList)
    return list(sequence.tensors)


def _position(n: NodeContext, given: Value | None, length: int, last: int) -> int:
    (position,) = n.known_ints(given, "a position in a sequence") if given else [last]
    n.expect(-length <= position <= last, f"there is no position {position} among {length}")
    return position


@converter("SequenceEmpty", "SequenceConstruct", limits=_LIMITS)
def construct(n: NodeContext) -> TensorList:
    return TensorList(tuple(n.operands) if n.inputs else ())


@converter("SequenceLength", limits=_STACK_LIMITS)
def length(n: NodeContext) -> Value:
    if isinstance(sequence := n.inputs[0], TensorStack):
        return n.b.sizes(sequence.stack.shape[0])
    return n.b.sizes(len(_elements(n)))


@converter("SequenceAt", limits=_STACK_LIMITS)
def at(n: NodeContext) -> Value:
    if isinstance(sequence := n.inputs[0], TensorStack):
        return n.b.gather(sequence.stack, n.b.reshape(n[1], ()))
    elements = _elements(n)
    return elements[_position(n, n[1], len(elements), len(elements) - 1)]


@converter("SequenceInsert", limits=_LIMITS)
def insert(n: NodeContext) -> TensorList:
    elements = _elements(n)
    elements.insert(_position(n, n.optional(2), len(elements), len(elements)), n[1])
    return TensorList(tuple(elements))


@converter("SequenceErase", limits=_LIMITS)
def erase(n: NodeContext) -> TensorList:
    elements = _elements(n)
    del elements[_position(n, n.optional(1), len(elements), len(elements) - 1)]
    return TensorList(tuple(elements))


@converter("SequenceMap", limits=_LIMITS)
def map_(n: NodeContext) -> Sequence[TensorList]:
    columns: list[list[Value]] = [[] for _ in range(n.output_count)]
    for position in range(len(_elements(n))):
        given = [x.tensors[position] if isinstance(x, TensorList) else x for x in n.inputs]
        for column, result in zip(
            columns, n.scope.subgraph(n.graph("body"), n.b, given), strict=True
        ):
            n.expect(isinstance(result, Value), "the body must give tensors")
            assert isinstance(result, Value)
            column.append(result)
    return [TensorList(tuple(column)) for column in columns]


@converter("SplitToSequence", limits=f"{_LIMITS}, or in parts of length 1")
def split(n: NodeContext) -> TensorList | TensorStack:
    b, x, given = n.b, n[0], n.optional(1)
    axis = b.axis(n.integer("axis", 0), x.rank)
    keeps_axis = given or n.flag("keepdims", True)
    lengths: Sequence[Size]
    if given and given.rank:
        lengths = n.sizes(given)
    else:
        each = b.item(given) if given else 1
        n.facts.require(dims.le(1, each), "parts cannot be empty")
        if each == 1 and isinstance(b.shape_of(x)[axis], Expr):
            stack = b.moveaxis(x, axis, 0)
            return TensorStack(b.unsqueeze(stack, [axis + 1]) if keeps_axis else stack)
        count = n.fixed(dims.ceildiv(x.shape[axis], each), "a length of a sequence")
        if count > _LONGEST_LIST:
            n.unsupported(f"a sequence of {count:,} tensors, more than {_LONGEST_LIST:,},")
        lengths = [*[each] * (count - 1), x.shape[axis] - each * (count - 1)][:count]
    parts = split_into(b, x, axis, lengths)
    return TensorList(tuple(part if keeps_axis else b.squeeze(part, [axis]) for part in parts))


@converter("ConcatFromSequence", limits=_STACK_LIMITS)
def concat(n: NodeContext) -> Value:
    if isinstance(sequence := n.inputs[0], TensorStack):
        return _concat_stack(n, sequence.stack)
    elements, axis = _elements(n), n.integer("axis")
    n.expect(bool(elements), "the sequence is empty")
    if n.flag("new_axis"):
        elements = [n.b.unsqueeze(element, [axis]) for element in elements]
    return n.b.concat(elements, axis)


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
