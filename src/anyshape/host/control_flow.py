"""Lowers the control operations to host steps. Each result ends up in the slot that it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape import dims
from anyshape.dims import Size, Symbol
from anyshape.graph import Graph, Node, TensorType, Value
from anyshape.host.program import Append, Branch, CallPython, Move, Read, Repeat, Swap
from anyshape.host.scope import Scope
from anyshape.primitives.control import Control, Fallback, If, Item, Loop
from anyshape.runtime.image import FailureReport, Port, PythonCall

# (region, its scope, the cells of its inputs, the slots for its outputs)
LowerRegion = Callable[[Graph, Scope, Sequence[int], Sequence[int]], None]
Learned = dict[Size, int]  # the cell for each symbol that the node binds


def lower_control(
    node: Node,
    scope: Scope,
    operands: Sequence[int],
    slots: Sequence[int],
    lower_region: LowerRegion,
) -> None:
    op = node.op
    assert isinstance(op, Control)
    learned: Learned = {symbol.size: scope.new_cells() for symbol in op.learned}
    match op:
        case Item():
            scope.steps.append(Read(learned[op.learned[0].size], operands[0]))
        case If():
            test, split = scope.cell(op.test), len(op.then.inputs)
            branches = []
            for region, inputs in ((op.then, operands[:split]), (op.otherwise, operands[split:])):
                inner = Scope(scope.layout, scope)
                lower_region(region, inner, inputs, slots)
                _learn(inner, learned, op.types, region.outputs)
                branches.append(inner.finish())
            scope.steps.append(Branch(test, *branches))
        case Loop():
            _lower_loop(node, op, scope, operands, slots, learned, lower_region)
        case Fallback():
            _lower_fallback(node, op, scope, operands, slots, learned)
    for symbol in op.learned:
        scope.bind(symbol, learned[symbol.size])


def _learn(
    scope: Scope,
    learned: Learned,
    types: Sequence[TensorType],
    values: Sequence[Value | TensorType],
) -> None:
    """Sets each learned size of `types` to the size that `values` have there, all at once."""
    pairs = [
        (learned[size], scope.cell(actual))
        for declared, value in zip(types, values, strict=True)
        for size, actual in zip(declared.shape, value.shape, strict=True)
        if size in learned
    ]
    held = scope.new_cells(len(pairs))  # two states may trade sizes
    scope.steps += [Move(held + n, source) for n, (_, source) in enumerate(pairs)]
    scope.steps += [Move(target, held + n) for n, (target, _) in enumerate(pairs)]


def _lower_loop(
    node: Node,
    op: Loop,
    scope: Scope,
    operands: Sequence[int],
    slots: Sequence[int],
    learned: Learned,
    lower_region: LowerRegion,
) -> None:
    states, body = op.states, op.body
    scope.steps += [Move(cell, scope.cell(0)) for cell in learned.values()]
    _learn(scope, learned, op.types[:states], node.operands[:states])
    for slot, cell, state in zip(slots, operands, node.operands[:states], strict=False):
        scope.steps.append(Append(slot, cell, scope.cell(state.type.bytes)))

    counter, go_on, limit = scope.new_cells(), scope.new_cells(), scope.cell(op.limit)
    inner = Scope(scope.layout, scope)
    inner.bind(op.iteration, counter)
    for symbol in op.learned:
        inner.bind(symbol, learned[symbol.size])
    outputs = [scope.new_slot() for _ in body.outputs]
    lower_region(body, inner, [*slots[:states], *operands[states:]], outputs)
    inner.steps.append(Read(go_on, outputs[0], is_bool=True))
    types, stacks = list(op.types[:states]), []
    values: list[Value | TensorType] = list(body.outputs[1 : 1 + states])
    for n in range(states, len(op.types)):
        result, value = op.types[n], body.outputs[1 + n]
        if n in op.joined:  # its learned length is that of the pieces so far
            start = result.bytes
            types.append(result)
            values.append(TensorType(value.dtype, (result.shape[0] + value.shape[0],)))
        else:
            start = op.iteration.size * value.type.bytes
            types.append(TensorType(value.dtype, result.shape[1:]))
            values.append(value)
            stacks.append(result)
            for size, actual in zip(result.shape[1:], value.shape, strict=True):
                if size in learned:
                    text = "a stacked output changes its shape between iterations"
                    same = dims.if_zero(op.iteration.size, 1, dims.eq(size, actual).truth)
                    inner.check(same, FailureReport(node.origin, text))
        cells = inner.cell(value.type.bytes), inner.cell(start)
        inner.steps.append(Append(slots[n], outputs[1 + n], *cells))
    _learn(inner, learned, types, values)
    inner.steps += [
        Swap(slot, next_slot) for slot, next_slot in zip(slots[:states], outputs[1:], strict=False)
    ]
    scope.steps.append(Repeat(counter, limit, go_on, inner.finish()))
    if stacks and stacks[0].shape[0] in learned:
        scope.steps.append(Move(learned[stacks[0].shape[0]], counter))


def _lower_fallback(
    node: Node,
    op: Fallback,
    scope: Scope,
    operands: Sequence[int],
    slots: Sequence[int],
    learned: Learned,
) -> None:
    inputs = tuple(
        Port(x.dtype, cell, tuple(map(scope.cell, x.shape)))
        for x, cell in zip(node.operands, operands, strict=True)
    )
    results = tuple(
        Port(t.dtype, slot, tuple(scope.new_cells() for _ in t.shape))
        for t, slot in zip(op.types, slots, strict=True)
    )
    scope.steps.append(CallPython(len(scope.layout.fallbacks)))
    scope.layout.fallbacks.append(PythonCall(op.name, op.function, inputs, results))
    unbound: dict[Size, Symbol] = {symbol.size: symbol for symbol in op.learned}
    expected: list[tuple[Size, int]] = []
    for declared, port in zip(op.types, results, strict=True):
        for size, cell in zip(declared.shape, port.size_cells, strict=True):
            if size in unbound:
                scope.bind(unbound.pop(size), cell)
                learned[size] = cell
            else:
                expected.append((size, cell))
    for size, cell in expected:
        actual = Symbol.named(f"cell {cell}")
        scope.bind(actual, cell)
        text = f"a result does not have the expected size {size}"
        report = FailureReport(node.origin, text, is_assumption=op.assumes_sizes)
        scope.check(dims.eq(actual.size, size).truth, report)
