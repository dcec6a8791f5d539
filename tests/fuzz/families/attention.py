"""Attention as exporters write it, and graphs that only look like it."""

import numpy as np

from fuzz.families.elementwise import either_order
from fuzz.families.matmuls import linear, with_features
from fuzz.sketch import require
from fuzz.steps import step, wander
from fuzz.tensors import BOOL, FLOAT32, ONE, count, fixed

_NEAR_MISSES = ("axis", "squashed", "returned", "reweighted", "log", "folded", "before", "after")
_HEAD_WIDTHS = (1, 3, 4, 8, 15, 16, 17, 24, 32, 33, 64, 80)


def split_heads(g, x, heads, order=(0, 2, 1, 3)):
    width = x.shape[-1][0] // heads
    y = g.reshape(x, g.size(x, 0), g.size(x, 1), heads, width)
    return g.op("Transpose", y, perm=list(order))


def repeat_heads(g, x, times):
    """Grouped-query attention gives each key head to several query heads."""
    if times == 1:
        return x
    batch, length, heads, width = g.size(x, 0), g.size(x, 2), x.shape[1][0], x.shape[3][0]
    y = g.op("Unsqueeze", x, axes=[2])
    y = g.op("Expand", y, g.vector(batch, heads, times, length, width))
    return g.reshape(y, batch, heads * times, length, width)


def causal(g, scores):
    rows, columns = (g.scalar(g.size(scores, axis)) for axis in (-2, -1))
    row = g.op("Range", g.op("Sub", columns, rows), columns, 1)
    column = g.op("Range", 0, columns, 1)
    return g.op("Not", g.op("Less", g.op("Unsqueeze", row, axes=[1]), column))


def masked(g, scores):
    style = g.random.randrange(6)
    if style == 0:
        return scores
    if style == 1:
        return g.op("Add", scores, g.input(g.broadcastable(scores.shape), FLOAT32))
    padding = (scores.shape[0], *[ONE] * (scores.rank - 2), scores.shape[-1])
    if g.chance(0.3):
        keep = causal(g, scores)
    else:
        keep = g.input(g.pick(padding, g.broadcastable(scores.shape)), BOOL)
    lowest = g.constant(g.pick(-np.inf, np.finfo(FLOAT32).min, -1e9), FLOAT32)
    if style == 2:
        return g.op("Where", keep, scores, lowest)
    bias = g.op("Where", keep, g.constant(0, FLOAT32), lowest)
    return g.op("Add", *either_order(g, scores, bias))


def attend(g, q, keys, v):
    """`keys` is already transposed. The results after the first are a near miss's by-products."""
    require(count((*q.shape[:-1], keys.shape[-1])).max() <= 400_000)
    miss = g.pick(*_NEAR_MISSES) if g.chance(0.4) else None
    factor, style = q.shape[-1][0] ** -0.5 / 2, g.random.randrange(4)
    if style == 0:
        q, keys = g.op("Mul", q, factor**0.5), g.op("Mul", keys, factor**0.5)
    elif style == 1:
        q = g.op("Mul", q, factor)
    scores = g.op("MatMul", q, keys)
    if style >= 2:
        scores = g.op("Mul", scores, factor) if style == 2 else g.op("Div", scores, 1 / factor)
    if miss == "before":
        scores = g.tamed(wander(g, scores, 2, keep_shape=True))
    require(scores.peaks.max() < 30)  # beside -1e9, a larger score would round up or down
    if miss == "squashed":
        scores = g.op("Mul", g.op("Tanh", scores), 3)
    axis = g.spelled(-2 if miss == "axis" else -1, scores.rank)
    if miss == "log":
        weights = g.op("LogSoftmax", scores, axis=axis)
    elif miss == "folded":
        rows = g.reshape(masked(g, scores), -1, g.size(scores, -1))
        weights = g.reshape(g.op("Softmax", rows, axis=1), g.op("Shape", scores))
    else:
        weights = g.op("Softmax", masked(g, scores), axis=axis)
    if g.chance(0.4):
        weights = g.op("Where", g.op("IsNaN", weights), g.constant(0, FLOAT32), weights)
    if miss == "after" and weights.is_ordinary:
        weights = g.tamed(wander(g, weights, 2, keep_shape=True))
    if miss == "reweighted":
        weights = g.op("Mul", weights, g.input(g.broadcastable(weights.shape), FLOAT32))
    return [g.op("MatMul", weights, v), *[weights] * (miss == "returned")]


def sequence(g, x):
    require(x.dtype == FLOAT32)
    if x.rank == 3 and x.shape[1] != ONE and max(x.shape[1]) <= 260:
        return with_features(g, x)
    length = g.free_dim((fixed(400),))
    return g.input((g.free_dim((length, fixed(200))), length, fixed(g.pick(8, 24, 33))), FLOAT32)


@step(2.5)
def attention_block(g, x):
    """Projections, heads, an optional cache of past keys, and the way back."""
    x = sequence(g, x)
    groups, times, width = g.pick(1, 2, 3), g.pick(1, 1, 1, 2, 3), g.pick(*_HEAD_WIDTHS)
    q = split_heads(g, linear(g, x, fixed(groups * times * width)), groups * times)
    k, v = (linear(g, x, fixed(groups * width)) for _ in range(2))
    v, caches = split_heads(g, v, groups), []
    if times == 1 and g.chance(0.4):
        keys = split_heads(g, k, groups, (0, 2, 3, 1))
    else:
        k = split_heads(g, k, groups)
        if g.chance(0.4):
            past = (*k.shape[:2], g.free_dim((*k.shape[:2], fixed(64))), k.shape[3])
            k, v = caches = [g.op("Concat", g.input(past, FLOAT32), y, axis=2) for y in (k, v)]
        keys = g.op("Transpose", repeat_heads(g, k, times), perm=[0, 1, 3, 2])
        v = repeat_heads(g, v, times)
    y, *others = attend(g, q, keys, v)
    y = g.op("Transpose", y, perm=[0, 2, 1, 3])
    y = g.reshape(y, g.size(x, 0), g.size(x, 1), groups * times * width)
    if y.is_ordinary and g.chance(0.5):
        y = g.op("Add", linear(g, y, x.shape[-1]), x)
    return [y, *others, *caches]


def padding_mask(g, batch, length):
    """Padded on either side, or with holes. Some sequences are all padding."""
    style = g.pick("right", "right", "left", "holes")

    def draw(rows, columns):
        kept = np.arange(columns) < g.numbers.integers(0, columns + 2, (rows, 1))
        return {"right": kept, "left": kept[:, ::-1].copy(), "holes": g.draw(kept.shape, BOOL)}[
            style
        ]

    return g.fed(map(draw, batch, length))


def encoder_layer(g, x, keep, lowest, is_causal):
    groups, times, width = g.pick(1, 2), g.pick(1, 1, 2), g.pick(4, 8, 16, 17)
    q = split_heads(g, linear(g, x, fixed(groups * times * width)), groups * times)
    k, v = (split_heads(g, linear(g, x, fixed(groups * width)), groups) for _ in range(2))
    k, v = (repeat_heads(g, y, times) for y in (k, v))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = g.op("Mul", scores, width**-0.5 / 4)
    require(scores.peaks.max() < 30)
    keep = g.op("And", keep, causal(g, scores)) if is_causal else keep
    if g.chance(0.3):
        scores = g.op("Where", keep, scores, lowest)
    else:
        scores = g.op("Add", scores, g.op("Where", keep, g.constant(0, FLOAT32), lowest))
    weights = g.op("Softmax", scores, axis=3)
    weights = g.op("Where", g.op("IsNaN", weights), g.constant(0, FLOAT32), weights)
    y = g.op("Transpose", g.op("MatMul", weights, v), perm=[0, 2, 1, 3])
    y = g.reshape(y, g.size(x, 0), g.size(x, 1), groups * times * width)
    y = g.tamed(g.op("Add", linear(g, y, x.shape[-1]), x), 4)
    return g.tamed(wander(g, y, 1, keep_shape=True), 4) if g.chance(0.3) else y


@step(2.5)
def padded_encoder(g, x):
    """Masked layers, and a head that reads some rows alone."""
    x = g.tamed(sequence(g, x), 4)
    require(count((x.shape[0], x.shape[1], x.shape[1])).max() <= 100_000)
    mask = padding_mask(g, *x.shape[:2])
    keep, is_causal = g.op("Unsqueeze", mask, axes=[1, 2]), g.chance(0.3)
    lowest = g.constant(g.pick(-np.inf, *[np.finfo(FLOAT32).min] * 3, -1e9), FLOAT32)
    for _ in range(g.pick(1, 2, 2)):
        x = encoder_layer(g, x, keep, lowest, is_causal)
    column = g.op("Unsqueeze", mask, axes=[2])
    heads = [
        lambda: g.op("Gather", x, g.constant(g.pick(0, -1)), axis=1),
        lambda: g.op("Gather", x, g.indices((fixed(2),), x.shape[1]), axis=1),
        lambda: g.op("GatherND", x, g.indices((x.shape[0], ONE), x.shape[1]), batch_dims=1),
        lambda: g.op("ReduceSum", g.op("Mul", x, g.cast(column, FLOAT32)), axes=[1]),
        lambda: g.op("Where", column, x, g.constant(-2, FLOAT32)),
        lambda: g.op("Where", g.input(column.shape, BOOL), g.constant(1, FLOAT32), x),
    ]
    return [head() for head in g.random.sample(heads, g.pick(1, 1, 2))]


@step(2.5)
def bare_attention(g, x):
    """Any rank, with keys and values that may be broadcast over the batch."""
    require(x.dtype == FLOAT32 and x.rank >= 2)
    q = with_features(g, x) if g.chance(0.8) else x
    require(min(q.shape[-1]))
    batch = q.shape[:-2] if g.chance(0.7) else g.broadcastable(q.shape[:-2])
    length = g.dim((*q.shape[:-2], max(q.shape[-2:], key=max)))
    k = g.tamed(g.operand((*batch, length, q.shape[-1]), FLOAT32))
    width = q.shape[-1] if g.chance(0.6) else g.dim((*batch, length))
    v = g.operand((*batch, length, width), FLOAT32)
    keys = g.op("Transpose", k, perm=[*range(k.rank - 2), k.rank - 1, k.rank - 2])
    return attend(g, q, keys, v)


@step(2)
def attention_operator(g, x):
    require(g.opset >= 23)
    x = sequence(g, x)
    require(count(x.shape).all())
    groups, times, width = g.pick(1, 2), g.pick(1, 1, 3), g.pick(*_HEAD_WIDTHS)
    q, k, v = (g.tamed(linear(g, x, fixed(n * groups * width)), 4) for n in (times, 1, 1))
    mask = g.input((x.shape[1], x.shape[1]), FLOAT32) if g.chance(0.5) else None
    options = {"is_causal": g.pick(0, 1), "scale": g.pick(None, 0.1)}
    if g.chance(0.5):
        heads = {"q_num_heads": groups * times, "kv_num_heads": groups}
        return g.op("Attention", q, k, v, mask, **heads, **options)
    q, k, v = (
        split_heads(g, q, groups * times),
        split_heads(g, k, groups),
        split_heads(g, v, groups),
    )
    return g.op("Attention", q, k, v, mask, **options)
