"""What whole models have: like layers, long masked attention, picked rows and coded weights."""

import numpy as np
from onnx import helper

from fuzz.families.attention import causal, repeat_heads
from fuzz.families.fast_paths import few
from fuzz.families.matmuls import epilogue, linear, with_features
from fuzz.sketch import require
from fuzz.steps import step, wander
from fuzz.tensors import FEEDS, FLOAT32, ONE, count, fixed


@step(2)
def like_layers(g, x):
    """The same choices again with other numbers, so that kernels are nearly, or quite, the same."""
    length, choices = g.pick(1, 2, 3), g.random.getstate()
    first = wander(g, x, length, keep_shape=True)
    source = g.tamed(first) if g.numbers.random() < 0.6 else x
    g.random.setstate(choices)
    return list(dict.fromkeys([wander(g, source, length, keep_shape=True), first]))


@step(2)
def layers_of_many_widths(g, x):
    """Kernels that differ only in their channel counts share code."""
    x, taps = with_features(g, x), g.pick(0, 0, 1, 3)
    require(x.dtype == FLOAT32 and count(x.shape[:-1]).max() <= 3000)
    require(not taps or (x.rank == 3 and min(x.shape[1])))
    widths = [g.pick(16, 24, 32, 48, 64, 96, 100, 128, 192) for _ in range(g.pick(2, 3, 4))]
    y = g.op("Transpose", x, perm=[0, 2, 1]) if taps else x
    for width in map(fixed, widths):
        if taps:
            filters = g.weights((width, y.shape[1], fixed(taps)), FLOAT32, 1 / y.shape[1][0])
            y = g.op("Conv", y, filters, pads=[taps // 2] * 2)
        else:
            y = linear(g, y, width)
        y = g.tamed(g.op("Add", g.op("Relu", y), y))
    return y


@step()
def long_attention(g, x):
    """Masks that hide whole blocks of keys at the end of a row, or nearly do."""
    batch = tuple(max(n, 1) for n in few(g, 2))
    rows, keys = few(g, 40), tuple(g.pick(1, 33, 64, 65, 130, 200, 1030) for _ in range(FEEDS))
    return long_attention_of(g, batch, rows, keys, g.pick(4, 16, 40))


def long_attention_of(g, batch, rows, keys, depth):
    heads, times, width = fixed(g.pick(1, 2)), g.pick(1, 2, 3), fixed(depth)
    q = g.input((batch, fixed(heads[0] * times), rows, width), FLOAT32)
    k, v = (repeat_heads(g, g.input((batch, heads, keys, width), FLOAT32), times) for _ in "kv")
    scores = g.op("Mul", g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2])), 0.125)
    keep = g.fed(
        (np.arange(n) < g.numbers.integers(0, n + 1, (b, 1, 1, 1))) ^ (g.numbers.random(n) < 0.004)
        for b, n in zip(batch, keys, strict=True)
    )
    keep = g.op("And", keep, causal(g, scores)) if g.chance(0.5) else keep
    lowest = g.constant(g.pick(-np.inf, np.finfo(FLOAT32).min, -1e31, -4), FLOAT32)
    if g.chance(0.4):
        scores = g.op("Where", keep, scores, lowest)
    else:
        scores = g.op("Add", scores, g.op("Where", keep, g.constant(0, FLOAT32), lowest))
    weights = g.op("Softmax", scores, axis=3)
    weights = g.op("Where", g.op("IsNaN", weights), g.constant(0, FLOAT32), weights)
    return g.op("MatMul", weights, v)


@step(2)
def picked_rows(g, x):
    """Only some rows of a product, and of what follows it, are used."""
    require(x.dtype == FLOAT32 and x.rank >= 2)
    y = wander(
        g, g.tamed(linear(g, with_features(g, x), fixed(g.pick(5, 16, 33)))), g.pick(0, 1, 2)
    )
    axis = g.random.randrange(y.rank)
    if min(y.shape[axis]) and g.chance(0.5):
        return g.op("Gather", y, g.constant(g.pick(0, -1, [0], [-1])), axis=axis)
    start, end = g.pick((0, 1), (-1, 2**31), (1, 3), (-3, -1))
    return g.op("Slice", y, starts=[start], ends=[end], axes=[axis])


@step()
def chosen_weights(g, x):
    """Only a run can tell which of several constant matrices is multiplied by."""
    x, choices = with_features(g, x), g.pick(2, 3)
    shape = (fixed(choices), x.shape[-1], fixed(g.pick(5, 16, 33)))
    stack = g.weights(shape, x.dtype, x.shape[-1][0] ** -0.5)
    choice = g.indices((ONE,), fixed(choices), negative=False)
    if g.chance(0.3):
        return g.op("MatMul", x, g.op("Gather", stack, g.scalar(choice)))
    one = g.op("Slice", stack, starts=choice, ends=g.op("Add", choice, 1), axes=[0])
    return epilogue(g, g.op("MatMul", x, g.op("Squeeze", one, axes=[0])))


@step(2)
def coded_weights(g, x):
    """A single column is no product of panels, so its codes are decoded in a loop nest."""
    bits, block = g.pick(2, 4, 8), g.pick(16, 32, 128)
    columns, depth = g.pick(1, 1, 7, 16, 50, 64, 130), g.pick(block, 3 * block, 40, 1100)
    depth = 1100 if columns == 1 else depth  # fewer would be decoded while compiling
    blocks, gain = -(-depth // block), 2 ** (1 - bits) / depth**0.5

    def packed(*shape):
        size = (*shape[:-1], -(-shape[-1] * bits // 8))
        return g.constant(g.numbers.integers(0, 256, size), np.uint8)

    operands = [
        g.input((tuple(max(n, 1) for n in few(g, 9)), fixed(depth)), FLOAT32),
        packed(columns, blocks, block),
        g.constant(g.numbers.random((columns, blocks)) * gain, FLOAT32),
        *([packed(columns, blocks)] if g.chance(0.5) else []),
    ]
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    names = [each.name for each in operands], [g.name("t")]
    (y,) = g.evaluate(helper.make_node("MatMulNBits", *names, domain="com.microsoft", **sizes))
    return epilogue(g, y)
