"""Lets attention skip masked keys: finds, for each row, where the unmasked keys end.

A causal mask covers half of all keys, and padding covers more. Masks are data, so this is worked
out per call, once for all heads and layers. A key is masked if the mask puts it so far below
another that its weight is exactly 0 whatever the scores are, within `MODERATE`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyshape.fusion.patterns import Attention, Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT32
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder, uniform_number
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul, VisibleKeys
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import unbroadcast

_MASKED_GAP = 1e30  # far more than a score within `MODERATE`, times `_LARGEST_SCALE`
_LARGEST_SCALE = 2**8
_MOST_DEPTH = 2**16
_FEWEST_KEYS = 128


def skip_masked_keys(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for, SimplifyingBuilder)


def _rule_for(graph: Graph) -> Rule | None:
    masked = {
        match.result: (match, steps)
        for match in Patterns(graph).attentions()
        if _is_worth_it(match.scores) and (steps := _masking_steps(match))
    }
    new_operands: dict[Node | None, Sequence[Value]] = {}

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        new_operands[node] = operands
        if node.results[0] not in masked:
            return None
        match, steps = masked[node.results[0]]
        weights, values = operands
        # What the softmax would see if all scores were 0.
        zeros = b.full(weights.shape, 0, FLOAT32)
        previous, mask = match.scores, zeros
        for step in steps:
            assert isinstance(step.op, Elementwise)
            pairs = list(zip(step.operands, new_operands[step.producer], strict=True))
            if mask is zeros and step.op.function == "add":
                (mask,) = (new for old, new in pairs if old is not previous)
            elif mask is not zeros or step.op.function == "select":
                mask = b.emit(step.op, *(mask if old is previous else new for old, new in pairs))
            previous = step
        mask = unbroadcast(mask)
        is_shared = mask.shape[:-1] != weights.shape[:-1]
        if not is_shared or mask.shape[-1] != weights.shape[-1]:
            return None
        ends = b.broadcast_to(_visible_ends(b, mask), (*weights.shape[:-1], 1))
        return b.emit(MatMul(), b.emit(VisibleKeys(), weights, ends), values)

    return rule if masked else None


def _visible_ends(b: GraphBuilder, mask: Value) -> Value:
    masked = b.apply("lt", mask, b.sub(b.reduce("max_number", mask, [-1]), _MASKED_GAP))
    ends = b.cast(b.add(b.iota(mask.shape[-1], -1, mask.rank), 1), INT32)
    return b.reduce("max", b.where(masked, 0, ends), [-1])


def _is_worth_it(scores: Value) -> bool:
    depth, keys = scores.operands[0].shape[-1], scores.shape[-1]
    is_long = not isinstance(keys, int) or keys >= _FEWEST_KEYS
    return scores.dtype == FLOAT32 and is_long and isinstance(depth, int) and depth <= _MOST_DEPTH


def _masking_steps(match: Attention) -> list[Value] | None:
    """The values between the scores and a softmax, if they only scale and mask the scores."""
    if sum(isinstance(value.op, Reduce) for value in match.chain) != 2:
        return None
    value, steps, scale = _softmax_operand(match.chain[-1]), [], 1.0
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
