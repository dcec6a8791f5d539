"""Lowerings of RNN, GRU and LSTM, as loops over a sequence of any length."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import eq
from anyshape.frontends.aten.calls import Call, lowers
from anyshape.frontends.layers import functions
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.linear import linear
from anyshape.frontends.layers.recurrent import (
    Activation,
    Cell,
    Step,
    gru_step,
    lstm_step,
    rnn_step,
    run_steps,
)
from anyshape.graph import Value


def _sigmoid(x: Formula) -> Formula:
    return Formula(x.b, functions.logistic(x.b, x.value))


def _tanh(x: Formula) -> Formula:
    return x.apply("tanh")


# For each operator: its step function, the position in torch's weights of each gate that the step
# expects, and the activations.
_KINDS: dict[str, tuple[Step, tuple[int, ...], list[Activation]]] = {
    "lstm.input": (lstm_step, (0, 3, 1, 2), [_sigmoid, _tanh, _tanh]),
    "gru.input": (gru_step, (1, 0, 2), [_sigmoid, _tanh]),
    "rnn_tanh.input": (rnn_step, (0,), [_tanh]),
    "rnn_relu.input": (rnn_step, (0,), [lambda x: x.max(0)]),
}


@lowers(*_KINDS, only_if=lambda args, _: not (args[4] > 1 and args[5] and args[6]))
def layers(
    c: Call,
    x: Value,
    initial: Value | list[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    depth: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if dropout and is_training and depth > 1:
        c.unsupported("dropout in training mode")
    b, sides = c.b, 1 + is_bidirectional
    states = initial if isinstance(initial, list) else [initial]
    y, each = b.moveaxis(c.wide(x), int(batch_first), 0), len(parameters) // (depth * sides)
    finals = []
    for layer in range(depth):
        outputs = []
        for number in range(layer * sides, (layer + 1) * sides):
            own = [c.wide(p) for p in parameters[number * each : (number + 1) * each]]
            first = [b.squeeze(b.slice(c.wide(state), 0, number, 1), [0]) for state in states]
            output, *last = _direction(c, y, first, own, has_biases, number % sides == 1)
            outputs.append(output)
            finals.append([b.unsqueeze(state, [0]) for state in last])
        y = b.concat(outputs, 2)
    stacked = [b.concat(column, 0) for column in zip(*finals, strict=True)]
    return [b.moveaxis(y, 0, int(batch_first)), *stacked]


def _direction(
    c: Call, x: Value, first: list[Value], parameters: list[Value], has_biases: bool, reverse: bool
) -> list[Value]:
    b, (step, order, activations) = c.b, _KINDS[c.op]
    width = parameters[0].shape[0]
    hidden = dims.floordiv(width, len(order))
    projection = parameters.pop() if len(parameters) % 2 else None
    parameters += [] if has_biases else [b.full([width], 0, x.dtype)] * 2
    weights, recurrence, bias, carried_bias = parameters
    cell = Cell(hidden, recurrence, carried_bias, None, activations, resets_last=True, order=order)

    def advance(gates: Formula, states: Sequence[Formula]) -> list[Formula]:
        h, *rest = step(cell, gates, states)
        if projection:
            h = Formula(h.b, h.b.matmul(h.value, h.b.transpose(projection, (1, 0))))
        return [h, *rest]

    for state in first:
        c.facts.require(eq(state.shape[0], x.shape[1]), "there must be a state for each sequence")
    inputs = linear(b, x, b.transpose(weights, (1, 0)), bias)
    return run_steps(b, advance, inputs, first, None, reverse)
