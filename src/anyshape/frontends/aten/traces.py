"""Lowers a program's traces, each under the conditions that it holds for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from anyshape.dims import Condition, Size, eq, ne
from anyshape.frontends.aten.guards import lower_guard
from anyshape.frontends.aten.lowering import as_output, lower_graph
from anyshape.frontends.aten.program import Program, Trace
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder, build_if

# Lowers a condition. It may divide by a size that an earlier one keeps from being 0.
_Test = Callable[[GraphBuilder], Condition]


def lower_program(
    program: Program, weights: Mapping[str, Any], b: GraphBuilder, inputs: Sequence[Value]
) -> Sequence[Value]:
    """With alternatives, the guards are assumptions: only the general program holds every trace."""
    alternatives = program.get("alternatives", [])

    def lower(trace: Trace, b: GraphBuilder) -> Sequence[Value]:
        b.facts.origin = "the traced program"
        for test, reason in _tests(trace, inputs):
            condition = test(b)
            if not (alternatives and b.facts.assume(condition, reason)):
                b.facts.require(condition, reason)
        return [as_output(b, x) for x in lower_graph(trace["graph"], weights, b, inputs)]

    def choose(traces: Sequence[Trace], b: GraphBuilder) -> Sequence[Value]:
        if not traces:
            return lower(program, b)
        holds = _all_hold(b, [test for test, _ in _tests(traces[0], inputs)])
        return build_if(b, holds, lambda r: lower(traces[0], r), lambda r: choose(traces[1:], r))

    return choose(() if b.facts.optimistic else alternatives, b)


def _tests(trace: Trace, inputs: Sequence[Value]) -> Iterator[tuple[_Test, str]]:
    """Unlike the names of axes in an ONNX file, a trace's decided which nodes it has."""
    sizes: dict[str, Size] = {}
    numbers = {}
    for entry, x in zip(trace["inputs"], inputs, strict=True):
        for axis, (traced, size) in enumerate(zip(entry["shape"], x.shape, strict=True)):
            equal = eq(size, traced if isinstance(traced, int) else sizes.setdefault(traced, size))
            yield (lambda _, equal=equal: equal), f"axis {axis} of {x.name!r} is {traced}"  # type: ignore[misc]
        if "holds" in entry:
            numbers[entry["holds"]] = x
    for text in trace["guards"]:

        def guard(b: GraphBuilder, text: str = text) -> Condition:
            truth: Any = lower_guard(b, text, sizes | {n: b.item(x) for n, x in numbers.items()})
            return ne(int(truth) if isinstance(truth, bool) else truth, 0)

        yield guard, f"the trace holds only where {text}"


def _all_hold(b: GraphBuilder, tests: Sequence[_Test]) -> Size:
    if not tests:
        return 1
    (holds,) = build_if(
        b, tests[0](b).truth, lambda r: [r.sizes(_all_hold(r, tests[1:]))], lambda r: [r.sizes(0)]
    )
    return b.item(holds)
