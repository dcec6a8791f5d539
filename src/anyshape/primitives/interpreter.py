"""Runs a graph with NumPy, one node at a time: the reference for all generated code."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from anyshape import dims
from anyshape.dims import Guard, Size, Symbol
from anyshape.errors import InputError
from anyshape.graph import Array, Graph, Module, Node, TensorType
from anyshape.primitives.base import DataError, Primitive, numbers
from anyshape.primitives.control import (
    Control,
    Fallback,
    If,
    Item,
    Loop,
    OperatorCall,
    WrittenKernel,
)
from anyshape.primitives.sources import Parameter
from anyshape.tiling.threads import THREADS


class BrokenAssumptionError(Exception):
    """The call is valid, but only for a graph that was imported with other assumptions."""

    def __init__(self, message: str, choice: str = "") -> None:
        super().__init__(message)
        self.choice = choice  # as in `Guard`


def interpret(module: Module, inputs: Sequence[Array]) -> list[Array]:
    """Returns the outputs for `inputs` in the module's order."""
    interpreter = _Interpreter()
    for name, declared, array in zip(module.input_names, module.input_types, inputs, strict=True):
        if array.dtype != declared.dtype or array.ndim != len(declared.shape):
            raise InputError(
                f"input '{name}' must be {declared}, not {array.dtype}{list(array.shape)}"
            )
        for size, actual in zip(declared.shape, array.shape, strict=True):
            symbol = dims.as_atom(size)
            if isinstance(symbol, Symbol):
                if interpreter.sizes.setdefault(symbol, actual) != actual:
                    raise BrokenAssumptionError(f"input '{name}' disagrees on {symbol}")
            elif size != actual:
                raise InputError(f"input '{name}' must be {declared}, not {list(array.shape)}")
    if module.parameters:
        interpreter.parameters = list(map(_array_at, inputs[-1].tolist(), module.parameters))
    with np.errstate(all="ignore"):
        return [np.array(output) for output in interpreter.run(module.graph, inputs)]


def _array_at(address: int, declared: TensorType) -> Array:
    data = ctypes.string_at(address, *numbers([declared.bytes]))
    return np.frombuffer(data, declared.dtype).reshape(numbers(declared.shape))


class _Interpreter:
    def __init__(self) -> None:
        self.sizes: dict[Symbol, int] = {THREADS: 1}
        self.parameters: list[Array] = []

    def _number(self, size: Size) -> int:
        return dims.evaluate(size, self.sizes)

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        unbound = {symbol for node in graph.nodes for symbol in node.op.binds}
        waiting = self._check(graph.facts.guards, unbound)
        users, outputs = graph.users(), set(graph.outputs)
        for node in graph.nodes:
            try:
                results = self._run_node(node, [arrays[operand] for operand in node.operands])
            except DataError as error:
                raise InputError(f"{node.origin}: {error}") from None
            if node.op.binds:
                unbound.difference_update(node.op.binds)
                waiting = self._check(waiting, unbound)
            for value, array in zip(node.results, results, strict=True):
                expected = (value.dtype, tuple(map(self._number, value.shape)))
                if (array.dtype, array.shape) != expected:
                    raise AssertionError(
                        f"{node.origin}: {value} came out as {array.dtype}{array.shape}"
                    )
                arrays[value] = array
            for operand in set(node.operands) - outputs:
                if users[operand][-1] is node:
                    del arrays[operand]
        return [arrays[output] for output in graph.outputs]

    def _check(self, guards: Sequence[Guard], unbound: set[Symbol]) -> list[Guard]:
        """Checks the guards that can be checked by now, and returns the others."""
        for guard in guards:
            if unbound.isdisjoint(guard.condition.symbols) and not self._number(
                guard.condition.truth
            ):
                message = f"{guard.origin}: {guard.reason} ({guard.condition})"
                if guard.is_assumption:
                    raise BrokenAssumptionError(message, guard.choice)
                raise InputError(message)
        return [guard for guard in guards if not unbound.isdisjoint(guard.condition.symbols)]

    def _run_node(self, node: Node, operands: list[Array]) -> Sequence[Array]:
        op = node.op
        results: Sequence[Array]
        match op:
            case Item():
                self.sizes[op.learned[0]] = int(operands[0])
                return []
            case Parameter():
                return [self.parameters[op.number]]
            case If():
                split = len(op.then.inputs)
                if self._number(op.test):
                    results = self.run(op.then, operands[:split])
                else:
                    results = self.run(op.otherwise, operands[split:])
            case Loop():
                results = self._run_loop(op, operands)
            case OperatorCall():
                results = [np.asarray(result) for result in op.reference(*operands)]
            case WrittenKernel():
                results = [np.asarray(result) for result in op.reference(*operands[op.reads :])]
            case Fallback():
                results = [np.asarray(result) for result in op.function(*operands)]
            case _:
                assert isinstance(op, Primitive)
                return [np.asarray(op.map_sizes(self._number).evaluate(*operands))]
        self._learn(op, op.types, results)
        return results

    def _learn(self, op: Control, types: Sequence[TensorType], arrays: Sequence[Array]) -> None:
        for declared, array in zip(types, arrays, strict=True):
            for size, actual in zip(declared.shape, array.shape, strict=True):
                if isinstance(symbol := dims.as_atom(size), Symbol) and symbol in op.learned:
                    self.sizes[symbol] = actual

    def _run_loop(self, op: Loop, operands: list[Array]) -> list[Array]:
        states, captured = operands[: op.states], operands[op.states :]
        stacks: list[list[Array]] = [[] for _ in op.types[op.states :]]
        self.sizes.update(dict.fromkeys(op.learned, 0))
        for iteration in range(self._number(op.limit)):
            self.sizes[op.iteration] = iteration
            self._learn(op, op.types[: op.states], states)
            go_on, *results = self.run(op.body, [*states, *captured])
            states = results[: op.states]
            for position, stack in enumerate(stacks, op.states):
                piece = results[position] if position in op.joined else results[position][None]
                if stack and stack[0].shape[1:] != piece.shape[1:]:
                    raise DataError("a stacked output changes its shape between iterations")
                stack.append(piece)
            if not go_on:
                break
        for stack, declared in zip(stacks, op.types[op.states :], strict=True):
            empty = np.empty([0, *map(self._number, declared.shape[1:])], declared.dtype)
            states.append(np.concatenate(stack) if stack else empty)
        return states
