"""Reductions, and the norms and softmax that are made of them, on any axis."""

import numpy as np

from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import count, is_fixed

# Large enough that a row of nearly equal numbers is well conditioned.
_EPSILONS = (0.1, 0.25, 1.0)
_LONGEST_SOFTMAX = 20_000  # old opsets flatten, and onnxruntime's sum of 70,000 terms is 3e-5 off


def require_filled(x, axes):
    require(all(min(x.shape[axis]) for axis in axes))


def reduce_over(g, op_type, x, axes, keepdims=1):
    return g.op(op_type, x, axes=axes, keepdims=keepdims)


@step(6)
def reduce(g, x):
    require(x.is_number and x.rank)
    kinds = ["Sum", "Sum", "Max", "Min", "L1"]
    kinds += ["Mean", "Mean", "SumSquare", "L2", "LogSumExp", "LogSum", "Prod"] * x.is_float
    kind, keepdims = g.pick(*kinds), g.pick(0, 1)
    axes = g.axes(x.rank) if g.chance(0.85) else None
    reduced = axes or range(x.rank)
    if kind in ("Max", "Min") and not x.is_float:
        require_filled(x, reduced)
    if kind in ("Sum", "L1") and not x.is_float:  # where a sum overflows, onnxruntime saturates
        totals = (np.abs(v.astype(float)).sum(tuple(reduced)).max(initial=0) for v in x.values)
        require(max(totals) <= min(np.iinfo(x.dtype).max, 2**53))
    if kind == "LogSum":
        x = g.positive(x)
    if kind == "Prod":
        require(count([x.shape[axis] for axis in reduced]).max() <= 65)
        x = g.op("Add", g.op("Mul", g.op("Tanh", x), 0.125), 1)
    return reduce_over(g, f"Reduce{kind}", x, axes, keepdims)


@step(3)
def reduce_and_rejoin(g, x):
    require(x.is_number)
    axes = g.axes(x.rank)
    op_type = g.pick("ReduceSum", *(("ReduceMean", "ReduceMax") if x.is_float else ()))
    return g.op(g.pick("Sub", "Add", "Mul"), x, g.tamed(reduce_over(g, op_type, x, axes)))


@step(2)
def arg_extreme(g, x):
    require(x.is_number and x.exact)
    axis = g.axis(x.rank) % x.rank
    require_filled(x, [axis])
    last = g.pick(None, 1) if g.opset >= 12 else None
    op_type = g.pick("ArgMax", "ArgMin")
    return g.op(op_type, x, axis=axis, keepdims=g.pick(0, 1), select_last_index=last)


@step(3)
def softmax(g, x):
    require(x.is_float)
    op_type = g.pick("Softmax", "Softmax", "LogSoftmax", "Hardmax" if x.exact else "Softmax")
    axis = g.axis(x.rank) if g.chance(0.6) else x.rank - 1
    require(g.opset >= 13 or count(x.shape[axis:]).max() <= _LONGEST_SOFTMAX)
    return g.op(op_type, x, axis=axis)


@step()
def spelled_softmax(g, x):
    require(x.is_float)
    axes = [g.axis(x.rank)]
    shifted = g.op("Sub", x, reduce_over(g, "ReduceMax", x, axes))
    powers = g.op("Exp", shifted)
    total = reduce_over(g, "ReduceSum", powers, axes)
    return g.op("Div", powers, total) if g.chance(0.6) else g.op("Sub", shifted, g.op("Log", total))


@step(3)
def layer_norm(g, x):
    require(x.is_float and x.rank)
    axis = g.axis(x.rank) if g.chance(0.3) else -1
    require_filled(x, range(axis % x.rank, x.rank))
    gain, epsilon = g.weights(x.shape[axis:], x.dtype), g.pick(*_EPSILONS)
    if g.opset >= 23 and g.chance(0.4):
        return g.op("RMSNormalization", x, gain, axis=axis, epsilon=epsilon)
    bias = g.weights(x.shape[axis:], x.dtype) if g.chance(0.7) else None
    results = 3 if x.dtype == np.float32 and g.chance(0.15) else 1
    return g.ops(results, "LayerNormalization", x, gain, bias, axis=axis, epsilon=epsilon)


@step(3)
def spelled_norm(g, x):
    require(x.is_float and x.rank)
    axes = g.axes(x.rank) if g.chance(0.5) else [x.rank - 1]
    if g.chance(0.6):
        x = g.op("Sub", x, reduce_over(g, "ReduceMean", x, axes))
    squares = g.op("Pow", x, 2) if g.chance(0.5) else g.op("Mul", x, x)
    variance = reduce_over(g, "ReduceMean", squares, axes)
    deviation = g.op("Sqrt", g.op("Add", variance, g.pick(*_EPSILONS)))
    y = (
        g.op("Div", x, deviation)
        if g.chance(0.5)
        else g.op("Mul", x, g.op("Reciprocal", deviation))
    )
    return g.op("Mul", y, g.tamed(g.partner(y))) if g.chance(0.5) else y


@step(2)
def channel_norm(g, x):
    require(x.dtype == np.float32 and x.rank >= 3 and count(x.shape).all())
    if not is_fixed(x.shape[1]):
        x = g.input((x.shape[0], g.fixed_dim(x.shape), *x.shape[2:]), x.dtype)
    gain, bias, mean = (g.weights(x.shape[1:2], x.dtype) for _ in range(3))
    epsilon = g.pick(*_EPSILONS)
    if g.chance(0.5):
        return g.op("InstanceNormalization", x, gain, bias, epsilon=epsilon)
    variance = g.constant(g.numbers.uniform(0.5, 2, x.shape[1][0]), x.dtype)
    return g.op("BatchNormalization", x, gain, bias, mean, variance, epsilon=epsilon)


@step(2)
def cumulative_sum(g, x):
    require(x.is_number)
    axis = g.constant(g.axis(x.rank))
    return g.op("CumSum", x, axis, exclusive=g.pick(0, 0, 1), reverse=g.pick(0, 0, 1))


@step(2)
def top_k(g, x):
    require(x.is_number and x.exact)
    axis = g.axis(x.rank)
    k = [min(g.pick(1, 2, 5, 40), *x.shape[axis])]
    match g.random.randrange(3):
        case 0:
            k = g.fed([g.random.randint(0, size)] for size in x.shape[axis])
        case 1:
            k = g.op("Div", g.op("Add", g.size(x, axis), 1), 2)
    return g.ops(2, "TopK", x, k=k, axis=axis, largest=g.pick(None, 0))
