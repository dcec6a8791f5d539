"""RNN, GRU and LSTM: one product for the inputs of all steps, then a loop over the steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyshape.dims import Size, le
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.formula import Formula
from anyshape.frontends.onnx.registry import Results, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT64, widened
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.base import require_same_shape

Activation = Callable[[Formula], Formula]


class _Kind(NamedTuple):
    function: Callable[..., Formula]
    defaults: tuple[float, ...] = ()  # of alpha, and beta, if it takes them


_ACTIVATIONS = {
    "relu": _Kind(lambda x: x.max(0)),
    "tanh": _Kind(lambda x: x.apply("tanh")),
    "sigmoid": _Kind(lambda x: 1 / (1 + (-x).apply("exp"))),
    "softsign": _Kind(lambda x: x / (1 + abs(x))),
    "softplus": _Kind(lambda x: x.max(0) + (-abs(x)).apply("exp").apply("log1p")),
    "affine": _Kind(lambda alpha, beta, x: alpha * x + beta, (1.0, 0.0)),
    "leakyrelu": _Kind(lambda alpha, x: (x < 0).choose(alpha * x, x), (0.01,)),
    "thresholdedrelu": _Kind(lambda alpha, x: (x > alpha).choose(x, 0), (1.0,)),
    "scaledtanh": _Kind(lambda alpha, beta, x: alpha * (beta * x).apply("tanh"), (1.0, 1.0)),
    "hardsigmoid": _Kind(lambda alpha, beta, x: (alpha * x + beta).clip(0, 1), (0.2, 0.5)),
    "elu": _Kind(lambda alpha, x: (x < 0).choose(alpha * x.apply("expm1"), x), (1.0,)),
}


@dataclass(frozen=True)
class _Cell:
    """What a step needs of one direction. The tensors belong to the graph around the loop."""

    n: NodeContext
    hidden: Size
    recurrence: Value  # [gates * hidden, hidden]
    bias: Value  # [gates * hidden], on the recurrence
    peepholes: Value | None
    activations: Sequence[Activation]

    def gate(self, x: Formula, index: int) -> Formula:
        return x.slice(-1, index * self.hidden, self.hidden)

    def recur(self, h: Formula, first: int, count: int) -> Formula:
        """The state's part of `count` gates."""
        b, start, length = h.b, first * self.hidden, count * self.hidden
        matrix = b.transpose(b.slice(self.recurrence, 0, start, length), (1, 0))
        return Formula(b, b.matmul(h.value, matrix)) + b.slice(self.bias, 0, start, length)

    def activate(self, index: int, x: Formula) -> Formula:
        if self.n.has("clip"):
            x = x.clip(-self.n.real("clip"), self.n.real("clip"))
        return self.activations[index](x)


# (cell, the input's part of the gates, states) -> next states, of which the first is the output
Step = Callable[[_Cell, Formula, Sequence[Formula]], list[Formula]]


def _rnn_step(cell: _Cell, x: Formula, states: Sequence[Formula]) -> list[Formula]:
    return [cell.activate(0, x + cell.recur(states[0], 0, 1))]


def _gru_step(cell: _Cell, x: Formula, states: Sequence[Formula]) -> list[Formula]:
    (h,) = states
    resets_last = cell.n.flag("linear_before_reset")
    carried = cell.recur(h, 0, 3 if resets_last else 2)
    update, reset = (cell.activate(0, cell.gate(x, i) + cell.gate(carried, i)) for i in (0, 1))
    kept = reset * cell.gate(carried, 2) if resets_last else cell.recur(reset * h, 2, 1)
    return [(1 - update) * cell.activate(1, cell.gate(x, 2) + kept) + update * h]


def _lstm_step(cell: _Cell, x: Formula, states: Sequence[Formula]) -> list[Formula]:
    h, c = states
    gates = x + cell.recur(h, 0, 4)

    def opening(index: int, memory: Formula) -> Formula:
        gate = cell.gate(gates, index)
        if cell.peepholes is not None:
            gate = gate + cell.gate(Formula(x.b, cell.peepholes), index) * memory
        return cell.activate(0, gate)

    admit = opening(0, c)
    retain = 1 - admit if cell.n.flag("input_forget") else opening(2, c)
    c = retain * c + admit * cell.activate(1, cell.gate(gates, 3))
    return [opening(1, c) * cell.activations[2](c), c]


@converter("RNN", since=7)
def rnn(n: NodeContext) -> Results:
    return _layer(n, _rnn_step, 1, 1, ["Tanh"])


@converter("GRU", since=7)
def gru(n: NodeContext) -> Results:
    return _layer(n, _gru_step, 3, 1, ["Sigmoid", "Tanh"])


@converter("LSTM", since=7)
def lstm(n: NodeContext) -> Results:
    return _layer(n, _lstm_step, 4, 2, ["Sigmoid", "Tanh", "Tanh"])


def _activations(n: NodeContext, defaults: list[str]) -> list[Activation]:
    """Each takes as many of the listed alphas and betas as it has parameters."""
    names = n.texts("activations", []) or defaults
    n.expect(len(names) >= len(defaults), f"there must be {len(defaults)} activations")
    given = iter(n.reals("activation_alpha", [])), iter(n.reals("activation_beta", []))
    activations: list[Activation] = []
    for name in names:
        n.expect(name.lower() in _ACTIVATIONS, f"'{name}' is not an activation")
        kind = _ACTIVATIONS[name.lower()]
        activations.append(functools.partial(kind.function, *map(next, given, kind.defaults)))
    return activations


def _layer(n: NodeContext, step: Step, gates: int, states: int, functions: list[str]) -> Results:
    b, dtype, batch_first = n.b, n[0].dtype, n.flag("layout")
    n.expect((n[0].rank, n[2].rank) == (3, 3), "the input and the weights must have rank 3")
    direction = n.choice("direction", "forward", "reverse", "bidirectional")
    reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = _activations(n, functions * len(reversals))
    x = b.cast(b.moveaxis(n[0], int(batch_first), 0), widened(dtype))
    steps, batch, features = x.shape
    hidden = n.integer("hidden_size") if n.has("hidden_size") else n[2].shape[2]
    width = gates * hidden

    def parameter(position: int, side: int, *shape: Size, axis: int = 0) -> Value:
        """One direction's part of an input; zeros if that is absent."""
        if (given := n.optional(position)) is None:
            return b.full(shape, 0, x.dtype)
        given = b.moveaxis(given, axis, 0)
        expected = (len(reversals), *shape)
        require_same_shape(n.facts, given.shape, expected, f"input {position} and the layer")
        return b.cast(b.reshape(b.slice(given, 0, side, 1), shape), x.dtype)

    lengths, results = _lengths(n, steps, batch), []
    for side, reverse in enumerate(reversals):
        biases = parameter(3, side, 2 * width)
        cell = _Cell(
            n,
            hidden,
            parameter(2, side, width, hidden),
            b.slice(biases, 0, width, width),
            n.optional(7) and parameter(7, side, 3 * hidden),
            activations[side * len(functions) :],
        )
        weights = b.transpose(parameter(1, side, width, features), (1, 0))
        inputs = b.add(b.matmul(x, weights), b.slice(biases, 0, 0, width))
        initial = [parameter(5 + i, side, batch, hidden, axis=batch_first) for i in range(states)]
        results.append(_run(n, functools.partial(step, cell), inputs, initial, lengths, reverse))
    outputs = []
    for sides in zip(*results, strict=True):
        joined = b.concat([b.unsqueeze(b.cast(y, dtype), [-3]) for y in sides], -3)
        outputs.append(b.moveaxis(joined, -2, 0) if batch_first else joined)
    return outputs


def _lengths(n: NodeContext, steps: Size, batch: Size) -> Value | None:
    if (given := n.optional(4)) is None:
        return None
    require_same_shape(n.facts, given.shape, (batch,), "sequence_lens and the batch")
    lengths = Formula(n.b, given).to(INT64).reshape(batch, 1)
    valid = ((lengths >= 0) & (lengths <= steps)).reduce("min", 0)
    n.facts.require(le(1, n.b.item(valid.value)), "sequence_lens must be within the input's length")
    return lengths.value


def _run(
    n: NodeContext,
    step: Callable[[Formula, Sequence[Formula]], list[Formula]],
    inputs: Value,
    initial: Sequence[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """The outputs of all steps, then the last states. A sequence idles past its length."""
    b, steps = n.b, inputs.shape[0]

    def body(
        r: GraphBuilder, turn: Size, carried: list[Value]
    ) -> tuple[Value, list[Value], list[Value]]:
        time = steps - 1 - turn if reverse else turn
        before = [Formula(r, state) for state in carried]
        after = step(Formula(r, r.squeeze(r.slice(inputs, 0, time, 1), [0])), before)
        output = after[0]
        if lengths is not None:
            running = Formula(r, lengths) > time
            output = running.choose(output, 0)
            after = [running.choose(new, old) for new, old in zip(after, before, strict=True)]
        return r.scalar(True, BOOL), [state.value for state in after], [output.value]

    *last, outputs = build_loop(b, steps, initial, body)
    if lengths is not None:
        last = [b.where(b.apply("lt", 0, lengths), state, 0) for state in last]
    return [b.flip(outputs, 0) if reverse else outputs, *last]
