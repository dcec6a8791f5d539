"""Gathers and scatters, and the operators whose result has a size that depends on the data."""

import numpy as np

from fuzz.families.views import replaced
from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import BOOL, FEEDS, FLOAT32, INT32, INT64, ONE, count, fixed


def where_filled(dim, limit):
    """`dim`, but 0 in the feeds where there is nothing to point at."""
    return tuple(size if most else 0 for size, most in zip(dim, limit, strict=True))


def tuples_into(g, shape, dims):
    """An input of the given shape and one more axis, whose rows are positions within `dims`."""
    require(((count(shape) == 0) | (count(dims) > 0)).all())
    return g.fed(
        g.numbers.integers(
            [max(dim[feed], 1) for dim in dims], size=[*(dim[feed] for dim in shape), len(dims)]
        )
        for feed in range(FEEDS)
    )


def any_reduction(g, x):
    require(x.is_number and g.opset >= 16)
    return g.pick("add", "add", *(("max", "min") if g.opset >= 18 else ()))


@step(4)
def gather(g, x):
    axis = g.axis(x.rank)
    limit = x.shape[axis]
    if min(limit) and g.chance(0.4):
        positions = g.numbers.integers(-min(limit) * (g.opset >= 11), min(limit), g.pick((), 1, 3))
        return g.op("Gather", x, g.constant(positions), axis=axis)
    shape = g.shape(g.pick(0, 1, 1, 2), replaced(x.shape, axis, ONE))
    shape = tuple(where_filled(dim, limit) for dim in shape)
    return g.op("Gather", x, g.indices(shape, limit, g.pick(INT64, INT32)), axis=axis)


@step(2)
def embedding(g, x):
    """Computed indices into a constant table."""
    require(x.dtype in (INT32, INT64) and x.rank <= 3)
    rows = g.pick(2, 7, 50)
    table = g.weights((fixed(rows), g.fixed_dim(x.shape)), FLOAT32)
    return g.op("Gather", table, g.op("Mod", x, rows))


@step(2)
def gather_elements(g, x):
    axis = g.axis(x.rank)
    dim = where_filled(g.dim(replaced(x.shape, axis, ONE)), x.shape[axis])
    return g.op(
        "GatherElements", x, g.indices(replaced(x.shape, axis, dim), x.shape[axis]), axis=axis
    )


@step(2)
def gather_nd(g, x):
    require(x.rank)
    batch = g.random.randrange(x.rank) if g.opset >= 12 and g.chance(0.4) else 0
    depth = g.random.randint(1, x.rank - batch)
    dims = x.shape[batch : batch + depth]
    rows = where_filled(g.dim(x.shape[:batch] + x.shape[batch + depth :]), count(dims))
    return g.op(
        "GatherND", x, tuples_into(g, (*x.shape[:batch], rows), dims), batch_dims=batch or None
    )


@step(2)
def scatter_elements(g, x):
    axis = g.axis(x.rank)
    if g.chance(0.5):  # without a reduction, no position may come twice
        keep = [g.random.randint(0, size) for size in x.shape[axis]]
        orders = (g.numbers.random(value.shape).argsort(axis) for value in x.values)
        indices = g.fed(y.take(range(n), axis) for y, n in zip(orders, keep, strict=True))
        reduction = None
    else:
        dim = where_filled(g.dim(replaced(x.shape, axis, ONE)), x.shape[axis])
        indices = g.indices(replaced(x.shape, axis, dim), x.shape[axis])
        reduction = any_reduction(g, x)
    updates = g.operand(indices.shape, x.dtype)
    return g.op("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


@step(2)
def scatter_nd(g, x):
    require(x.rank)
    if g.chance(0.5):
        orders = (g.numbers.permutation(n)[: g.random.randint(0, n), None] for n in x.shape[0])
        depth, indices, reduction = 1, g.fed(orders), None
    else:
        depth, reduction = g.random.randint(1, x.rank), any_reduction(g, x)
        rows = where_filled(g.dim(x.shape[depth:]), count(x.shape[:depth]))
        indices = tuples_into(g, (rows,), x.shape[:depth])
    updates = g.operand((indices.shape[0], *x.shape[depth:]), x.dtype)
    return g.op("ScatterND", x, indices, updates, reduction=reduction)


@step()
def message_passing(g, x):
    """Rows gathered along the edges of a graph and summed at their other ends."""
    require(x.rank == 2 and x.is_float)
    edges = where_filled(g.free_dim(x.shape[1:]), x.shape[0])
    source, target = (g.indices((edges,), x.shape[0], negative=False) for _ in range(2))
    messages = g.op("Gather", x, source)
    spread = g.op("Expand", g.op("Unsqueeze", target, axes=[1]), g.op("Shape", messages))
    zeros = g.op("Expand", g.constant(0, x.dtype), g.op("Shape", x))
    return g.op("ScatterElements", zeros, spread, messages, reduction=any_reduction(g, x))


@step()
def one_hot(g, x):
    require(x.dtype == INT64 and x.rank <= 3 and g.opset >= 11 and count(x.shape).max() < 20_000)
    values = g.constant([-0.5, 2], FLOAT32)
    return g.op("OneHot", x, g.constant(g.pick(1, 5, 17)), values, axis=g.axis(x.rank + 1))


@step(1.5)
def nonzero(g, x):
    require(x.rank)
    found = g.op("NonZero", x if x.exact and g.chance(0.6) else g.operand(x.shape, BOOL))
    return found if g.chance(0.3) else g.op("GatherND", x, g.op("Transpose", found))


@step()
def routed_rows(g, x):
    """As in a mixture of experts: some rows are picked, changed and added back."""
    require(x.rank >= 2 and x.is_float)
    rows = g.op("Transpose", g.op("NonZero", g.input(x.shape[:1], BOOL)))
    picked = g.op("Gather", x, g.op("Squeeze", rows, axes=[1]))
    weights = g.weights((x.shape[-1], x.shape[-1]), x.dtype, max(x.shape[-1][0], 1) ** -0.5)
    changed = g.op("Tanh", g.op("MatMul", picked, weights))
    return g.op("ScatterND", x, rows, changed, reduction=any_reduction(g, x))


@step()
def compress(g, x):
    if g.chance(0.3):
        require(x.rank)
        return g.op("Compress", x, g.input((tuple(count(x.shape).tolist()),), BOOL))
    axis = g.axis(x.rank)
    return g.op("Compress", x, g.operand((x.shape[axis],), BOOL), axis=axis)


@step()
def unique(g, x):
    require(x.exact and x.rank and x.dtype in (FLOAT32, INT64, np.int8) and count(x.shape).all())
    return g.ops(g.pick(1, 4), "Unique", x, sorted=g.pick(0, 1, 1))


@step()
def suppression(g, x):
    """Scores are distinct, since onnxruntime's order of equal ones is its own."""
    require(g.opset >= 11)
    images, classes = g.pick(ONE, g.dim((fixed(500),))), g.pick(ONE, g.dim((fixed(500),)))
    boxes = g.dim((images, classes))
    shape = (images, classes, boxes)
    scores = g.fed(
        g.numbers.permutation(int(n)).reshape([dim[feed] for dim in shape]).astype(FLOAT32) - 2
        for feed, n in enumerate(count(shape))
    )
    corners, is_centred = g.input((images, boxes, fixed(4)), FLOAT32), g.pick(0, 1)
    corners = g.op("Abs", corners) if is_centred else corners
    most = g.constant([g.pick(0, 1, 3, 20, 2**40)])
    allowed = g.constant([g.pick(0, 0.0625, 0.25, 0.5, 1)], FLOAT32)
    floor = g.constant([g.pick(-1, 5, 40)], FLOAT32) if g.chance(0.6) else None
    return g.op(
        "NonMaxSuppression", corners, scores, most, allowed, floor, center_point_box=is_centred
    )
