"""Finds the mask of an attention whose row-wise work is a scale, a mask and a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anyshape.fusion.patterns import Attention
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.loops.kernels import MODERATE
from anyshape.passes.simplify import uniform_number
from anyshape.primitives import GraphBuilder
from anyshape.primitives.pointwise import Cast, Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import unbroadcast

MASKED_GAP = 1e30  # far more than a score within `MODERATE`, times `_LARGEST_SCALE`
_LARGEST_SCALE = 2**8


def reaches(b: GraphBuilder, x: Value, bound: float) -> Value:
    """`x >= bound`, or `x` is NaN."""
    return b.apply("not", b.apply("lt", x, bound))


def is_wild(b: GraphBuilder, x: Value) -> Value:
    """Where `x` is too large, or NaN, for a mask to hide it."""
    return reaches(b, b.apply("abs", b.cast(x, widened(x.dtype))), MODERATE)


def mask_of(
    b: GraphBuilder, match: Attention, steps: Sequence[Value], new: Callable[[Value], Value]
) -> Value:
    """What the softmax would see if all scores were 0, unbroadcast. `new` maps values into `b`."""
    zeros = b.full(match.scores.shape, 0, match.scores.dtype)
    previous, mask = match.scores, zeros
    for step in steps:
        assert isinstance(step.op, Elementwise)
        if mask is zeros and step.op.function == "add":
            (mask,) = (new(x) for x in step.operands if x is not previous)
        elif mask is not zeros or step.op.function == "select":
            mask = b.emit(step.op, *(mask if x is previous else new(x) for x in step.operands))
        previous = step
    return unbroadcast(mask)


def masking_steps(match: Attention) -> list[Value] | None:
    """The values between the scores and a softmax, if they only scale and mask the scores."""
    if sum(isinstance(value.op, Reduce) for value in match.chain) != 2:
        return None
    weights = match.chain[-1]
    if isinstance(weights.op, Cast):  # for a device's matrix units
        (weights,) = weights.operands
    value, steps, scale = _softmax_operand(weights), [], 1.0
    follows = {match.scores, *match.chain}
    while value is not None and value is not match.scores:
        inside = [n for n, operand in enumerate(value.operands) if operand in follows]
        if not isinstance(value.op, Elementwise) or len(inside) != 1:
            return None
        function, (position,) = value.op.function, inside
        if function == "mul" or (function, position) == ("div", 0):
            factor = abs(float(uniform_number(value.operands[1 - position]) or "nan"))
            scale *= max(factor if function == "mul" else 1 / factor, 1)
        elif function != "add" and not (function == "select" and position):
            return None
        steps.append(value)
        value = value.operands[position]
    return steps[::-1] if value is not None and scale <= _LARGEST_SCALE else None


def _softmax_operand(weights: Value) -> Value | None:
    """`x`, if `weights` is its softmax, with or without a guard for fully masked rows."""
    match _operands(_unless_zeroed(weights), "mul"), _operands(_unless_zeroed(weights), "div"):
        case [powers, factor], _:
            quotient = _operands(_unless_zeroed(unbroadcast(factor)), "div")
            if not quotient or uniform_number(quotient[0]) != 1:
                return None
            total = quotient[1]
        case _, [powers, total]:
            pass
        case _:
            return None
    match _operands(powers, "exp") and _operands(powers.operands[0], "sub"):
        case [x, peak] if _reduces(_unless_infinite(unbroadcast(peak)), x, "max", "max_number"):
            return x if _reduces(total, powers, "sum") else None
    return None


def _operands(value: Value, function: str) -> Sequence[Value]:
    return value.operands if value.op == Elementwise(function) else ()


def _reduces(value: Value, source: Value, *kinds: str) -> bool:
    value = unbroadcast(value)
    return (
        value.op in [Reduce(kind, (source.rank - 1,)) for kind in kinds]
        and value.operands[0] is source
    )


def _unless_zeroed(value: Value) -> Value:
    match _operands(value, "select"):
        case [_, zero, kept] if uniform_number(zero) == 0:
            return kept
    return value


def _unless_infinite(value: Value) -> Value:
    match _operands(value, "select"):
        case [test, kept, _] if (pair := _operands(test, "lt")) and pair[1] is kept:
            return kept if uniform_number(pair[0]) == -math.inf else value
    return value
