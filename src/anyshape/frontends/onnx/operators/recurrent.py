"""Converters for RNN, GRU and LSTM: one matmul for all steps' inputs, then a loop over steps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.recurrent import (
    Activation,
    Cell,
    Step,
    gru_step,
    lstm_step,
    rnn_step,
    run_steps,
)
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Results, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64, widened
from anyshape.primitives.base import require_same_shape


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


@converter("RNN", since=7)
def rnn(n: NodeContext) -> Results:
    return _layer(n, rnn_step, 1, 1, ["Tanh"])


@converter("GRU", since=7)
def gru(n: NodeContext) -> Results:
    return _layer(n, gru_step, 3, 1, ["Sigmoid", "Tanh"])


@converter("LSTM", since=7)
def lstm(n: NodeContext, rounding: Activation = lambda x: x) -> Results:
    return _layer(n, lstm_step, 4, 2, ["Sigmoid", "Tanh", "Tanh"], rounding)


def _activations(n: NodeContext, defaults: list[str]) -> list[Activation]:
    """Each activation takes as many of the listed alphas and betas as it has parameters."""
    names = n.texts("activations", []) or defaults
    n.expect(len(names) >= len(defaults), f"there must be {len(defaults)} activations")
    given = iter(n.reals("activation_alpha", [])), iter(n.reals("activation_beta", []))
    activations: list[Activation] = []
    for name in names:
        n.expect(name.lower() in _ACTIVATIONS, f"'{name}' is not an activation")
        kind = _ACTIVATIONS[name.lower()]
        activations.append(functools.partial(kind.function, *map(next, given, kind.defaults)))
    return activations


def _layer(
    n: NodeContext,
    step: Step,
    gates: int,
    states: int,
    functions: list[str],
    rounding: Activation = lambda x: x,
) -> Results:
    """`rounding` is applied to what the weights multiply."""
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
        cell = Cell(
            hidden,
            parameter(2, side, width, hidden),
            b.slice(biases, 0, width, width),
            n.optional(7) and parameter(7, side, 3 * hidden),
            activations[side * len(functions) :],
            n.real("clip") if n.has("clip") else None,
            n.flag("linear_before_reset"),
            n.flag("input_forget"),
            rounding=rounding,
        )
        weights = b.transpose(parameter(1, side, width, features), (1, 0))
        inputs = b.add(
            b.matmul(rounding(Formula(b, x)).value, weights), b.slice(biases, 0, 0, width)
        )
        initial = [parameter(5 + i, side, batch, hidden, axis=batch_first) for i in range(states)]
        results.append(
            run_steps(b, functools.partial(step, cell), inputs, initial, lengths, reverse)
        )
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
