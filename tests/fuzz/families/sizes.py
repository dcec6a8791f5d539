"""Arithmetic on sizes, and the operators that take sizes as tensors."""

import numpy as np
from onnx import numpy_helper

from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FEEDS, FLOAT32, INT32, INT64, count


def some_size(g, x):
    y = g.pick(x, x, *(y for y in g.pool if y.rank))
    return g.size(y, g.axis(y.rank))


def expression(g, x, depth=2):
    """A vector of one integer, of either sign, computed from sizes."""
    if depth == 0 or g.chance(0.2):
        if g.chance(0.1):  # known only at run time
            return g.fed([g.random.randint(-3, 9)] for _ in range(FEEDS))
        return some_size(g, x)
    a = expression(g, x, depth - 1)
    match g.random.randrange(9):
        case 0 | 1:
            return g.op(g.pick("Add", "Sub", "Mul"), a, g.pick(1, 2, 3, -1, -2, 7))
        case 2:
            return g.op("Div", a, g.pick(2, 3, 4, -2))
        case 3:
            return g.op("Mod", a, g.pick(2, 3, 8, -3), fmod=g.pick(0, 0, 1))
        case 4:
            return g.op(g.pick("Min", "Max"), a, g.pick(0, 1, 4, 16, expression(g, x, 0)))
        case 5:  # one IEEE operation rounds alike everywhere, so Floor and Ceil may follow it
            real = g.op(g.pick("Mul", "Div"), g.cast(a, FLOAT32), g.pick(0.5, 2, 3, 0.3, 0.7, 1.1))
            rounded = g.op(g.pick("Floor", "Ceil", "Round", "Identity"), real)
            return g.cast(rounded, INT64)
        case 6:
            b = expression(g, x, 0)
            return g.op("Where", g.op(g.pick("Less", "Equal", "Greater"), a, g.pick(b, 1, 4)), b, a)
        case 7:
            return g.cast(g.op(g.pick("Neg", "Abs"), g.cast(a, g.pick(INT32, INT64))), INT64)
    return g.op(g.pick("Add", "Sub"), a, expression(g, x, depth - 1))


def length(g, x, most):
    size = expression(g, x)
    size = g.op("Abs", size) if min(map(np.min, size.values)) < 0 else size
    return size if size.peaks.max() <= most else g.op("Mod", size, g.pick(3, most + 1))


@step()
def size_as_data(g, x):
    require(x.rank)
    match g.random.randrange(4):
        case 0:
            return g.op("Size", x)
        case 1:
            return g.op(g.pick("ReduceProd", "ReduceSum", "ReduceMax"), g.op("Shape", x))
        case 2:
            return g.vector(expression(g, x, 3), 5, g.op("Shape", x))
    require(x.is_number)
    return g.op(g.pick("Add", "Mul"), x, g.cast(expression(g, x), x.dtype))


@step(3)
def computed_slice(g, x):
    axis = g.axis(x.rank)
    starts = expression(g, x) if g.chance(0.6) else [0]
    ends = expression(g, x) if g.chance(0.7) else [2**63 - 1]
    return g.op("Slice", x, starts=starts, ends=ends, axes=[axis], steps=[g.pick(1, 1, 1, 2)])


@step(2)
def positions(g, x):
    """A range over an axis, or a table cut to its length, added to the tensor."""
    require(x.is_number and x.rank)
    axis = g.random.randrange(x.rank)
    if g.chance(0.5):
        table = g.constant(g.draw(max(x.shape[axis]) + g.pick(0, 5), x.dtype), x.dtype)
        row = g.op("Slice", table, starts=[0], ends=g.size(x, axis), axes=[0])
    else:
        first = g.scalar(expression(g, x, 1)) if g.chance(0.4) else g.constant(0)
        row = g.op("Range", first, g.op("Add", first, g.scalar(g.size(x, axis))), 1)
        row = g.tamed(g.cast(row, x.dtype))
    return g.op("Add", x, g.reshape(row, -1, *[1] * (x.rank - 1 - axis)))


@step()
def range_(g, x):
    require(x.rank)
    dtype = g.pick(INT64, INT64, INT32, FLOAT32)
    start, limit = (g.cast(g.scalar(expression(g, x, 1)), dtype) for _ in range(2))
    delta = g.pick(1, 2, 3, -1, -2, *((0.5, -0.25) if dtype == FLOAT32 else ()))
    return g.op("Range", g.pick(start, 0), limit, delta)


@step()
def filled(g, x):
    require(x.rank)
    value = numpy_helper.from_array(g.draw(1, g.pick(x.dtype, FLOAT32)))
    shape = g.vector(*(length(g, x, 40) for _ in range(g.pick(1, 2))))
    return g.op("ConstantOfShape", g.pick(shape, g.op("Shape", x)), value=value)


@step(2)
def blocks(g, x):
    """Pads the last axis to a multiple, folds it into blocks and, sometimes, undoes both."""
    require(x.rank and x.rank <= 4)
    size, block = g.size(x, -1), g.pick(2, 4, 7, 16)
    extra = g.op("Mod", g.op("Neg", size), block)
    padded = g.op("Pad", x, pads=g.vector(*[0] * (2 * x.rank - 1), extra))
    outer = [g.size(x, axis) for axis in range(x.rank - 1)]
    folded = g.reshape(padded, *outer, g.op("Div", g.op("Add", size, block - 1), block), block)
    if not x.is_float or g.chance(0.5):
        return folded
    flat = g.reshape(g.op("Softmax", folded, axis=-1), g.op("Shape", padded))
    return g.op("Slice", flat, starts=[0], ends=size, axes=[-1])


@step()
def computed_expand(g, x):
    """With the Equal and Where that torch writes to turn -1 into 1."""
    require(x.rank and x.rank <= 4 and count(x.shape).max() < 30_000)
    shape = g.vector(length(g, x, 5), *(g.pick(-1, g.size(x, axis)) for axis in range(x.rank)))
    ones = g.constant([1] * (x.rank + 1))
    return g.op("Expand", x, g.op("Where", g.op("Equal", shape, -1), ones, shape))
