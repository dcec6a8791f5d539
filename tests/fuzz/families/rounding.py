"""Layers that are large enough for a lower precision to round them."""

from fuzz.families.fast_paths import few
from fuzz.families.matmuls import epilogue, linear
from fuzz.families.models import long_attention_of
from fuzz.steps import step, wander
from fuzz.tensors import FEEDS, FLOAT32, fixed


def width(g):
    return fixed(g.pick(48, 50, 64, 100, 128, 192, 256))


@step()
def wide_layers(g, x):
    y = g.input((few(g, 3), few(g, 40), width(g)), FLOAT32)
    for _ in range(g.pick(1, 2, 3)):
        y = g.tamed(wander(g, y, g.pick(0, 1, 2), keep_shape=True))
        columns = width(g)
        y, gate = linear(g, y, columns), g.chance(0.3) and linear(g, y, columns)
        y = g.op("Mul", y, g.op("Sigmoid", gate)) if gate else y
    return epilogue(g, y)


@step()
def embeddings(g, x):
    """The table may also be the last layer's weights."""
    words, features = fixed(g.pick(1024, 1030)), width(g)
    table = g.weights((words, features), FLOAT32, 0.125)
    rows = g.op("Gather", table, g.indices((few(g, 3), few(g, 9)), words))
    rows.exact = False  # a lower precision rounds them
    y = linear(g, rows, features)
    return g.op("MatMul", y, g.op("Transpose", table)) if g.chance(0.5) else y


@step()
def long_heads(g, x):
    rows = tuple(g.pick(1, 95, 96, 100, 130) for _ in range(FEEDS))
    keys = tuple(g.pick(127, 128, 161, 200, 1025) for _ in range(FEEDS))
    return long_attention_of(g, fixed(1), rows, keys, g.pick(32, 48))
