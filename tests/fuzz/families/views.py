"""Operators that only rearrange elements."""

import numpy as np

from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FEEDS, ONE, count, is_fixed

_FAR = (2**63 - 1, 2**31 - 1, 10_000)


def replaced(shape, axis, dim):
    axis %= len(shape)
    return (*shape[:axis], dim, *shape[axis + 1 :])


def sizes_of(g, x, axes):
    return [x.shape[a][0] if is_fixed(x.shape[a]) and g.chance(0.7) else g.size(x, a) for a in axes]


@step(4)
def transpose(g, x):
    require(x.rank >= 2)
    return g.op("Transpose", x, perm=g.pick(None, *[g.random.sample(range(x.rank), x.rank)] * 5))


@step(2)
def merge_axes(g, x):
    require(x.rank >= 2)
    if g.chance(0.25):
        return g.op("Flatten", x, axis=g.random.randint(0, x.rank))
    at = g.random.randrange(x.rank - 1)
    before, after = sizes_of(g, x, range(at)), sizes_of(g, x, range(at + 2, x.rank))
    if g.chance(0.3):
        return g.op("Reshape", x, g.vector(*[0] * at, -1, *after))
    merged = -1 if g.chance(0.4) else g.op("Mul", g.size(x, at), g.size(x, at + 1))
    return g.reshape(x, *before, merged, *after)


@step(2)
def split_axis(g, x):
    at = g.axis(x.rank) % x.rank
    common = int(np.gcd.reduce(x.shape[at]))
    factor = g.pick(1, *(n for n in range(2, common + 1) if common % n == 0))
    parts = [factor, -1 if g.chance(0.5) else g.op("Div", g.size(x, at), factor)]
    g.random.shuffle(parts)
    return g.reshape(x, *sizes_of(g, x, range(at)), *parts, *sizes_of(g, x, range(at + 1, x.rank)))


@step()
def refold(g, x):
    """The same sizes in another order, which no strides can express."""
    require(x.rank >= 2)
    flat = g.reshape(x, -1) if g.chance(0.3) else x
    return g.reshape(flat, *sizes_of(g, x, g.random.sample(range(x.rank), x.rank)))


@step(2)
def unit_axes(g, x):
    units = [axis for axis, dim in enumerate(x.shape) if dim == ONE]
    if units and g.chance(0.7):
        return g.op("Squeeze", x, axes=[g.spelled(g.pick(*units), x.rank)])
    require(x.rank <= 4)
    return g.op("Unsqueeze", x, axes=[g.axis(x.rank + 1)])


@step(4)
def slice_(g, x):
    axes = g.axes(x.rank)
    steps = [g.pick(1, 1, 1, 1, 2, 3, -1, -2) if g.opset >= 10 else 1 for _ in axes]
    starts = [g.pick(0, 0, 1, 1, 2, 5, -1, -3, -17, -g.pick(*_FAR)) for _ in axes]
    ends = [g.pick(*_FAR, *_FAR, -1, -1, -2, 1, 4, 16, 33) for _ in axes]
    for at, stride in enumerate(steps):
        if stride < 0:
            starts[at], ends[at] = g.pick(-1, -1, -2, 7, _FAR[2]), g.pick(-_FAR[0], -_FAR[2], 0, -9)
    steps = None if set(steps) == {1} and (g.opset < 10 or g.chance(0.5)) else steps
    return g.op("Slice", x, starts=starts, ends=ends, axes=axes, steps=steps)


@step(4)
def concat(g, x):
    axis = g.axis(x.rank)
    beside = replaced(x.shape, axis, ONE)
    parts = [x]
    for _ in range(g.pick(1, 1, 1, 2, 3, 9 * (count(x.shape).max() < 2000))):
        dim = x.shape[axis] if g.chance(0.4) else g.dim(beside)
        part = g.operand(replaced(x.shape, axis, dim), x.dtype)
        parts.append(g.op("Tanh", part) if part.is_float and g.chance(0.2) else part)
    g.random.shuffle(parts)
    while len(parts) > 2 and g.chance(0.6):  # as a loop that appends leaves it
        parts[:2] = [g.op("Concat", *parts[:2], axis=axis)]
    return g.op("Concat", *parts, axis=axis)


@step(2)
def split(g, x):
    axis = g.axis(x.rank)
    dim, parts = x.shape[axis], g.pick(2, 2, 3)
    if g.opset >= 18 and g.chance(0.4):
        return g.ops(parts, "Split", x, axis=axis, num_outputs=parts)
    if g.opset < 18 and all(size % parts == 0 for size in dim):
        return g.ops(parts, "Split", x, axis=axis)
    if is_fixed(dim):
        first = g.random.randint(0, dim[0])
        return g.ops(2, "Split", x, axis=axis, split=[first, dim[0] - first])
    first = g.op("Div", size := g.size(x, axis), parts)
    return g.ops(2, "Split", x, axis=axis, split=g.vector(first, g.op("Sub", size, first)))


@step()
def rotate_halves(g, x):
    """As in a rotary embedding."""
    require(x.rank and x.dtype.kind in "fi")
    half = g.op("Div", g.size(x, -1), 2)
    low = g.op("Slice", x, starts=[0], ends=half, axes=[-1])
    high = g.op("Slice", x, starts=half, ends=[_FAR[0]], axes=[-1])
    turned = g.op("Concat", g.op("Neg", high), low, axis=-1)
    return g.op("Add", x, g.op("Mul", turned, g.operand(x.shape[-2:], x.dtype)))


@step(3)
def pad(g, x):
    require(x.rank)
    mode = g.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
    require(mode != "wrap" or g.opset >= 19)
    amounts = (0, 0, 0, 1, 2, 3, *((17, -1) if mode == "constant" else ()))
    pads = np.array([[g.pick(*amounts) for _ in x.shape] for _ in range(2)])
    least = np.min(x.shape, axis=1)
    if mode == "constant":
        pads = np.where(least >= 2, pads, np.abs(pads))
    else:
        pads = np.minimum(pads, np.maximum(least - (mode == "reflect"), 0))
    fill = {"constant_value" if g.opset >= 11 else "value": g.pick(None, 1.0)}
    return g.op("Pad", x, pads=pads.ravel().tolist(), mode=mode, **fill)


@step(2)
def expand(g, x):
    if ONE not in x.shape or g.chance(0.3):
        require(x.rank <= 4)
        x = g.op("Unsqueeze", x, axes=[g.axis(x.rank + 1)])
    like = g.input([g.dim(x.shape) if dim == ONE else g.pick(dim, ONE) for dim in x.shape], bool)
    return g.op("Expand", x, g.op("Shape", like))


@step()
def tile(g, x):
    require(x.rank and count(x.shape).max() < 20_000)
    repeats = [g.pick(1, 1, 2, 3) for _ in x.shape]
    if g.chance(0.3):
        repeats[g.axis(x.rank)] = g.fed([g.pick(0, 1, 2, 3)] for _ in range(FEEDS))
    return g.op("Tile", x, g.vector(*repeats))


@step()
def triangle(g, x):
    require(x.rank >= 2)
    k = g.pick(None, g.constant(g.pick(-2, 0, 1, 5)), g.input((), np.int64))
    return g.op("Trilu", x, k=k, upper=g.pick(0, 1))
