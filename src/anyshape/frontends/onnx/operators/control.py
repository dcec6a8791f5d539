"""Converters for control flow: If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from anyshape import dims
from anyshape.dims import Size
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.ordering import names_read
from anyshape.frontends.onnx.registry import Entry, TensorList, TensorStack, converter
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL
from anyshape.primitives import GraphBuilder, build_if, build_loop
from anyshape.primitives.regions import ENDLESS, Branch, Turn

_MOST_UNROLLED = 256


def _tensors(n: NodeContext, entries: Sequence[Entry | None]) -> list[Value]:
    tensors = [entry for entry in entries if isinstance(entry, Value)]
    if len(tensors) < len(entries):
        n.unsupported("a sequence or an absent value that depends on run-time control flow")
    return tensors


@converter("If")
def if_(n: NodeContext) -> Sequence[Entry | None]:
    test = n.b.item(n[0])
    if (verdict := n.facts.prove(dims.ne(test, 0))) is not None:
        return n.scope.subgraph(n.graph("then_branch" if verdict else "else_branch"), n.b)

    def branch(name: str) -> Branch:
        return lambda b: _tensors(n, n.scope.subgraph(n.graph(name), b))

    return build_if(n.b, test, branch("then_branch"), branch("else_branch"))


@converter(
    "Loop",
    limits="states keep their rank; unless the number of iterations is fixed, a sequence can only "
    "be read, or collect tensors of one shape",
)
def loop(n: NodeContext) -> Sequence[Entry | None]:
    b, graph, states = n.b, n.graph("body"), n.inputs[2:]
    count, condition = n.optional(0), n.optional(1)
    limit = b.item(count) if count else ENDLESS
    if condition:
        limit = n.facts.simplify(dims.if_zero(b.item(condition), 0, limit))
    lists = [i for i, state in enumerate(states) if isinstance(state, TensorList)]
    is_short = isinstance(limit, int) and limit <= _MOST_UNROLLED
    if lists and (is_short or not all(_collects(graph, i, states[i]) for i in lists)):
        return _unrolled(n, n.fixed(limit, "a sequence carried through a number of iterations"))
    others = [i for i in range(len(states)) if i not in lists]

    def step(body: GraphBuilder, iteration: Size, carried: list[Value]) -> Turn:
        rest = iter(carried)
        given = [state if i in lists else next(rest) for i, state in enumerate(states)]
        results = n.scope.subgraph(
            graph, body, [body.sizes(iteration), body.constant(True), *given]
        )
        for i in lists:  # each starts empty, so it holds just what this iteration adds
            grown = results[i + 1]
            assert isinstance(grown, TensorList)
            (results[i + 1],) = grown.tensors
        go_on, *tensors = _tensors(n, results)
        # Without a condition the specification ignores the body's, but exporters and
        # onnxruntime stop on it all the same.
        stacked = [x for i, x in enumerate(tensors) if i not in others]
        return go_on, [tensors[i] for i in others], stacked

    origin = n.facts.origin
    try:
        results = build_loop(b, limit, _tensors(n, [states[i] for i in others]), step)
    except ModelError as error:
        if isinstance(error, UnsupportedError) or n.facts.proves(dims.le(1, limit)):
            raise
        n.facts.origin = origin
        return _never_entered(n, limit, error)
    last, stacks = iter(results), iter(results[len(others) :])
    return [
        *(TensorStack(next(stacks)) if i in lists else next(last) for i in range(len(states))),
        *stacks,
    ]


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


def _collects(body: onnx.GraphProto, position: int, state: Entry | None) -> bool:
    """Whether a sequence starts empty, and the body does nothing with it but append one tensor."""
    inputs, outputs = ([info.name for info in infos] for infos in (body.input[2:], body.output[1:]))
    if state != TensorList(()) or position >= min(len(inputs), len(outputs)):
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
