"""Lowerings of scaled dot-product attention (SDPA), with grouped-query attention (GQA)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyshape.dims import Size, product
from anyshape.frontends.aten.calls import Call, Number, first_result_is_read, lowers
from anyshape.frontends.layers import heads
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL


@lowers("_safe_softmax")
def safe_softmax(c: Call, x: Value, dim: int) -> Value:
    """A softmax in which a fully masked row gives zeros.

    Only the row's maximum and sum are tested for that, not each element.
    """
    scores = Formula(c.b, c.with_axis(c.rounded(x)))
    peak = scores.reduce("max_number", dim)
    weights = (scores - (peak > -math.inf).choose(peak, 0)).apply("exp")
    total = weights.reduce("sum", dim)
    return (weights * total.apply("eq", 0).choose(0, 1 / total)).reshape(*x.shape).value


@lowers("scaled_dot_product_attention", only_if=lambda args, _: args[4] == 0)
def attend(
    c: Call,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Number | None,
    enable_gqa: bool = False,
) -> Value:
    if dropout:
        c.unsupported("dropout")
    b, tensors = c.b, (queries, keys, values)
    outer = b.broadcast_shapes((1,), *(x.shape[:-3] for x in tensors))
    counts = [x.shape[-3:-2] or (1,) for x in tensors]
    if not enable_gqa:
        counts = [b.broadcast_shapes(*counts)] * 3

    def with_four_axes(x: Value, inner: Sequence[Size]) -> Value:
        return b.reshape(b.broadcast_to(x, (*outer, *inner)), (product(outer), *inner))

    q, k, v = (with_four_axes(x, (*n, *x.shape[-2:])) for x, n in zip(tensors, counts, strict=True))
    if mask and len(outer) > 1 and mask.rank > 3:
        mask = with_four_axes(mask, mask.shape[-3:])
    y = heads.mix_values(b, attention_weights(c, q, k, mask, is_causal, scale), v)
    return b.reshape(y, (*outer, *y.shape[1:])[-max(x.rank for x in tensors) :])


def attention_weights(
    c: Call,
    q: Value,
    k: Value,
    mask: Value | None,
    is_causal: bool,
    scale: Number | None,
    first: Size = 0,
) -> Value:
    """`first` is the position of the first query."""
    b = c.b
    scores = heads.scaled_scores(b, q, k, None if scale is None else c.wide(scale))
    if is_causal:
        query, key = heads.positions(b, scores)
        scores = scores + heads.as_bias(key <= (query if first == 0 else query + first), scores)
    if mask is None:
        return b.softmax(scores.value, [3])
    bias = heads.as_bias(Formula(b, mask), scores).value if mask.dtype == BOOL else mask
    return safe_softmax(c, heads.biased(scores, bias).value, 3)


@lowers("_scaled_dot_product_flash_attention_for_cpu", only_if=first_result_is_read)
def flash_attention(
    c: Call,
    queries: Value,
    keys: Value,
    values: Value,
    dropout: float,
    is_causal: bool,
    mask: Value | None,
    scale: Number | None,
) -> list[Value]:
    return [attend(c, queries, keys, values, mask, dropout, is_causal, scale, True)]
