"""The cells of RNN, GRU and LSTM, and the loop over time steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anyshape.dims import Size
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.linear import linear
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.regions import Turn

Activation = Callable[[Formula], Formula]


@dataclass(frozen=True)
class Cell:
    """The weights and options of one direction. They belong to the graph around the loop."""

    hidden: Size
    recurrence: Value  # [gates * hidden, hidden]
    bias: Value  # [gates * hidden], on the recurrence
    peepholes: Value | None
    activations: Sequence[Activation]
    clip: float | None = None
    resets_last: bool = False  # a GRU applies its reset gate after the matmul
    couples_gates: bool = False  # an LSTM's forget gate is one minus its input gate
    # Where each gate is in the weights. Any other order needs a step that takes all gates at once.
    order: tuple[int, ...] = (0, 1, 2, 3)
    rounding: Activation = lambda x: x  # of the hidden state, before it meets quantized weights

    def gate(self, x: Formula, index: int) -> Formula:
        return x.slice(-1, self.order[index] * self.hidden, self.hidden)

    def recur(self, h: Formula, first: int, count: int) -> Formula:
        """Returns the hidden state's contribution to `count` gates, from gate `first` on."""
        b, start, length = h.b, first * self.hidden, count * self.hidden
        matrix = b.transpose(b.slice(self.recurrence, 0, start, length), (1, 0))
        bias = b.slice(self.bias, 0, start, length)
        return Formula(b, linear(b, self.rounding(h).value, matrix, bias))

    def activate(self, index: int, x: Formula) -> Formula:
        if self.clip is not None:
            x = x.clip(-self.clip, self.clip)
        return self.activations[index](x)


# (cell, the input's part of the gates, states) -> next states, of which the first is the output
Step = Callable[[Cell, Formula, Sequence[Formula]], list[Formula]]


def rnn_step(cell: Cell, x: Formula, states: Sequence[Formula]) -> list[Formula]:
    return [cell.activate(0, x + cell.recur(states[0], 0, 1))]


def gru_step(cell: Cell, x: Formula, states: Sequence[Formula]) -> list[Formula]:
    """The gates are update, reset and new."""
    (h,) = states
    resets_last = cell.resets_last
    carried = cell.recur(h, 0, 3 if resets_last else 2)
    update, reset = (cell.activate(0, cell.gate(x, i) + cell.gate(carried, i)) for i in (0, 1))
    kept = reset * cell.gate(carried, 2) if resets_last else cell.recur(reset * h, 2, 1)
    return [(1 - update) * cell.activate(1, cell.gate(x, 2) + kept) + update * h]


def lstm_step(cell: Cell, x: Formula, states: Sequence[Formula]) -> list[Formula]:
    """The gates are input, output, forget and cell."""
    h, c = states
    gates = x + cell.recur(h, 0, 4)

    def opening(index: int, memory: Formula) -> Formula:
        gate = cell.gate(gates, index)
        if cell.peepholes is not None:
            gate = gate + cell.gate(Formula(x.b, cell.peepholes), index) * memory
        return cell.activate(0, gate)

    admit = opening(0, c)
    retain = 1 - admit if cell.couples_gates else opening(2, c)
    c = retain * c + admit * cell.activate(1, cell.gate(gates, 3))
    return [opening(1, c) * cell.activations[2](c), c]


def run_steps(
    b: GraphBuilder,
    step: Callable[[Formula, Sequence[Formula]], list[Formula]],
    inputs: Value,
    initial: Sequence[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """Returns the outputs of all steps, then the last states. A sequence idles past its length."""
    steps = inputs.shape[0]

    def body(r: GraphBuilder, turn: Size, carried: list[Value]) -> Turn:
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
