"""Convolutions, pooling, resampling, norms, quantisation and recurrent layers."""

import numpy as np

from fuzz.families.matmuls import epilogue
from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FLOAT32, count, fixed, is_fixed

CHANNELS = (1, 2, 3, 4, 6, 8, 15, 16, 17, 32, 48)


def image(g, x, least=1, spatial=(1, 2, 2, 2, 3)):
    """`x` if it can be an image with sides of at least `least`, and otherwise a new input."""
    require(x.dtype == FLOAT32)
    has_channels = x.rank - 2 in spatial and is_fixed(x.shape[1]) and 0 < x.shape[1][0] <= 130
    if has_channels and min(x.shape[0]) > 0 and min(map(min, x.shape[2:])) >= least:
        return x
    require(g.chance(0.6))
    shape = [tuple(g.pick(1, 1, 2, 3) for _ in x.values), fixed(g.pick(*CHANNELS))]
    for _ in range(g.pick(*spatial)):
        shape.append(tuple(max(size, least) for size in g.dim(shape)))
    return g.input(tuple(shape), FLOAT32)


def window(g, x, dilates=True):
    """Attributes of a window that fits `x` in every feed."""
    kernel, dilations, before, after = [], [], [], []
    for dim in x.shape[2:]:
        size, dilation = g.pick(1, 2, 3, 3, 5), g.pick(1, 1, 1, 2) if dilates else 1
        low, high = (g.pick(0, size // 2, size // 2, size - 1) for _ in range(2))
        if (size - 1) * dilation >= min(dim) + low + high:
            dilation, low, high = 1, size // 2, size // 2
        for values, value in zip(
            (kernel, dilations, before, after), (size, dilation, low, high), strict=True
        ):
            values.append(value)
    return {
        "kernel_shape": kernel,
        "strides": [g.pick(1, 1, 2, 3) for _ in kernel],
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": before + after,
    }


def filters(g, x, kernel, transposed=False):
    """Weights, bias and the number of groups."""
    channels = x.shape[1][0]
    groups = g.pick(1, 1, channels, g.pick(*(n for n in range(1, 5) if channels % n == 0)))
    outputs = g.pick(1, 1, 2) if groups == channels > 1 else g.pick(*CHANNELS)
    shape = (channels, outputs) if transposed else (outputs * groups, channels // groups)
    gain = (channels // groups * np.prod(kernel)) ** -0.5
    weights = g.weights(tuple(map(fixed, (*shape, *kernel))), x.dtype, gain)
    require((count(x.shape) * outputs * np.prod(kernel)).max() < 10**8)
    return (
        weights,
        g.weights((fixed(outputs * groups),), x.dtype) if g.chance(0.7) else None,
        groups,
    )


def same_padding(g):
    return {"pads": None, "auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")}


def convolved(g, x):
    options = window(g, x)
    # No stride is 3 above its kernel, from where on onnxruntime crops the input.
    if not options["dilations"] and g.chance(0.2):
        options |= same_padding(g)
    weights, bias, groups = filters(g, x, options["kernel_shape"])
    return g.op("Conv", x, weights, bias, group=groups, **options)


def per_channel(g, x):
    return g.weights(x.shape[1:2], x.dtype)


@step(4)
def convolutions(g, x):
    y = image(g, x)
    for _ in range(g.pick(1, 1, 2, 3)):
        y = convolved(g, g.tamed(y))
        if g.chance(0.25):
            scale, bias, mean, variance = (per_channel(g, y) for _ in range(4))
            y = g.op("BatchNormalization", y, scale, bias, mean, g.positive(variance))
        y = epilogue(g, y)
        y = pooled(g, y) if g.chance(0.2) else y
    return y


@step(2)
def residual_block(g, x):
    """Two branches, joined as in ResNet, DenseNet or a squeeze-and-excitation block."""
    x, size = image(g, x), g.pick(1, 3, 3)
    rank = x.rank - 2
    shape = (x.shape[1], x.shape[1], *[fixed(size)] * rank)
    weights = g.weights(shape, x.dtype, count(shape[1:])[0] ** -0.5)
    y = g.op("Conv", x, weights, per_channel(g, x), pads=[size // 2] * 2 * rank)
    match g.random.randrange(3):
        case 0:
            return g.op("Relu", g.op("Add", y, x))
        case 1:
            return convolved(g, g.op("Concat", x, g.op("Relu", y), axis=1))
    return g.op("Mul", x, g.op("Sigmoid", g.op("GlobalAveragePool", y)))


@step(2)
def transposed_convolution(g, x):
    x = image(g, x)
    options = window(g, x)
    options["pads"] = [
        min(pad, (size - 1) // 2)
        for pad, size in zip(options["pads"], options["kernel_shape"] * 2, strict=True)
    ]
    options["output_padding"] = [g.random.randrange(stride) for stride in options["strides"]]
    covers = all(np.greater_equal(options["kernel_shape"], options["strides"]))
    if covers and g.chance(0.2):  # otherwise onnxruntime's result is shorter than specified
        options |= same_padding(g)
    weights, bias, groups = filters(g, x, options["kernel_shape"], transposed=True)
    return epilogue(g, g.op("ConvTranspose", x, weights, bias, group=groups, **options))


def pool_window(g, x):
    """Some are larger than the input. Those that are far too large, onnxruntime refuses."""
    options = window(g, x, dilates=False)
    if g.chance(0.3):
        sizes = [g.pick(2, 2, 3) for _ in options["strides"]]
        options |= {"kernel_shape": sizes, "strides": [g.pick(2, n) for n in sizes], "pads": None}
    return options


def pooled(g, x):
    options = pool_window(g, x) | {"ceil_mode": g.pick(None, 1)}
    if g.chance(0.5):
        return g.op("MaxPool", x, **options)
    return g.op("AveragePool", x, count_include_pad=g.pick(0, 1), **options)


@step(2)
def pooling(g, x):
    x = image(g, x)
    if x.exact and g.chance(0.2):
        return g.ops(2, "MaxPool", x, **pool_window(g, x))
    return pooled(g, x) if g.chance(0.8) else g.op(g.pick("GlobalMaxPool", "GlobalAveragePool"), x)


@step(2)
def resize(g, x):
    """The scales are powers of two or whole, so that no coordinate is near a tie by rounding."""
    require(g.opset >= 13)
    x = image(g, x, least=2, spatial=(2,))
    mode = g.pick("nearest", "nearest", "linear")
    options = {
        "mode": mode,
        "coordinate_transformation_mode": g.pick("half_pixel", "asymmetric", "pytorch_half_pixel"),
        "nearest_mode": g.pick("floor", "round_prefer_floor"),
    }
    if g.chance(0.3):
        sides = (g.op("Mul", g.size(x, axis), 2) for axis in (2, 3))
        return g.op("Resize", x, sizes=g.vector(g.size(x, 0), g.size(x, 1), *sides), **options)
    scales = [1, 1, g.pick(0.5, 2), g.pick(0.5, 1, 2, 3 if mode == "nearest" else 4)]
    return g.op("Resize", x, scales=g.constant(scales, FLOAT32), **options)


@step()
def grid_sample(g, x):
    x = image(g, x, least=2, spatial=(2,))
    require(max(x.shape[2] + x.shape[3]) <= 65)  # a coordinate's error grows with the side
    grid = g.input((x.shape[0], *g.shape(2, x.shape[:2]), fixed(2)), FLOAT32)
    padding = g.pick("zeros", "border", "reflection")
    return g.op("GridSample", x, grid, padding_mode=padding, align_corners=g.pick(0, 1))


@step()
def channel_norm(g, x):
    """A large epsilon keeps the norm of a nearly constant channel from amplifying errors."""
    x = image(g, x)
    operands = x, per_channel(g, x), per_channel(g, x)
    if g.opset >= 21 and g.chance(0.5):
        groups = g.pick(*(n for n in range(1, 5) if x.shape[1][0] % n == 0))
        return g.op("GroupNormalization", *operands, num_groups=groups, epsilon=0.5)
    return g.op("InstanceNormalization", *operands, epsilon=0.5)


@step()
def quantized(g, x):
    require(x.dtype == FLOAT32 and x.exact and x.is_ordinary)
    scale, zero = g.constant(g.pick(0.25, 2**-6), FLOAT32), g.constant(g.pick(0, 100), np.uint8)
    steps = g.op("QuantizeLinear", x, scale, zero)
    if x.rank < 2 or not min(x.shape[-1]) or g.chance(0.4):
        return g.op("DequantizeLinear", steps, scale, zero)
    weights = g.weights((x.shape[-1], g.fixed_dim(x.shape[:-1])), np.dtype(np.uint8))
    sums = g.op("MatMulInteger", steps, weights, zero, g.constant(5, np.uint8))
    return g.op("Mul", g.cast(sums, FLOAT32), 2**-10)


@step()
def recurrent_layer(g, x):
    require(x.dtype == FLOAT32 and x.rank == 3 and count(x.shape).all() and is_fixed(x.shape[2]))
    op_type, gates = g.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, hidden = g.pick("forward", "reverse", "bidirectional"), g.pick(1, 5, 16, 17, 110)
    outer = fixed(1 + (direction == "bidirectional")), fixed(gates * hidden)
    weights = g.weights((*outer, x.shape[2]), FLOAT32, x.shape[2][0] ** -0.5)
    recurrence = g.weights((*outer, fixed(hidden)), FLOAT32, 0.3 * hidden**-0.5)  # forgets errors
    return g.ops(2, op_type, x, weights, recurrence, hidden_size=hidden, direction=direction)
