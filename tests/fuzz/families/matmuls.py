"""Matrix products, with the loads and epilogues that get fused into them."""

import numpy as np

from fuzz.families.elementwise import either_order
from fuzz.sketch import require
from fuzz.steps import step, wander
from fuzz.tensors import ONE, count, fixed, is_fixed

_MOST_TERMS = 10_000


def require_short_sum(*dims):
    """onnxruntime adds in order, so in a longer sum it would be the one in error."""
    require(count(dims).max() <= _MOST_TERMS)


def with_features(g, x):
    """`x` if its last size is fixed, and otherwise a new input with its other sizes."""
    require(x.is_float and 1 <= x.rank <= 4)
    if is_fixed(x.shape[-1]) and 0 < x.shape[-1][0] <= _MOST_TERMS:
        return x
    rows = x.shape[: max(x.rank - 1, 1)]
    return g.input((*rows, g.fixed_dim(rows)), x.dtype)


def linear(g, x, width, bias=0.6):
    gain = x.shape[-1][0] ** -0.5
    if g.chance(0.2):
        weights = g.op("Transpose", g.weights((width, x.shape[-1]), x.dtype, gain))
    else:
        weights = g.weights((x.shape[-1], width), x.dtype, gain)
    y = g.op("MatMul", x, weights)
    return g.op("Add", *either_order(g, y, g.weights((width,), x.dtype))) if g.chance(bias) else y


def activation(g, x):
    match g.random.randrange(5):
        case 0:
            erf = g.op("Erf", g.op("Div", x, 2**0.5))
            return g.op("Mul", g.op("Mul", x, g.op("Add", erf, 1)), 0.5)
        case 1:
            return g.op("Mul", x, g.op("Sigmoid", x))
        case 2 if g.opset >= 20:
            return g.op("Gelu", x, approximate=g.pick("none", "tanh"))
    return g.op(g.pick("Relu", "Tanh"), x)


def epilogue(g, y):
    if g.chance(0.15):
        y = g.tamed(wander(g, y, 1))
    if g.chance(0.4):
        y = activation(g, g.tamed(y))
    if g.chance(0.4):
        y = g.op(g.pick("Add", "Add", "Mul"), *either_order(g, y, g.tamed(g.partner(y))))
    return y


@step(5)
def dense_layer(g, x):
    x = with_features(g, x)
    return epilogue(g, linear(g, x, g.fixed_dim(x.shape[:-1])))


@step(2)
def siblings(g, x):
    x = with_features(g, x)
    width = g.fixed_dim(x.shape[:-1])
    widths = [width if g.chance(0.7) else g.fixed_dim(x.shape[:-1]) for _ in range(g.pick(2, 3))]
    return [epilogue(g, linear(g, x, each)) for each in widths]


@step(2)
def feed_forward(g, x):
    x = with_features(g, x)
    width = g.fixed_dim(x.shape[:-1])
    hidden = activation(g, linear(g, x, width))
    if g.chance(0.5):
        hidden = g.op("Mul", hidden, linear(g, x, width))
    return g.op("Add", linear(g, g.tamed(hidden), x.shape[-1]), x)


@step(5)
def product(g, x):
    """Operands that are computed, batched, broadcast, transposed or vectors."""
    require(x.is_number and x.rank)
    on_left = x.rank == 1 or g.chance(0.65)
    depth, kept = (
        (x.shape[-1], x.shape[:-1]) if on_left else (x.shape[-2], x.shape[:-2] + x.shape[-1:])
    )
    require_short_sum(depth)
    batch = g.pick((), x.shape[:-2], g.broadcastable(x.shape[:-2]))
    free = g.dim(max(kept, (*batch, depth), key=lambda shape: count(shape).max()))
    matrix = (depth, free) if on_left else (free, depth)
    if g.chance(0.1):
        other = g.operand((depth,), x.dtype)
    elif g.chance(0.35):
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        other = g.op("Transpose", g.operand((*batch, *matrix[::-1]), x.dtype), perm=order)
    else:
        other = g.operand((*batch, *matrix), x.dtype)
    a, b = (x, g.tamed(other)) if on_left else (g.tamed(other), x)
    y = g.op("MatMul", a, b)
    return epilogue(g, y) if y.is_float else y


@step()
def gram(g, x):
    require(x.is_float and x.rank >= 2)
    require((count(x.shape) * np.maximum(x.shape[-1], x.shape[-2])).max() < 10**7)
    flipped = g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    a, b = either_order(g, x, flipped)
    require_short_sum(a.shape[-1])
    return g.op("MatMul", a, b)


@step(3)
def gemm(g, x):
    require(x.is_float and x.rank == 2)
    flip_a, flip_b = g.pick(0, 0, 1), g.pick(0, 1)
    rows, depth = x.shape[::-1] if flip_a else x.shape
    require_short_sum(depth)
    columns = g.dim((max(rows, depth, key=max),))
    b = g.operand((columns, depth) if flip_b else (depth, columns), x.dtype)
    shape = g.pick((columns,), (columns,), (rows, columns), (rows, ONE), (ONE, columns), ())
    c = g.operand(shape, x.dtype) if g.opset < 11 or g.chance(0.8) else None
    factors = {"alpha": g.pick(None, 0.5, -1.0), "beta": g.pick(None, None, 2.0, 0.0)}
    return epilogue(g, g.op("Gemm", x, g.tamed(b), c, transA=flip_a, transB=flip_b, **factors))


@step()
def einsum(g, x):
    require(x.is_float and 1 <= x.rank <= 4 and count(x.shape).all())
    dims = dict(zip("abcd", x.shape, strict=False))
    left = "".join(dims)
    dims["z"] = fixed(g.pick(1, 3, 8))
    right = g.random.sample(list(dims), g.random.randint(1, min(len(dims), 3)))
    letters = sorted({*left, *right})
    result = g.random.sample(letters, g.random.randint(max(len(letters) - 2, 0), len(letters)))
    require_short_sum(*(dims[letter] for letter in letters if letter not in result))
    y = g.tamed(g.operand([dims[letter] for letter in right], x.dtype))
    return g.op("Einsum", x, y, equation=f"{left},{''.join(right)}->{''.join(result)}")
