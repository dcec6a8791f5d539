"""Building blocks of attention: heads, GQA, scores, masks and rotary embeddings (RoPE).

Tensors are `[batch, heads, sequence, size]`.
"""

from __future__ import annotations

import math

from anyshape import dims
from anyshape.dims import Size, eq, le
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import expect, require_same_shape


def split_heads(b: GraphBuilder, x: Value, heads: Size) -> Value:
    """Splits `[batch, sequence, heads * size]` into heads."""
    expect(x.rank == 3, b.facts, f"a tensor to split into heads must have rank 3, not {x.rank}")
    b.facts.require(le(1, heads), "there must be at least one head")
    b.facts.require(eq(dims.mod(x.shape[2], heads), 0), "the heads must be of one size")
    return b.moveaxis(b.reshape(x, (*x.shape[:2], heads, dims.floordiv(x.shape[2], heads))), 2, 1)


def merge_heads(b: GraphBuilder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return b.reshape(b.moveaxis(x, 1, 2), (batch, length, heads * size))


def _repeat_kv_heads(b: GraphBuilder, x: Value, like: Value) -> Value:
    """Repeats each head of keys or values for its group of query heads, as GQA needs."""
    batch, shared, *rest = x.shape
    heads = like.shape[1]
    b.facts.require(eq(batch, like.shape[0]), "queries, keys and values must have one batch size")
    x = b.cast(x, like.dtype)
    if b.facts.same(shared, heads):
        return x
    b.facts.require(eq(dims.mod(heads, shared), 0), "the groups of heads must be of one size")
    copies = (batch, shared, dims.floordiv(heads, shared), *rest)
    return b.reshape(b.broadcast_to(b.unsqueeze(x, [2]), copies), (batch, heads, *rest))


def scaled_scores(
    b: GraphBuilder, queries: Value, keys: Value, scale: Value | float | None
) -> Formula:
    """Returns `Q K^T * scale` in at least float32. The default scale is `1 / sqrt(size)`."""
    queries = b.cast(queries, widened(queries.dtype))
    keys = b.moveaxis(_repeat_kv_heads(b, keys, queries), -1, -2)
    factor = usual_scale(b, queries) if scale is None else scale
    return Formula(b, b.matmul(queries, keys)) * factor


def usual_scale(b: GraphBuilder, queries: Value) -> Value:
    return b.div(1, b.apply("sqrt", b.scalar(queries.shape[3], queries.dtype)))


def soft_capped(scores: Formula, cap: float) -> Formula:
    return (scores / cap).apply("tanh") * cap if cap > 0 else scores


def biased(scores: Formula, bias: Value) -> Formula:
    """Adds a bias. It broadcasts to the scores, but the scores do not broadcast to it."""
    b = scores.b
    return scores + b.broadcast_to(b.cast(bias, scores.value.dtype), scores.value.shape)


def as_bias(allowed: Formula, scores: Formula, penalty: float = -math.inf) -> Formula:
    return allowed.choose(allowed.b.scalar(0, scores.value.dtype), penalty)


def positions(b: GraphBuilder, scores: Formula) -> tuple[Formula, Formula]:
    """Returns the indices of the queries and of the keys, on their axes of `scores`."""
    queries, keys = (Formula(b, b.iota(scores.value.shape[axis], axis, 4)) for axis in (2, 3))
    return queries, keys


def mix_values(b: GraphBuilder, weights: Value, values: Value) -> Value:
    return b.matmul(weights, _repeat_kv_heads(b, values, weights))


def rotate(b: GraphBuilder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """RoPE: rotates pairs of leading features by the tables `[batch, sequence, pairs]`."""
    require_same_shape(b.facts, cos.shape, sin.shape, "the cosines and the sines")
    *outer, size = x.shape
    pairs, wide = cos.shape[-1], widened(x.dtype)
    b.facts.require(le(2 * pairs, size), "cannot rotate more features than a head has")
    c, s = (
        b.broadcast_to(b.unsqueeze(b.cast(table, wide), [1]), (*outer, pairs))
        for table in (cos, sin)
    )
    features = Formula(b, x).to(wide)
    real = features.slice(3, 0, pairs, 1 + interleaved)
    imaginary = features.slice(3, 1 if interleaved else pairs, pairs, 1 + interleaved)
    turned = [(real * c - imaginary * s).value, (real * s + imaginary * c).value]
    if interleaved:
        woven = b.concat([b.unsqueeze(part, [4]) for part in turned], 4)
        turned = [b.reshape(woven, (*outer, 2 * pairs))]
    rest = features.slice(3, 2 * pairs, size - 2 * pairs).value
    return b.cast(b.concat([*turned, rest], 3), x.dtype)
