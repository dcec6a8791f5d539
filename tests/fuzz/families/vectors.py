"""Windows and copies whose vectors run along one axis or another, at every kind of edge."""

import numpy as np

from fuzz.families.layers import convolved, per_channel, pooled, window
from fuzz.families.matmuls import epilogue
from fuzz.steps import step
from fuzz.tensors import FEEDS, FLOAT32, fixed

_SIDES = (1, 2, 3, 4, 5, 7, 15, 16, 17, 33, 64, 67)


def picture(g, channels, rank=2):
    batch = tuple(g.pick(1, 1, 2) for _ in range(FEEDS))
    sides = [tuple(g.pick(*_SIDES) for _ in range(FEEDS)) for _ in range(rank)]
    sides = [fixed(side[0]) if g.chance(0.2) else side for side in sides]
    return g.input((batch, fixed(channels), *sides), FLOAT32)


def mixed(g, x, channels):
    """A 1x1 convolution, next to which a tensor is channels-last."""
    shape = (fixed(channels), x.shape[1], *[fixed(1)] * (x.rank - 2))
    return g.op("Conv", x, g.weights(shape, FLOAT32, x.shape[1][0] ** -0.5))


@step(3)
def window_in_either_layout(g, x):
    groups, inputs = g.pick((3, 1), (16, 1), (24, 1), (64, 1), (8, 2), (19, 3), (16, 4))
    rank, channels = g.pick(1, 2, 2), groups * inputs
    y = mixed(g, picture(g, 3, rank), channels) if g.chance(0.6) else picture(g, channels, rank)
    if g.chance(0.25):
        y = pooled(g, y)
    else:
        options, outputs = window(g, y), groups * g.pick(1, inputs, inputs, 2)
        shape = (outputs, inputs, *options["kernel_shape"])
        weights = g.weights(tuple(map(fixed, shape)), FLOAT32, np.prod(shape[1:]) ** -0.5)
        y = epilogue(g, g.op("Conv", y, weights, group=groups, **options))
    return mixed(g, y, g.pick(1, 5, 40)) if g.chance(0.5) else y


@step()
def joined_branches(g, x):
    """A feature pyramid: branches that are scaled up, joined and convolved."""
    low, width = picture(g, 4), g.pick(4, 12, 16)
    shape = (fixed(4), fixed(width), fixed(2), fixed(2))
    grown = g.op("ConvTranspose", low, g.weights(shape, FLOAT32, 0.5), strides=[2, 2])
    grown = g.op("Relu", g.op("Add", grown, g.reshape(per_channel(g, grown), -1, 1, 1)))
    branch = mixed(g, low, g.pick(width, 3))
    if g.opset >= 13:
        branch = g.op("Resize", branch, scales=g.constant([1, 1, 2, 2], FLOAT32))
        grown = g.op("Concat", grown, branch, axis=1) if g.chance(0.7) else grown
    return convolved(g, grown)


@step(2)
def lone_convolution(g, x):
    """From a channels-first input to such an output, it may have its operands swapped."""
    channels, outputs, rank = g.pick(1, 2, 5), g.pick(5, 40, 70), g.pick(1, 2)
    y, size = picture(g, channels, rank), g.pick(1, 1, 2)
    if g.chance(0.3):
        weights = g.weights(tuple(map(fixed, (channels, outputs, *[size] * rank))), FLOAT32, 0.5)
        return g.op("ConvTranspose", y, weights, strides=[size] * rank)
    weights = g.weights(tuple(map(fixed, (outputs, channels, *[size] * rank))), FLOAT32, 0.5)
    options = {"strides": [g.pick(1, size)] * rank, "pads": [size - 1] * 2 * rank}
    return epilogue(g, g.op("Conv", y, weights, g.weights((fixed(outputs),), FLOAT32), **options))


@step(2)
def permuted_copy(g, x):
    """Long axes are transposed in tiles, and short ones are interleaved."""
    dtype = np.dtype(g.pick(np.float32, np.float32, np.float16, np.uint8, np.int64))
    shape = list(picture(g, g.pick(2, 3, 4, 7, 12, 40)).shape)
    order = g.pick((0, 2, 3, 1), (0, 1, 3, 2), (0, 3, 1, 2), (3, 2, 1, 0))
    y = g.op("Transpose", g.input(tuple(shape), dtype), perm=list(order))
    if dtype == FLOAT32 and g.chance(0.5):
        y = g.op("Add", y, g.input(g.broadcastable(y.shape), dtype))
    return y


@step(2)
def short_rows(g, x):
    """Points, colours and a few classes: the vectors run across the rows."""
    width = g.pick(2, 3, 3, 4, 5, 6, 8, 9)
    batch, _, length = picture(g, 1, rank=1).shape
    y = g.input((batch, length, fixed(width)), FLOAT32)
    for _ in range(g.pick(1, 2)):
        match g.random.randrange(4):
            case 0:
                y = g.op(g.pick("Softmax", "LogSoftmax"), y, axis=2)
            case 1:
                y = g.op("LpNormalization", y, p=g.pick(1, 2))
            case 2:
                y = g.op("CumSum", y, g.constant(2, np.int64), reverse=g.pick(0, 1))
            case 3:
                y = g.op("MatMul", y, g.weights((y.shape[2], fixed(g.pick(2, 3, 4))), FLOAT32, 0.5))
    return y
