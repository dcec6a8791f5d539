"""Graphs that reach optimisations which small random ones miss, and their near misses."""

import numpy as np

from fuzz.families.indexing import where_filled
from fuzz.families.matmuls import epilogue
from fuzz.sketch import require
from fuzz.steps import step, wander
from fuzz.tensors import BOOL, FEEDS, FLOAT32, INT32, INT64, ONE, count, fixed

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


def few(g, most):
    return tuple(g.pick(0, 1, 1, 2, 3, g.random.randint(1, most), most) for _ in range(FEEDS))


def large_matrix(g, rows, columns):
    """Its numbers fit 16 bits, or all but one of them do, or they are stored as 16 bits."""
    value = g.numbers.integers(-127, 128, (rows, columns)) / 1024
    match g.random.randrange(4):
        case 0:
            value += g.numbers.integers(0, 8, value.shape) / 8192  # for float16 and not bfloat16
        case 1:
            value[-1, -1] = 1 + 2**-9 + 2**-12
        case 2:
            return g.cast(g.constant(value, np.float16), FLOAT32)
    return g.constant(value, FLOAT32)


@step()
def large_weights(g, x):
    depth, width = g.pick((256, 256), (257, 271), (33, 2049), (2101, 40), (4099, 17))
    rows = g.input((few(g, 3), few(g, g.pick(14, 14, 120)), fixed(depth))[g.pick(0, 1) :], FLOAT32)
    if g.chance(0.5):
        return epilogue(g, g.op("MatMul", rows, large_matrix(g, depth, width)))
    return g.op("MatMul", rows, g.op("Transpose", large_matrix(g, width, depth)))


@step()
def tied_embeddings(g, x):
    """One table is both gathered from and, transposed, multiplied by."""
    words, width = g.pick((50, 17), (130, 32), (1031, 64), (1100, 65))
    table = large_matrix(g, words, width)
    hidden = g.op("Gather", table, g.indices((few(g, 3), few(g, 20)), fixed(words)))
    logits = g.op("MatMul", g.op("Tanh", hidden), g.op("Transpose", table))
    if g.chance(0.3):
        return [logits, g.op("Gather", table, g.indices((few(g, 5),), fixed(width)), axis=1)]
    return logits


def any_bytes(g, shape, dtype, constant):
    def draw(feed):
        return g.numbers.integers(0, 256, [dim[feed] for dim in shape], np.uint8).view(dtype)

    require(count(shape).max() <= 200_000)
    return g.constant(draw(0), dtype) if constant else g.fed(map(draw, range(FEEDS)))


@step(2)
def byte_product(g, x):
    left, right = g.pick(*_BYTES), g.pick(*_BYTES)
    is_constant, batch = g.chance(0.6), g.shape(g.pick(0, 0, 1), (fixed(200),))
    depth = g.fixed_dim(batch) if is_constant else g.dim(batch)
    require(min(depth))  # onnxruntime leaves an integer product of no terms unwritten
    columns = g.fixed_dim((depth,)) if is_constant else g.dim((*batch, depth))
    a = any_bytes(g, (*batch, g.dim((*batch, depth)), depth), left, False)
    shape = (*(() if is_constant else g.pick((), batch)), depth, columns)
    b = any_bytes(g, shape, right, is_constant)
    if right == np.int8:  # without VNNI, onnxruntime saturates sums of larger products
        b = g.op("Div", b, 2)
    per_column = len(shape) == 2 and g.chance(0.4)
    zeros = (
        any_bytes(g, (), left, g.chance(0.5)),
        any_bytes(g, (columns,) * per_column, right, is_constant),
    )
    y = g.op("MatMulInteger", a, b, *(zero if g.chance(0.7) else None for zero in zeros))
    return g.op("Mul", g.cast(y, FLOAT32), 2**-16) if g.chance(0.7) else y


@step()
def wide_convolution(g, x):
    """3x3 filters over many channels, with images on either side of whole tiles."""
    channels, outputs = g.pick((32, 32), (33, 47), (64, 32), (31, 64), (130, 129), (260, 257))
    pads = [g.pick(0, 1, 1, 1, 2) for _ in range(4)]
    sides = (tuple(max(n, 1, 3 - pads[a] - pads[a + 2]) for n in few(g, 13)) for a in range(2))
    batch = tuple(max(n, 1) for n in few(g, 2))
    y = g.input((batch, fixed(channels), *sides), FLOAT32)
    y = g.op("Relu", y) if g.chance(0.5) else y
    if g.chance(0.3):  # blank rows, beside which the direct sum runs
        y = g.op("Mul", y, g.cast(g.input((batch, ONE, y.shape[2], ONE), BOOL), FLOAT32))
    filters = g.weights(tuple(map(fixed, (outputs, channels, 3, 3))), FLOAT32, channels**-0.5 / 3)
    return epilogue(g, g.op("Conv", y, filters, g.weights((fixed(outputs),), FLOAT32), pads=pads))


@step()
def wide_line_convolution(g, x):
    """A line of taps over hundreds of channels, along any axis of an image."""
    taps, channels, outputs = g.pick(
        (3, 400, 390), (4, 290, 310), (5, 200, 257), (6, 190, 190), (7, 210, 210)
    )
    rank = g.pick(1, 1, 2)
    axis, pads = g.random.randrange(rank), [0] * 2 * rank
    pads[axis], pads[rank + axis] = g.pick(0, taps // 2), g.pick(0, taps // 2, taps - 1)
    kernel = [taps if a == axis else 1 for a in range(rank)]
    sides = (tuple(n + k for n in few(g, 70 if k > 1 else 2)) for k in kernel)
    y = g.input((tuple(max(n, 1) for n in few(g, 2)), fixed(channels), *sides), FLOAT32)
    if g.chance(0.3):  # silence, beside which the direct sum runs
        y = g.op("Mul", y, g.cast(g.input((y.shape[0], ONE, *y.shape[2:]), BOOL), FLOAT32))
    shape = tuple(map(fixed, (outputs, channels, *kernel)))
    return epilogue(
        g, g.op("Conv", y, g.weights(shape, FLOAT32, (channels * taps) ** -0.5), pads=pads)
    )


@step()
def long_product(g, x):
    """A small result of many terms, on either side of the length from which it is split."""
    terms = g.pick(fixed(4608), fixed(4700), (3, 4095, 4096, 4097, g.random.randint(4100, 6000)))
    rows, columns = (g.pick(few(g, 20), fixed(g.pick(1, 7, 20))) for _ in range(2))

    def operand(*shape):
        if g.chance(0.5):
            return g.op("Transpose", g.input(shape[::-1], FLOAT32))
        y = g.input(shape, FLOAT32)
        return g.op("Neg", y) if g.chance(0.3) else y

    return epilogue(g, g.op("MatMul", operand(rows, terms), operand(terms, columns)))


@step()
def one_hot_embedding(g, x):
    """Some indices are out of range, and some ranges do not start at 0."""
    depth, dtype = g.pick(5, 40, 257), g.pick(INT32, INT64)
    ids = g.op("Sub", g.indices((few(g, 3), few(g, 20)), fixed(depth + 4), dtype, False), 2)
    if g.chance(0.5):
        places = g.constant(np.arange(depth) + g.pick(0, 0, 0, 1), dtype)
        rows = g.cast(g.op("Equal", g.op("Unsqueeze", ids, axes=[2]), places), FLOAT32)
    else:
        values = g.constant(g.pick((0, 1), (0, 1), (1, 0), (0, 2)), FLOAT32)
        rows = g.op("OneHot", g.cast(ids, INT64), g.constant(depth), values)
    return epilogue(
        g, g.op("MatMul", rows, g.weights((fixed(depth), fixed(g.pick(3, 64))), FLOAT32))
    )


@step()
def residual_stream(g, x):
    """Each sum may overwrite the last, unless something still needs that."""
    width = fixed(g.pick(5, 16, 70))
    states = [g.op("Tanh", g.input((few(g, g.pick(9, 300)), width), FLOAT32))]

    def product(left):
        return g.op("MatMul", left, g.weights((width, width), FLOAT32, width[0] ** -0.5))

    for _ in range(g.pick(2, 3)):
        left = g.op("Tanh", product(states[-1])) if g.chance(0.7) else states[-1]
        states.append(g.op("Add", product(left), g.pick(states[-1], states[-1], *states)))
    return states[-1]


@step(2)
def scatter_chain(g, x):
    """Each scatter may reuse the memory of the last, unless something still needs that."""
    require(x.is_float and x.rank and g.opset >= 16)
    states = [x]
    for _ in range(g.pick(2, 3)):
        last = states[-1]
        rows = g.indices((where_filled(g.dim(x.shape[1:]), x.shape[0]), ONE), x.shape[0])
        source = g.pick(last, x, g.op("Neg", last), g.reshape(last, g.op("Shape", x)))
        picks = g.indices(rows.shape, x.shape[0])
        updates = g.op("GatherND", source, picks) if g.chance(0.6) else None
        updates = updates or g.input((rows.shape[0], *x.shape[1:]), x.dtype)
        states.append(g.op("ScatterND", last, rows, updates, reduction="add"))
    if g.chance(0.5):
        return states[-1]
    return g.op("Sub", states[-1], wander(g, g.pick(*states[:-1]), g.pick(0, 1), keep_shape=True))


@step()
def position_mask(g, x):
    """Comparisons of a range, some of which always hold."""
    require(x.rank and x.is_number)
    places = g.op("Range", g.constant(0), g.scalar(g.size(x, -1)), 1)
    places = g.op("Unsqueeze", places, axes=[0]) if g.chance(0.5) else places
    op_type = g.pick("GreaterOrEqual", "GreaterOrEqual", "Greater", "LessOrEqual", "Equal")
    return g.op("Where", g.op(op_type, places, g.pick(-1, 0, 0, 1)), x, g.constant(3, x.dtype))


@step()
def integer_power(g, x):
    require(x.dtype in (INT32, INT64) and x.peaks.max() <= 20)
    exponents = g.op("Mod", g.input(g.broadcastable(x.shape), x.dtype), 5)
    return g.op("Pow", x, exponents)


@step()
def fallback(g, x):
    """NumPy computes Det, between two native parts."""
    batch = x.shape[-g.pick(1, 2) :]
    require(x.dtype == FLOAT32 and count(batch).max() < 2000)
    matrices = g.op("Tanh", g.input((*batch, fixed(2), fixed(2)), FLOAT32))
    return g.op("Add", x, g.op("Det", matrices))


@step()
def guarded_branch(g, x):
    """A branch that is only valid at the sizes for which it is taken."""
    require(x.rank and g.opset >= 13)
    size = g.size(x, 0)

    def first_row():
        return [g.op("Expand", g.op("Slice", x, starts=[0], ends=[1]), g.op("Shape", x))]

    then, _ = g.subgraph([], first_row)
    otherwise, _ = g.subgraph([], lambda: [x])
    (picked,) = (node for node in then.node if node.op_type == "Slice")
    picked.op_type = "Gather"  # which, unlike the Slice that stood for it, fails on no rows
    picked.input[:] = [x.name, g.constant([0]).name]
    y = g.op("If", g.cast(size, BOOL), then_branch=then, else_branch=otherwise)
    y.exact, y.scale = x.exact, x.scale
    return y
