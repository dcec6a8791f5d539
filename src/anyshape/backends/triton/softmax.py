"""Matches the attention weights that online softmax can compute: `exp(logits - shift) * factor`.

A row has one shift, from the maximum of its logits, and one factor, from the sum of the
exponentials, with whatever guards an exporter puts around them.
"""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.backends.triton import scalars
from anyshape.backends.triton.points import Point, bare
from anyshape.backends.triton.values import Value
from anyshape.graph.dtypes import is_float
from anyshape.loops import Axis, Buffer, Load, Term
from anyshape.loops.terms import Apply, Convert, Literal, Reduce, walk


def _operands_of(term: Term, function: str) -> list[Term]:
    """The operands of `term` if it applies `function`, and else an empty list."""
    is_match = isinstance(term, Apply) and term.function == function
    return list(map(bare, term.operands)) if is_match else []


@dataclass(frozen=True)
class Softmax:
    key: Axis
    weights: Term
    logits: Term
    shift: Term
    exponential: Term
    peak: Reduce
    mass: Reduce  # the sum of the exponentials
    other_reductions: tuple[Reduce, ...]  # over the scores, but over neither of these

    def is_scaled(self, term: Term) -> bool:
        """Whether `term` is the exponential times something that no key changes."""
        term = bare(term)
        if term is self.exponential:
            return True
        if isinstance(term, Convert):
            return is_float(term.dtype) and self.is_scaled(term.operands[0])
        if operands := _operands_of(term, "mul"):
            a, b = sorted(operands, key=lambda operand: self.key not in operand.axes)
            return self.key not in b.axes and self.is_scaled(a)
        if operands := _operands_of(term, "div"):
            return self.key not in operands[1].axes and self.is_scaled(operands[0])
        if operands := _operands_of(term, "select"):
            test, *choices = operands
            return (self.key not in test.axes or self._tests_for_nan(test)) and all(
                (isinstance(x, Literal) and x.value == 0) or self.is_scaled(x) for x in choices
            )
        return False

    def _tests_for_nan(self, test: Term) -> bool:
        """Whether `test` looks for NaN in normalized weights, where a whole row is NaN or none."""
        operands = _operands_of(test, "ne")
        if not operands or operands[0] is not operands[1]:
            return False
        return self.is_scaled(operands[0]) and self.mass in walk(operands)

    def factor(self, point: Point, exponential: Value) -> Value:
        """The weight of this exponential, unrounded. `point` knows the reductions."""

        def evaluate(term: Term) -> Value:
            term = bare(term)
            if term is self.exponential:
                return exponential
            if self.key not in term.axes:
                return point.value(term)
            if isinstance(term, Convert):
                return evaluate(term.operands[0]).to(scalars.register_type(term.dtype))
            assert isinstance(term, Apply)
            return scalars.apply(term.function, *map(evaluate, term.operands))

        return evaluate(self.weights)


def find_softmax(weights: Term, key: Axis, scores: Buffer) -> Softmax | None:
    def reads_scores(term: Term) -> bool:
        return any(isinstance(x, Load) and x.buffer is scores for x in walk([term]))

    reductions = [t for t in walk([weights]) if isinstance(t, Reduce) and reads_scores(t)]
    if any(term.axis is not key for term in reductions):
        return None
    for mass in reductions:
        exponential = bare(mass.operands[0])
        shifted = _operands_of(exponential, "exp")
        if mass.kind != "sum" or not shifted or not (pair := _operands_of(shifted[0], "sub")):
            continue
        logits, shift = pair
        peaks = [t for t in reductions if "max" in t.kind and bare(t.operands[0]) is logits]
        if key in shift.axes or not (peak := next((t for t in peaks if t in walk([shift])), None)):
            continue
        others = tuple(term for term in reductions if term not in (peak, mass))
        # Online softmax has one pass, so nothing inside it may depend on one of its reductions.
        inside = walk([logits, *(term.operands[0] for term in others)])
        softmax = Softmax(key, weights, logits, shift, exponential, peak, mass, others)
        same_type = scalars.register_type(logits.dtype) == scalars.register_type(scores.dtype)
        if same_type and not set(inside).intersection(reductions) and softmax.is_scaled(weights):
            return softmax
    return None
