"""Networks of bytes, between QuantizeLinear and DequantizeLinear or as QLinear operators.

Scales are powers of two and sums are short, so floats round nothing, and every byte must agree.
"""

from typing import NamedTuple

import numpy as np

from fuzz.families.fast_paths import any_bytes
from fuzz.families.layers import CHANNELS, window
from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FLOAT32, INT32, Tensor, count, fixed

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_MOST_TERMS = 600


class Bytes(NamedTuple):
    q: Tensor
    scale: Tensor
    zero: Tensor


def zero_point(g, dtype):
    if g.chance(0.15):
        return any_bytes(g, (), dtype, constant=False)
    limits = np.iinfo(dtype)
    return g.constant(g.pick(0, limits.min, g.random.randint(limits.min, limits.max)), dtype)


def fed_bytes(g, shape):
    dtype = g.pick(*_BYTES)
    scale = g.constant(g.pick(0.5, 2**-4), FLOAT32)
    return Bytes(any_bytes(g, shape, dtype, False), scale, zero_point(g, dtype))


def weight_bytes(g, shape, axis, symmetric=False):
    """They have 7 bits, since onnxruntime saturates larger products on CPUs without VNNI."""
    dtype, each = g.pick(*_BYTES), shape[axis : axis + 1] if g.chance(0.6) else ()
    middle = 128 * (dtype == np.uint8)
    zeros = np.full(each, middle) + (
        0 if symmetric or g.chance(0.6) else g.numbers.integers(-9, 9, each)
    )
    return Bytes(
        g.constant(g.numbers.integers(-63, 64, shape) + middle, dtype),
        g.constant(2.0 ** -g.numbers.integers(6, 9, each), FLOAT32),
        g.constant(zeros, dtype),
    )


def real(g, x, axis=None):
    return g.op("DequantizeLinear", *x, axis=axis if x.scale.rank else None)


def fitting_scale(g, y):
    """Some of `y` saturates."""
    return g.constant(2.0 ** np.round(np.log2(max(y.peaks.max(), 1) / 128)), FLOAT32)


def rounded(g, y, like=None):
    scale, zero = like[1:] if like else (fitting_scale(g, y), zero_point(g, g.pick(*_BYTES)))
    return Bytes(g.op("QuantizeLinear", y, scale, zero), scale, zero)


def activated(g, y):
    if g.chance(0.2):
        return g.op("Clip", y, -1, 6)
    return g.op("Relu", y) if g.chance(0.3) else y


def convolved(g, x):
    options, channels = window(g, x.q), x.q.shape[1][0]
    groups = g.pick(1, 1, 1, channels, g.pick(*(n for n in range(1, 5) if channels % n == 0)))
    outputs = groups * (g.pick(1, 1, 2) if groups == channels > 1 else g.pick(*CHANNELS, 70))
    shape = outputs, channels // groups, *options["kernel_shape"]
    require(np.prod(shape[1:]) <= _MOST_TERMS and count(x.q.shape).max() * outputs < 10**6)
    style = g.pick("qdq", "qdq", "qdq", "qlinear", "integer", "transposed")
    if style == "transposed":
        require(not any(options["pads"]) and outputs <= 70)
        w = weight_bytes(g, (channels, outputs // groups, *shape[2:]), 1)
        return rounded(g, g.op("ConvTranspose", real(g, x), real(g, w, 1), group=groups, **options))
    w = weight_bytes(g, shape, 0, symmetric=style == "qlinear")
    if style == "integer":
        require((x.q.dtype, w.q.dtype) != (np.int8, np.uint8))  # these too saturate without VNNI
        sums = g.op("ConvInteger", x.q, w.q, x.zero, w.zero, group=groups, **options)
        return rounded(g, g.cast(sums, FLOAT32))
    bias = g.numbers.integers(-999, 999, outputs)
    shift = g.constant(bias * x.scale.values[0] * w.scale.values[0], FLOAT32)
    y = g.op("Conv", real(g, x), real(g, w, 0), shift, group=groups, **options)
    if style == "qdq":
        return rounded(g, activated(g, y))
    after = fitting_scale(g, y), zero_point(g, x.q.dtype)
    operands = *x, *w, *after, g.constant(bias, INT32)
    return Bytes(g.op("QLinearConv", *operands, group=groups, **options), *after)


def pooled(g, x):
    y = g.op("MaxPool", activated(g, real(g, x)), **window(g, x.q, dilates=False))
    return rounded(g, y, x if g.chance(0.8) else None)


def joined(g, x):
    other = rounded(g, g.op("Neg", real(g, x)), x if g.chance(0.7) else None)
    return rounded(g, g.op("Concat", real(g, x), real(g, other), axis=1), x)


def multiplied(g, x):
    depth = x.q.shape[-1]
    require(max(depth) <= _MOST_TERMS)
    if len(set(depth)) > 1 or g.chance(0.2):
        right = real(g, fed_bytes(g, (depth, g.dim((depth,)))))
        require(max(depth) <= 250)
    elif g.chance(0.5):
        right = real(g, weight_bytes(g, (depth[0], g.pick(*CHANNELS, 70)), 1), 1)
    else:
        right = g.op("Transpose", real(g, weight_bytes(g, (g.pick(*CHANNELS), depth[0]), 0), 0))
    return rounded(g, activated(g, g.op("MatMul", real(g, x), right)))


def with_shortcuts(g, x, *layers):
    seen = [x]
    for _ in range(g.pick(1, 2, 3, 4)):
        x = g.pick(*layers)(g, x)
        earlier = [each for each in seen if each.q.shape == x.q.shape]
        if earlier and g.chance(0.7):
            x = rounded(g, g.op("Add", real(g, x), real(g, g.pick(*earlier))))
        seen.append(x)
    return x.q if g.chance(0.5) else real(g, x)


@step(3)
def quantized_convolutions(g, x):
    require(g.opset >= 13)
    shape = [tuple(g.pick(1, 1, 2, 3) for _ in x.values), fixed(g.pick(*CHANNELS, 64))]
    for _ in range(g.pick(1, 2, 2, 2)):
        shape.append(tuple(max(size, 1) for size in g.dim(shape)))
    layers = convolved, convolved, convolved, convolved, pooled, joined
    return with_shortcuts(g, fed_bytes(g, tuple(shape)), *layers)


@step()
def quantized_matmuls(g, x):
    require(g.opset >= 13)
    depth = fixed(g.pick(*CHANNELS, 70, 131))
    return with_shortcuts(g, fed_bytes(g, (*g.shape(g.pick(1, 2), (depth,)), depth)), multiplied)
