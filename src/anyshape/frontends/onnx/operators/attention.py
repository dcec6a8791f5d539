"""Converters for Attention and RotaryEmbedding, in the form that attention fusion matches."""

from __future__ import annotations

import functools
import math
import operator

from anyshape import dims
from anyshape.dims import Size, eq, le
from anyshape.frontends.layers import heads
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Results, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, FLOAT64, INT64


@converter("Attention", since=23)
def attention(n: NodeContext) -> Results:
    b, q, k, v, dtype = n.b, n[0], n[1], n[2], n[0].dtype
    n.expect(q.rank == k.rank == v.rank in (3, 4), "Q, K and V must all have rank 3 or rank 4")
    if q.rank == 3:
        q = heads.split_heads(b, q, n.integer("q_num_heads"))
        k, v = (heads.split_heads(b, x, n.integer("kv_num_heads")) for x in (k, v))
    past: Size = 0
    if n.optional(4) or n.optional(5):
        n.expect(n.optional(6) is None, "nonpad_kv_seqlen cannot be combined with a past")
        k, v, past = b.concat([n[4], k], 2), b.concat([n[5], v], 2), n[4].shape[2]

    raw = heads.scaled_scores(n.b, q, k, n.real("scale", 0.0) or None)
    capped = heads.soft_capped(raw, n.real("softcap", 0.0))
    bias = _bias(n, capped, past)
    scores = capped if bias is None else heads.biased(capped, bias.value)
    precise = n.dtype("softmax_precision", dtype) == FLOAT64
    weights = b.softmax(scores.to(FLOAT64).value if precise else scores.value, [3])
    weights = b.cast(weights, scores.value.dtype)
    y = heads.mix_values(b, weights, v)
    if bias is not None and (n.optional(3) or n.optional(6) or n.has("left_window_size")):
        blind = bias.reduce("max", -1) <= -math.inf  # such a query gives zeros, not NaN
        y, weights = blind.choose(0, y).value, blind.choose(0, weights).value

    stages, stage = (
        (raw.value, capped.value, scores.value, weights),
        n.integer("qk_matmul_output_mode", 0),
    )
    n.expect(0 <= stage < len(stages), f"qk_matmul_output_mode cannot be {stage}")
    y = heads.merge_heads(b, y) if n[0].rank == 3 else y
    return b.cast(y, dtype), k, v, b.cast(stages[stage], dtype)


def _bias(n: NodeContext, scores: Formula, past: Size) -> Formula | None:
    """The mask plus minus infinity for the keys that a query cannot see."""
    b, (batch, _, length, total) = n.b, scores.value.shape
    query, key = heads.positions(b, scores)
    rules: list[Formula] = []
    if valid := n.optional(6):
        filled = Formula(b, valid).to(INT64).reshape(batch, 1, 1, 1)
        rules.append(key < filled)
        query = query + (filled - length)
    else:
        query = query + past
    left, right = n.integer("left_window_size", -1), n.integer("right_window_size", -1)
    n.expect(min(left, right) >= -1, "a window size must be -1 or more")
    if n.flag("is_causal") or right >= 0:
        rules.append(key <= query + (0 if n.flag("is_causal") else right))
    if left >= 0:
        rules.append(key >= query - left)

    terms = [heads.as_bias(functools.reduce(operator.and_, rules), scores)] if rules else []
    if mask := n.optional(3):
        given = Formula(b, mask if mask.rank else b.broadcast_to(mask, [total]))
        given = heads.as_bias(given, scores) if mask.dtype == BOOL else given.to(scores.value.dtype)
        terms.append(Formula(b, _for_all_keys(n, given.value, total)))
    return functools.reduce(operator.add, terms) if terms else None


def _for_all_keys(n: NodeContext, bias: Value, total: Size) -> Value:
    """Keys past the end of a mask are hidden, but in opset 23 a length of 1 broadcasts."""
    b, (*outer, covered), broadcasts = n.b, bias.shape, n.opset < 24
    if broadcasts and covered == 1:
        return bias
    if n.facts.assume(eq(covered, total), "an attention mask covers all keys"):
        return bias
    if broadcasts:
        covered = dims.if_zero(covered - 1, total, covered)
        bias = b.broadcast_to(bias, (*outer, covered))
    n.facts.require(le(covered, total), "the mask cannot be longer than the keys")
    return b.pad(bias, -1, 0, total - covered, -math.inf)


@converter("RotaryEmbedding", since=23)
def rotary_embedding(n: NodeContext) -> Value:
    b, x, tables, places = n.b, n[0], [n[1], n[2]], n.optional(3)
    split = x if x.rank == 4 else heads.split_heads(b, x, n.integer("num_heads"))
    if places is not None:
        tables = [b.gather(table, places) for table in tables]
    n.expect(tables[0].rank == 3, "there must be an angle for each batch entry, position and pair")
    pairs = dims.floordiv(n.integer("rotary_embedding_dim", 0) or split.shape[3], 2)
    n.facts.require(eq(tables[0].shape[2], pairs), "there must be one angle for each pair")
    y = heads.rotate(b, split, tables[0], tables[1], n.flag("interleaved"))
    return y if x.rank == 4 else heads.merge_heads(b, y)
