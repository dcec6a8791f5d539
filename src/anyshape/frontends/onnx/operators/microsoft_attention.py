"""Converters for onnxruntime's attention operators (MHA, GQA), as its CPU kernels define them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size, eq, le
from anyshape.frontends.layers import heads
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.linear import linear
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import MICROSOFT, Results, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import require_same_shape


def _refuse(n: NodeContext, flags: Sequence[str], inputs: dict[int, str]) -> None:
    for name in [*filter(n.flag, flags), *(inputs[i] for i in inputs if n.optional(i))]:
        n.unsupported(name)


def _split(b: GraphBuilder, x: Value, widths: Sequence[Size]) -> list[Value]:
    b.facts.require(eq(x.shape[-1], dims.total(widths)), "Q, K and V must fill the packed axis")
    starts = itertools.accumulate(widths, initial=0)
    return [b.slice(x, -1, start, width) for start, width in zip(starts, widths, strict=False)]


def _unstack(b: GraphBuilder, x: Value, axis: int, count: int) -> list[Value]:
    b.facts.require(eq(x.shape[axis], count), f"axis {axis} must pack {count} tensors")
    return [b.squeeze(b.slice(x, axis, index, 1), [axis]) for index in range(count)]


@converter("Attention", domain=MICROSOFT, limits="no do_rotary, shared buffer or 4-D mask")
def attention(n: NodeContext) -> Results:
    packed = linear(n.b, n[0], n[1], n.optional(2))
    return attend_packed(n, packed, n.optional(3), n.optional(4), n.optional(5))


def attend_packed(
    n: NodeContext, packed: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> Results:
    """Attention on packed QKV, with a KV cache (`past`) that stacks keys on values."""
    _refuse(n, ["do_rotary", "past_present_share_buffer"], {})
    b = n.b
    widths: Sequence[Size] = n.integers("qkv_hidden_sizes", [])
    widths = widths or [dims.floordiv(packed.shape[-1], 3)] * 3
    n.expect(len(widths) == 3, "qkv_hidden_sizes must have three sizes")
    parts = _split(b, packed, widths)
    q, k, v = (heads.split_heads(b, x, n.integer("num_heads")) for x in parts)
    if past is not None:
        n.expect(past.rank == 5, f"the past must have rank 5, not {past.rank}")
        k, v = (b.concat(pair, 2) for pair in zip(_unstack(b, past, 0, 2), (k, v), strict=True))
    y, _ = _attend(n, (q, k, v), past.shape[3] if past else 0, mask, bias)
    return (y, b.concat([b.unsqueeze(x, [0]) for x in (k, v)], 0)) if n.wants(1) else y


@converter("MultiHeadAttention", domain=MICROSOFT, limits="no shared buffer")
def multi_head_attention(n: NodeContext) -> Results:
    _refuse(n, [], {8: "past_sequence_length", 9: "cache_indirection"})
    b, count, bias = n.b, n.integer("num_heads"), n.optional(3)

    def unpacked(x: Value, parts: int) -> list[Value]:
        n.expect(x.rank == 5, f"a packed input must have rank 5, not {x.rank}")
        return [b.reshape(y, (*x.shape[:2], count * x.shape[4])) for y in _unstack(b, x, 3, parts)]

    if n.optional(1) is None:
        parts = unpacked(n[0], 3)
    else:
        parts = [n[0], *(unpacked(n[1], 2) if n.optional(2) is None else (n[1], n[2]))]
    if bias is not None:  # keys and values that come split into heads have theirs already
        widths = [x.shape[-1] * (count if x.rank == 4 else 1) for x in parts]
        pairs = zip(parts, _split(b, bias, widths), strict=True)
        parts = [x if x.rank == 4 else b.add(x, shift) for x, shift in pairs]
    q, k, v = (x if x.rank == 4 else heads.split_heads(b, x, count) for x in parts)
    if n.optional(6) or n.optional(7):
        k, v = b.concat([n[6], k], 2), b.concat([n[7], v], 2)
    y, scores = _attend(
        n, (q, k, v), n[6].shape[2] if n.optional(6) else 0, n.optional(4), n.optional(5)
    )
    return y, k, v, scores


def _attend(
    n: NodeContext, qkv: Sequence[Value], past: Size, mask: Value | None, bias: Value | None
) -> tuple[Value, Value]:
    """Returns the result with its heads merged, and the scores."""
    b, (q, k, v) = n.b, qkv
    scores = heads.scaled_scores(n.b, q, k, n.real("scale", 0.0) or None)
    query, key = heads.positions(b, scores)
    if bias is not None:
        scores = heads.biased(scores, bias)
    if mask is not None:
        kept = _unmasked(n, Formula(b, mask).to(INT64), key, q.shape[0])
        penalty = heads.as_bias(kept, scores, n.real("mask_filter_value", -10000.0))
        scores = heads.biased(scores, penalty.value)
    if n.flag("unidirectional"):
        scores = scores + heads.as_bias(key <= query + past, scores)
    y = heads.merge_heads(b, heads.mix_values(b, b.softmax(scores.value, [3]), v))
    return b.cast(y, q.dtype), scores.to(q.dtype).value


def _unmasked(n: NodeContext, mask: Formula, key: Formula, batch: Size) -> Formula:
    """Returns which keys are visible.

    The mask has a flag for each key, or where the keys of each sequence end and perhaps start.
    """
    b, rank, count = n.b, mask.value.rank, mask.value.count
    if rank in (2, 3):
        return Formula(b, b.unsqueeze(mask.value, [1, 2] if rank == 2 else [1])) > 0
    if rank != 1:
        n.unsupported(f"a mask of rank {rank}")
    n.facts.require(le(batch, count), "the mask must have an entry for each sequence")
    before_end = key < mask.slice(0, 0, batch).reshape(batch, 1, 1, 1)
    if n.facts.same(count, batch):
        return before_end
    given = dims.if_zero(count - 2 * batch, batch, 0)
    starts = b.pad(mask.slice(0, batch, given).value, 0, 0, batch - given)
    return before_end & (key >= b.reshape(starts, (batch, 1, 1, 1)))


@converter(
    "GroupQueryAttention",
    domain=MICROSOFT,
    limits="no quantized or sliding cache, query_seqlens, norms or qk_output",
)
def group_query_attention(n: NodeContext) -> Results:
    unusual = {
        12: "k_scale",
        13: "v_scale",
        14: "q_norm_weight",
        15: "k_norm_weight",
        16: "query_seqlens",
    }
    _refuse(n, ["sliding_window_cache", "qk_output"], unusual)
    b, counts = n.b, [n.integer("num_heads"), *[n.integer("kv_num_heads")] * 2]
    if n.optional(1) is None:
        size = dims.floordiv(n[0].shape[-1], sum(counts))
        parts = _split(b, n[0], [count * size for count in counts])
    else:
        parts = [n[0], n[1], n[2]]
    q, k, v = (heads.split_heads(b, *pair) for pair in zip(parts, counts, strict=True))
    batch, _, length, _ = q.shape
    total = b.item(n[6])
    n.facts.require(le(length, total), "total_sequence_length must include the new tokens")
    capacity = dims.maximum(total, n[3].shape[2]) if n.optional(3) else total

    ends = Formula(b, n[5]).to(INT64).reshape(batch, 1, 1, 1) + 1
    if appends := n.scope.model.kv_cache_appends and n.optional(3) is not None:
        capacity = n[3].shape[2] + length
        fits, rule = ends >= capacity, "a decoder with this operator cannot take padded sequences"
    else:
        fits, rule = ends > 0, "seqlens_k must be within the cache"
    n.facts.require(le(1, b.item((fits & (ends <= capacity)).reduce("min", 0).value)), rule)
    starts = (ends - length).max(0)
    if n.flag("do_rotary"):
        places = n.optional(9) or (starts.reshape(batch, 1) + b.iota(length)).value
        cos, sin = b.gather(n[7], places), b.gather(n[8], places)
        q, k = (heads.rotate(b, x, cos, sin, n.flag("rotary_interleaved")) for x in (q, k))
    if appends:
        k, v = b.concat([n[3], k], 2), b.concat([n[4], v], 2)
    else:
        k, v = (
            _updated_kv_cache(b, n.optional(i), x, starts, capacity) for i, x in ((3, k), (4, v))
        )

    scores = heads.soft_capped(
        heads.scaled_scores(n.b, q, k, n.real("scale", 0.0) or None), n.real("softcap", 0.0)
    )
    if bias := n.optional(10):
        n.facts.require(le(bias.shape[-1], capacity), "the bias cannot be longer than the cache")
        scores = heads.biased(scores, b.pad(bias, -1, 0, capacity - bias.shape[-1]))
    query, key = heads.positions(b, scores)
    query = (query + starts).min(ends - 1)
    visible = key <= query if n.flag("causal", True) else key < ends
    if (window := n.integer("local_window_size", -1)) > 0:
        visible = visible & (key > query - window)
    weights = _softmax_with_sink(n, scores + heads.as_bias(visible, scores))
    return b.cast(heads.merge_heads(b, heads.mix_values(b, weights, v)), q.dtype), k, v


def _updated_kv_cache(
    b: GraphBuilder, past: Value | None, new: Value, starts: Formula, capacity: Size
) -> Value:
    """Returns the new KV cache: each sequence's past up to its start, new tokens, then zeros."""
    batch, count, length, size = new.shape
    place = Formula(b, b.iota(capacity, 2, 4))
    offset = place - starts
    rows = offset.clip(0, length - 1).reshape(batch, capacity).value
    result = (offset < length).choose(b.gather(new, rows, 2, batch_dims=1), 0)
    if past is None:
        return (offset < 0).choose(0, result).value
    require_same_shape(b.facts, past.shape, (batch, count, past.shape[2], size), "old and new keys")
    return (offset < 0).choose(b.pad(past, 2, 0, capacity - past.shape[2]), result).value


def _softmax_with_sink(n: NodeContext, scores: Formula) -> Value:
    """An attention sink is one more score for each head, whose weight is thrown away."""
    b, sink, (batch, count, length, total) = n.b, n.optional(11), scores.value.shape
    if sink is None and n.integer("smooth_softmax", 0) != 1:
        return b.softmax(scores.value, [3])
    dtype = scores.value.dtype
    logit = b.scalar(0, dtype) if sink is None else b.reshape(b.cast(sink, dtype), (count, 1, 1))
    extended = b.concat([scores.value, b.broadcast_to(logit, (batch, count, length, 1))], 3)
    return b.slice(b.softmax(extended, [3]), 3, 0, total)


@converter("RotaryEmbedding", domain=MICROSOFT, limits="no packed batching")
def rotary_embedding(n: NodeContext) -> Value:
    _refuse(n, ["is_packed_batching"], {})
    b, x, places = n.b, n[0], n[1]
    n.expect(n[2].rank == 2 and places.rank <= 2, "the tables must have rank 2")
    pairs = dims.floordiv(n.integer("rotary_embedding_dim", 0), 2) or n[2].shape[1]
    n.facts.require(le(pairs, n[2].shape[1]), "there must be an angle for each pair")
    count = n.integer("num_heads", 0) or dims.floordiv(x.shape[-1], 2 * pairs)
    split = x if x.rank == 4 else heads.split_heads(b, x, count)
    if places.rank < 2:  # the position of the first token
        places = b.add(b.reshape(places, ()), b.iota(split.shape[2], 1, 2))
    cos, sin = (b.gather(b.slice(table, 1, 0, pairs), places) for table in (n[2], n[3]))
    y = heads.rotate(b, split, cos, sin, n.flag("interleaved"))
    return y if x.rank == 4 else heads.merge_heads(b, y)
