"""Accumulators: the running result of a reduction's loop, kept lane by lane."""

from __future__ import annotations

from collections.abc import Mapping

from anyshape.backends.cpu import scalars
from anyshape.backends.llvm.ir import BIT, Function, Value
from anyshape.backends.scalars import two_sum
from anyshape.loops.functions import LONGEST_PLAIN_SUM, REDUCTIONS, identity_of
from anyshape.loops.terms import Apply, Reduce, Term


class Accumulator:
    """The total of one copy of a loop. It continues that of the copy `before` it, if any.

    A long sum of floats is compensated block by block: each block's total joins `_blocks`, and what
    that addition loses starts the next block. So a step costs one more test, and a short sum has
    the bits of a plain one. Blocks end at fixed positions, so trailing zeros change no bit either.
    """

    def __init__(
        self, fn: Function, term: Reduce, lanes: int, most_steps: float, before: Accumulator | None
    ) -> None:
        self._fn, self._term, type = fn, term, scalars.register_type(term.dtype).times(lanes)
        identity = fn.constant(identity_of(term.kind, term.dtype), type)
        self._total = fn.variable(identity)
        self._has_run = fn.variable(0, BIT)
        if before:
            with fn.when(before._has_run.get()):  # a short row has no whole vectors to fold
                self._total.set(before.result(lanes))
        may_drift = term.kind == "sum" and type.is_float and most_steps > LONGEST_PLAIN_SUM
        self._blocks = fn.variable(identity) if may_drift else None

    def add(
        self,
        values: Mapping[Term, Value],
        position: Value,
        step: int = 1,
        mask: Value | None = None,
    ) -> None:
        """Takes in the `step` elements from `position` on, given the `values` of terms there."""
        fn, total, (body,) = self._fn, self._total.get(), self._term.operands
        is_dot = self._term.kind == "sum" and isinstance(body, Apply) and body.function == "mul"
        if is_dot and all(factor in values for factor in body.operands):
            left, right = (values[factor] for factor in body.operands)
            updated = fn.multiply_add(left, right, total)
        else:
            updated = self._combine(total, values[body])
        self._total.set(updated if mask is None else fn.select(mask, updated, total))
        self._has_run.set(1)
        if self._blocks:
            last_step = (LONGEST_PLAIN_SUM - 1) * step
            with fn.when((~position & last_step).eq(0)):
                blocks, lost = two_sum(self._blocks.get(), self._total.get())
                self._blocks.set(blocks)
                self._total.set(lost)

    def result(self, lanes: int | None = None) -> Value:
        """The total so far, folded to `lanes` if that is given."""
        total = self._total.get() + self._blocks.get() if self._blocks else self._total.get()
        if lanes == 1 < total.type.lanes and self._term.kind == "sum" and not total.type.is_float:
            # LLVM 22 loses lanes where it makes a dot instruction of a sum folded by halves.
            return self._fn.splat(self._fn.reduce("add", total), 1)
        while lanes and total.type.lanes > lanes:
            total = self._combine(*self._fn.split(total, total.type.lanes // 2))
        return total

    def _combine(self, total: Value, value: Value) -> Value:
        if self._term.kind == "max_number":
            return self._fn.max(value, total)
        # A maximum tests its first operand for NaN, which should not wait for the total.
        return scalars.apply(REDUCTIONS[self._term.kind], value, total)
