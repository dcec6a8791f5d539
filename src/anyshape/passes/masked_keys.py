"""Lets attention skip masked keys: finds, for each row, where the unmasked keys end.

A causal mask covers half of all keys, and padding covers more. Masks are data, so this is worked
out per call, once for all heads and layers. A key is masked if the mask puts it so far below
another that its weight is exactly 0 whatever the scores are, within `MODERATE`.
"""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.fusion.patterns import Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT32
from anyshape.passes.attention_masks import MASKED_GAP, mask_of, masking_steps
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul, VisibleKeys

_MOST_DEPTH = 2**16
_FEWEST_KEYS = 128


def skip_masked_keys(graph: Graph) -> Graph:
    return rewrite(graph, _rule_for, SimplifyingBuilder)


def _rule_for(graph: Graph) -> Rule | None:
    masked = {
        match.result: (match, steps)
        for match in Patterns(graph).attentions()
        if _is_worth_it(match.scores) and (steps := masking_steps(match))
    }
    new: dict[Value, Value] = {}

    def rule(b: GraphBuilder, node: Node, operands: Sequence[Value]) -> Value | None:
        new.update(zip(node.operands, operands, strict=True))
        if node.results[0] not in masked:
            return None
        match, steps = masked[node.results[0]]
        weights, values = operands
        mask = mask_of(b, match, steps, new.__getitem__)
        is_shared = mask.shape[:-1] != weights.shape[:-1]
        if not is_shared or mask.shape[-1] != weights.shape[-1]:
            return None
        ends = b.broadcast_to(_visible_ends(b, mask), (*weights.shape[:-1], 1))
        return b.emit(MatMul(), b.emit(VisibleKeys(), weights, ends), values)

    return rule if masked else None


def _visible_ends(b: GraphBuilder, mask: Value) -> Value:
    masked = b.apply("lt", mask, b.sub(b.reduce("max_number", mask, [-1]), MASKED_GAP))
    ends = b.cast(b.add(b.iota(mask.shape[-1], -1, mask.rank), 1), INT32)
    return b.reduce("max", b.where(masked, 0, ends), [-1])


def _is_worth_it(scores: Value) -> bool:
    depth, keys = scores.operands[0].shape[-1], scores.shape[-1]
    is_long = not isinstance(keys, int) or keys >= _FEWEST_KEYS
    return scores.dtype == FLOAT32 and is_long and isinstance(depth, int) and depth <= _MOST_DEPTH
