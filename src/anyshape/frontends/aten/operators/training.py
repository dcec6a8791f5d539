"""Lowerings of the operators that a training graph has in place of dropout and attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.aten.calls import Call, lowers
from anyshape.frontends.aten.operators.attention import attention_weights
from anyshape.frontends.layers import heads
from anyshape.frontends.layers.distributions import row_bits
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.random_bits import DropoutScales
from anyshape.primitives.regions import Turn, build_loop

_SCORES_AT_ONCE, _FEWEST_QUERIES = 1 << 22, 64


@lowers("dropout_scales")
def dropout_scales(c: Call, key: Value, shape: Sequence[Size], p: float) -> Value:
    *rows, length = shape or [1]
    scales = c.b.emit(DropoutScales(length, p, widened(c.dtype)), row_bits(c.b, key, rows))
    return c.b.reshape(scales, shape)


def _dropped(b: GraphBuilder, x: Value, bits: Value | None, p: float) -> Value:
    return b.mul(x, b.emit(DropoutScales(x.shape[-1], p, x.dtype), bits)) if bits else x


@lowers("attention")
def attention(
    c: Call,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    key: Value | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Value:
    bits = key and row_bits(c.b, key, q.shape[:3])
    weights = attention_weights(c, q, k, mask, is_causal, scale)
    return heads.mix_values(c.b, _dropped(c.b, weights, bits, p), v)


@lowers("attention_backward")
def attention_backward(
    c: Call,
    gradient: Value,
    y: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    key: Value | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> list[Value]:
    """Computes the weights again, for a block of queries at a time, so memory stays linear."""
    b = c.b
    gradient, y, q, k, v = map(c.wide, (gradient, y, q, k, v))
    (batch, count, length, size), bits = q.shape, key and row_bits(b, key, q.shape[:3])
    mask = mask and b.unsqueeze(mask, range(4 - mask.rank))
    most = dims.floordiv(_SCORES_AT_ONCE, dims.maximum(batch * count * k.shape[2], 1))
    blocks = dims.maximum(dims.ceildiv(length, dims.maximum(most, _FEWEST_QUERIES)), 1)
    height = dims.ceildiv(length, blocks)
    # The softmax takes a weighted mean off each row's gradient, which follows from its result.
    means = Formula(b, b.mul(gradient, y)).reduce("sum", 3).value

    def block(b: GraphBuilder, number: Size, totals: list[Value]) -> Turn:
        first = dims.minimum(number * height, length)
        rows = dims.minimum(height, length - first)
        b.facts.require(le(0, rows), "a block has rows")

        def own(x: Value) -> Value:
            return b.slice(x, 2, first, rows)

        def grouped(x: Value) -> Value:
            """Heads that share their keys count as one, with more rows."""
            return b.reshape(x, (*k.shape[:2], dims.floordiv(count, k.shape[1]) * rows, x.shape[3]))

        def summed(total: Value, left: Value, right: Value) -> Value:
            return b.add(b.matmul(b.moveaxis(grouped(left), 2, 3), grouped(own(right))), total)

        seen = mask and own(b.broadcast_to(mask, (*mask.shape[:2], length, mask.shape[3])))
        weights = attention_weights(replace(c, b=b), own(q), k, seen, is_causal, scale, first)
        of_weights = b.matmul(grouped(own(gradient)), b.moveaxis(v, 2, 3))
        own_bits = bits and own(bits)
        of_weights = _dropped(b, b.reshape(of_weights, weights.shape), own_bits, p)
        of_scores = b.mul(b.sub(of_weights, own(means)), weights)
        of_queries = b.reshape(b.matmul(grouped(of_scores), k), (batch, count, rows, size))
        updated = [
            summed(totals[0], of_scores, q),
            summed(totals[1], _dropped(b, weights, own_bits, p), gradient),
        ]
        return b.constant(True), updated, [b.pad(b.moveaxis(of_queries, 2, 0), 0, 0, height - rows)]

    of_k, of_v, stack = build_loop(b, blocks, [b.full(x.shape, 0, x.dtype) for x in (k, v)], block)
    every = b.reshape(stack, (stack.shape[0] * stack.shape[1], *stack.shape[2:]))
    factor = heads.usual_scale(b, q) if scale is None else scale
    of_q = b.moveaxis(b.slice(every, 0, 0, length), 0, 2)
    return [b.mul(of_q, factor), b.mul(of_k, factor), of_v]
