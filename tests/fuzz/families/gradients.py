"""Graphs like those of backward passes: sums over many rows, and rows that are scattered back."""

from fuzz.families.fast_paths import few
from fuzz.families.indexing import where_filled
from fuzz.families.matmuls import epilogue
from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FLOAT32, FLOAT64, fixed


@step()
def weight_gradient(g, x):
    """A transposed left operand, against another activation."""
    rows, dtype = few(g, g.pick(70, 900, 4700)), g.pick(FLOAT32, FLOAT32, FLOAT64)
    batch = (few(g, 3),) if max(rows) < 100 and g.chance(0.4) else ()
    left, right = (
        g.input((*batch, rows, g.pick(fixed(g.pick(5, 13, 64, 70)), few(g, 40))), dtype)
        for _ in range(2)
    )
    left, right = (g.op("Relu", y) if g.chance(0.4) else y for y in (left, right))
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    return epilogue(g, g.op("MatMul", g.op("Transpose", left, perm=order), right))


@step()
def bias_gradient(g, x):
    """Sums of all rows, also of an image that is stored channels-last."""
    rows = g.pick((few(g, 2100),), (few(g, 3), few(g, 700)), (few(g, 2), few(g, 30), few(g, 40)))
    y = g.input((*rows, g.pick(fixed(8), fixed(19), few(g, 70))), FLOAT32)
    y, axes = g.op("Mul", y, g.partner(y)) if g.chance(0.5) else y, list(range(len(rows)))
    if g.chance(0.4):
        y = g.op("Transpose", y, perm=[0, len(rows), *axes[1:]])
        axes = [0, *range(2, y.rank)]
    return g.op("ReduceSum", y, axes=axes, keepdims=g.pick(0, 1))


@step()
def scattered_mean(g, x):
    """Every column counts the same terms, and the messages have a second reader."""
    require(x.rank == 2 and x.is_float and g.opset >= 16)
    edges = where_filled(g.free_dim(x.shape[1:]), x.shape[0])
    source, target = (g.indices((edges,), x.shape[0]) for _ in range(2))
    messages = g.op("Relu", g.op("Gather", x, source))
    spread = g.op("Expand", g.op("Unsqueeze", target, axes=[1]), g.op("Shape", messages))
    zeros, ones = (
        g.op("Expand", g.constant(n, x.dtype), g.op("Shape", y))
        for n, y in enumerate((x, messages))
    )
    total, counts = (
        g.op("ScatterElements", zeros, spread, y, reduction="add") for y in (messages, ones)
    )
    return [total, counts, g.op("ReduceSum", messages, axes=[1])]
