"""Lets attention skip masked keys: finds, for each row, where the unmasked keys end.

A causal mask covers half of all keys, and padding covers more. Masks are data, so this is worked
out per call, once for all heads and layers. A key is masked if the mask puts it so far below
another that its weight is exactly 0 whatever the scores are, within `MODERATE`. A CPU's kernel
checks that bound as it packs its operands; for a GPU, the graph does.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from anyshape import dims
from anyshape.dims import Size
from anyshape.fusion.patterns import Patterns
from anyshape.graph import Graph, Node, Value
from anyshape.graph.dtypes import FLOAT32, INT32
from anyshape.passes.attention_masks import MASKED_GAP, is_wild, mask_of, masking_steps
from anyshape.passes.rewrite import Rule, rewrite
from anyshape.passes.simplify import SimplifyingBuilder
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import MatMul, VisibleKeys
from anyshape.primitives.views import Copy

_MOST_DEPTH = 2**16
_FEWEST_KEYS = 128
_FEWEST_QUERIES_ON_GPU = 256  # fewer do not pay for the launches that find the ends


def skip_masked_keys(graph: Graph, on_gpu: bool) -> Graph:
    return rewrite(graph, partial(_rule_for, on_gpu=on_gpu), SimplifyingBuilder)


def _rule_for(graph: Graph, on_gpu: bool) -> Rule | None:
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
        if not on_gpu:
            ends = _visible_ends(b, mask)
        elif b.facts.interval(mask.shape[-2]).high >= _FEWEST_QUERIES_ON_GPU:
            queries, keys = (new[x] for x in match.scores.operands)
            ends = _checked_ends(b, mask, queries, keys, values)
        else:
            return None
        assert isinstance(node.op, MatMul)
        ends = b.broadcast_to(ends, (*weights.shape[:-1], 1))
        return b.emit(node.op, b.emit(VisibleKeys(), weights, ends), values)

    return rule if masked else None


def _visible_ends(b: GraphBuilder, mask: Value) -> Value:
    masked = b.apply("lt", mask, b.sub(b.reduce("max_number", mask, [-1]), MASKED_GAP))
    ends = b.cast(b.add(b.iota(mask.shape[-1], -1, mask.rank), 1), INT32)
    return b.reduce("max", b.where(masked, 0, ends), [-1])


def _checked_ends(
    b: GraphBuilder, mask: Value, queries: Value, keys: Value, values: Value
) -> Value:
    """The visible ends, or all keys where a skipped number could show, as a NaN would.

    Only the last keys may be skipped, as many as there are queries, which covers a causal mask. A
    call with few queries, such as a step of decoding, checks and skips nothing.
    """
    all_rows, length = mask.shape[-2:]
    is_long = dims.le(_FEWEST_QUERIES_ON_GPU, all_rows).truth
    rows = is_long * all_rows  # an empty result launches nothing
    count = dims.minimum(rows, length)

    def wild_rows(x: Value, first: Size, count: Size) -> Value:
        return b.reduce("max", is_wild(b, b.slice(x, x.rank - 2, first, count)), [-1])

    last = (wild_rows(x, length - count, count) for x in (b.moveaxis(keys, -1, -2), values))
    # Each step is stored. Fused, it would lack programs, or be repeated for each head or row.
    of_head = b.reduce("max", b.emit(Copy(), b.apply("or", *last)), [-2])
    heads = of_head.shape[:-2]
    of_head = b.emit(Copy(), b.broadcast_to(of_head, (*heads, is_long, 1)))
    of_head = b.reshape(b.broadcast_to(of_head, (*heads, is_long, all_rows)), (*heads, rows, 1))
    ends = b.emit(Copy(), _visible_ends(b, b.slice(mask, mask.rank - 2, 0, rows)))
    ends = b.apply("max", b.broadcast_to(ends, of_head.shape), b.scalar(length - count, INT32))
    is_shown = b.apply("or", of_head, wild_rows(queries, 0, rows))
    ends = b.where(is_shown, b.scalar(length, INT32), ends)
    return b.pad(b.emit(Copy(), ends), ends.rank - 2, 0, all_rows - rows, length)


def _is_worth_it(scores: Value) -> bool:
    depth, keys = scores.operands[0].shape[-1], scores.shape[-1]
    is_long = not isinstance(keys, int) or keys >= _FEWEST_KEYS
    return scores.dtype == FLOAT32 and is_long and isinstance(depth, int) and depth <= _MOST_DEPTH
