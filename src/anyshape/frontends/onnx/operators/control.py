"""Converters for control flow: If, Loop and Scan."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx

from anyshape import dims
from anyshape.dims import Size, Symbol
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx import packing
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.ordering import names_read
from anyshape.frontends.onnx.registry import (
    Entry,
    Sequences,
    Strings,
    TensorList,
    TensorSequence,
    TensorStack,
    converter,
)
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL
from anyshape.primitives import GraphBuilder, build_if, build_loop
from anyshape.primitives.regions import ENDLESS, Joined, Turn, is_outer

_MOST_UNROLLED = 256


def _tensors(n: NodeContext, entries: Sequence[Entry | None]) -> list[Value]:
    tensors = [entry for entry in entries if isinstance(entry, Value)]
    if len(tensors) < len(entries):
        n.unsupported(
            "a value other than a tensor of numbers that depends on run-time control flow"
        )
    return tensors


@converter("If")
def if_(n: NodeContext) -> Sequence[Entry | None]:
    test = n.b.item(n[0])
    if (verdict := n.facts.prove(dims.ne(test, 0))) is not None:
        return n.scope.subgraph(n.graph("then_branch" if verdict else "else_branch"), n.b)

    kinds: list[type] = []

    def branch(name: str, b: GraphBuilder) -> list[Value]:
        entries = n.scope.subgraph(n.graph(name), b)
        own = [TensorSequence if isinstance(x, Sequences) else type(x) for x in entries]
        n.expect(kinds in ([], own), "the branches differ in the number or kinds of their results")
        kinds[:] = own
        return [part for entry in entries for part in _parts(n, b, entry)]

    then, otherwise = (functools.partial(branch, name) for name in ("then_branch", "else_branch"))
    parts = iter(build_if(n.b, test, then, otherwise))
    return [_from_parts(n, kind, parts) for kind in kinds]


def _parts(n: NodeContext, b: GraphBuilder, entry: Entry | None) -> Sequence[Value]:
    """The tensors as which an entry leaves a region."""
    if isinstance(entry, Sequences):
        return packing.packed(
            b, packing.indexable(b, entry) if isinstance(entry, TensorList) else entry
        )
    return [entry.codes] if isinstance(entry, Strings) else _tensors(n, [entry])


def _from_parts(n: NodeContext, kind: type, parts: Iterator[Value]) -> Entry:
    if kind is not TensorSequence:
        return Strings(next(parts)) if kind is Strings else next(parts)
    elements, shapes = next(parts), next(parts)
    return packing.unpacked(n.b, elements, shapes, (None,) * n.fixed(shapes.shape[1], "a rank"))


@converter(
    "Loop",
    limits="states keep their rank; unless the number of iterations is fixed, a sequence can only "
    "be read, or be appended to once in each",
)
def loop(n: NodeContext) -> Sequence[Entry | None]:
    b, graph, states = n.b, n.graph("body"), n.inputs[2:]
    count, condition = n.optional(0), n.optional(1)
    limit = b.item(count) if count else ENDLESS
    if condition:
        limit = n.facts.simplify(dims.if_zero(b.item(condition), 0, limit))
    lists = [i for i, state in enumerate(states) if isinstance(state, Sequences)]
    is_short = isinstance(limit, int) and limit <= _MOST_UNROLLED
    if lists and (is_short or not all(_collects(graph, i) for i in lists)):
        return _unrolled(n, n.fixed(limit, "a sequence carried through a number of iterations"))
    others = [i for i in range(len(states)) if i not in lists]
    initial = _tensors(n, [states[i] for i in others])
    ragged: dict[int, packing.Common] = {}  # the sequences whose tensors may differ in shape

    def step(body: GraphBuilder, iteration: Size, carried: list[Value]) -> Turn:
        rest = iter(carried)
        given = [TensorList(()) if i in lists else next(rest) for i in range(len(states))]
        results = n.scope.subgraph(
            graph, body, [body.sizes(iteration), body.constant(True), *given]
        )
        for i in lists:  # each is given empty, so it holds just what this iteration adds
            grown = results[i + 1]
            assert isinstance(grown, TensorList)
            (results[i + 1],) = grown.tensors
        go_on, *tensors = _tensors(n, results)
        # Without a condition the specification ignores the body's, but exporters and
        # onnxruntime stop on it all the same.
        varying = {*dims.symbols_of(iteration), *(_symbols(carried) - _symbols(initial))}
        stacked: list[Value | Joined] = []
        ragged.clear()
        for i, x in enumerate(tensors):
            if i in lists and not all(is_outer(size, body, [*varying]) for size in x.shape):
                ragged[i] = packing.common_sizes(x)
                stacked += packing.pieces(body, x)
            elif i not in others:
                stacked.append(x)
        return go_on, [tensors[i] for i in others], stacked

    origin = n.facts.origin
    try:
        results = build_loop(b, limit, initial, step)
    except ModelError as error:
        if isinstance(error, UnsupportedError) or n.facts.proves(dims.le(1, limit)):
            raise
        n.facts.origin = origin
        return _never_entered(n, limit, error)
    last, stacks = iter(results), iter(results[len(others) :])

    def grown(i: int) -> Sequences:
        start, first = states[i], next(stacks)
        assert isinstance(start, Sequences)
        added = (
            packing.unpacked(b, first, next(stacks), ragged[i])
            if i in ragged
            else TensorStack(first)
        )
        if start == TensorList(()):
            return added
        return packing.chained(b, packing.indexable(b, start), packing.indexable(b, added))

    return [*(grown(i) if i in lists else next(last) for i in range(len(states))), *stacks]


def _symbols(tensors: Sequence[Value]) -> set[Symbol]:
    return {symbol for x in tensors for size in x.shape for symbol in dims.symbols_of(size)}


def _never_entered(n: NodeContext, limit: Size, error: ModelError) -> Sequence[Entry | None]:
    """Gives the results of a Loop whose body cannot be converted, for calls with no iteration.

    Only the file's declarations give the types of the stacked outputs.
    """
    states, stacks = n.inputs[2:], []
    for info in n.graph("body").output[1 + len(states) :]:
        tensor = info.type.tensor_type
        if not tensor.elem_type:
            raise error
        shape = [0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim)]
        stacks.append(n.b.full(shape, 0, numpy_dtype(tensor.elem_type, n.facts.origin)))
    # Assumed first: a program that ignores the names of axes may be able to run the body.
    never, reason = dims.le(limit, 0), f"a body that cannot run is entered ({error})"
    if not n.facts.assume(never, reason):
        n.facts.require(never, reason)
    return [*states, *stacks]


def _collects(body: onnx.GraphProto, position: int) -> bool:
    """Whether the body does nothing with a sequence but append one tensor."""
    inputs, outputs = ([info.name for info in infos] for infos in (body.input[2:], body.output[1:]))
    if position >= min(len(inputs), len(outputs)):
        return False
    before, after = inputs[position], outputs[position]
    match [node for node in body.node if not {before, after}.isdisjoint(names_read(node))]:
        case [node] if node.op_type == "SequenceInsert" and not any(node.input[2:]):
            is_private = before not in outputs and outputs.count(after) == 1
            return is_private and (node.input[0], *node.output) == (before, after)
    return False


def _unrolled(n: NodeContext, limit: int) -> Sequence[Entry | None]:
    b, states = n.b, n.inputs[2:]
    stacks: list[list[Value]] = []
    for iteration in range(limit):
        if iteration == _MOST_UNROLLED:
            n.unsupported(f"a sequence carried through more than {_MOST_UNROLLED} iterations")
        given = [b.sizes(iteration), b.constant(True), *states]
        go_on, *results = n.scope.subgraph(n.graph("body"), b, given)
        states, stacked = results[: len(states)], _tensors(n, results[len(states) :])
        stacks.append([b.unsqueeze(value, [0]) for value in stacked])
        if not n.fixed(
            b.item(b.cast(_tensors(n, [go_on])[0], BOOL)), "a sequence's loop condition"
        ):
            break
    return [*states, *(b.concat(column, 0) for column in zip(*stacks, strict=True))]


@converter("Scan", since=9)
def scan(n: NodeContext) -> Sequence[Value]:
    return _scan(n, n.b, n.operands, "scan_input_directions")


@converter("Scan", since=8, limits="opset 8: no `sequence_lens`")
def batched_scan(n: NodeContext) -> Sequence[Value]:
    if n.optional(0):
        n.unsupported("sequence_lens")
    operands = [n[position] for position in range(1, len(n.inputs))]
    batch = _common_length(n.b, operands, [0] * len(operands))

    def step(body: GraphBuilder, sample: Size, _: list[Value]) -> Turn:
        rows = [body.squeeze(body.slice(x, 0, sample, 1), [0]) for x in operands]
        return body.constant(True), [], _scan(n, body, rows, "directions")

    return build_loop(n.b, batch, [], step)


def _common_length(b: GraphBuilder, tensors: Sequence[Value], axes: Sequence[int]) -> Size:
    first, *others = (x.shape[b.axis(axis, x.rank)] for x, axis in zip(tensors, axes, strict=True))
    for other in others:
        b.facts.require(dims.eq(first, other), "scanned tensors must have one length")
    return b.facts.simplify(first)


def _scan(n: NodeContext, b: GraphBuilder, operands: list[Value], directions: str) -> list[Value]:
    split = len(operands) - n.integer("num_scan_inputs")
    n.expect(0 <= split < len(operands), "num_scan_inputs does not fit the inputs")
    states, scanned = operands[:split], operands[split:]
    axes = n.integers("scan_input_axes", [0] * len(scanned))
    backward = n.integers(directions, [0] * len(scanned))
    length = _common_length(b, scanned, axes)

    def step(body: GraphBuilder, iteration: Size, carried: list[Value]) -> Turn:
        elements = [
            body.squeeze(
                body.slice(x, axis, length - 1 - iteration if back else iteration, 1), [axis]
            )
            for x, axis, back in zip(scanned, axes, backward, strict=True)
        ]
        results = _tensors(n, n.scope.subgraph(n.graph("body"), body, [*carried, *elements]))
        return body.constant(True), results[:split], results[split:]

    results = list(build_loop(b, length, states, step))
    zeros = [0] * (len(results) - split)
    layouts = n.integers("scan_output_axes", zeros), n.integers("scan_output_directions", zeros)
    for position, (axis, back) in enumerate(zip(*layouts, strict=True), split):
        stack = results[position]
        results[position] = b.moveaxis(b.flip(stack, 0) if back else stack, 0, axis)
    return results
