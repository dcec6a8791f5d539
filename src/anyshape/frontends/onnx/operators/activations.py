"""Converters for activations, softmax and layer norms. Half precision is computed in float32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from anyshape import dims
from anyshape.frontends.layers import functions
from anyshape.frontends.layers.indexing import position_of_extreme
from anyshape.frontends.layers.norms import normalize_rows
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Convert, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT64, is_float, widened
from anyshape.primitives import GraphBuilder

Activation = Callable[[NodeContext, GraphBuilder, Value], Value]


def _activation(*names: str, limits: str = "") -> Callable[[Activation], Convert]:
    def register(function: Activation) -> Convert:
        @functools.wraps(function)
        def convert(n: NodeContext) -> Value:
            x = n[0]
            return n.b.cast(function(n, n.b, n.b.cast(x, widened(x.dtype))), x.dtype)

        return converter(*names, limits=limits)(convert)

    return register


@converter("Relu")
def relu(n: NodeContext) -> Value:
    return n.b.apply("max", n[0], 0)


@converter("PRelu")
def prelu(n: NodeContext) -> Value:
    x, slope = n[0], n[1]
    if n.opset < 7 and slope.rank == 1:  # one for each channel, and not for the last axis
        slope = n.b.reshape(slope, (*slope.shape, *[1] * (x.rank - 2)))
    return functions.leaky_relu(n.b, x, slope)


@_activation("LeakyRelu")
def leaky_relu(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.leaky_relu(b, x, n.real("alpha", 0.01))


@_activation("ThresholdedRelu")
def thresholded_relu(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return b.where(b.apply("lt", n.real("alpha", 1.0), x), x, 0)


@_activation("Shrink", limits="integers keep all their digits; onnxruntime rounds them to float32")
def shrink(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    """ONNX's function body would cut the attributes to integers first, against its own formula."""
    bias, limit = n.real("bias", 0.0), n.real("lambd", 0.5)
    real = x if is_float(x.dtype) else b.cast(x, FLOAT64)
    above = b.where(b.apply("lt", limit, real), _shifted(b, x, -bias), 0)
    return b.where(b.apply("lt", real, -limit), _shifted(b, x, bias), above)


def _shifted(b: GraphBuilder, x: Value, amount: float) -> Value:
    """`x + amount`. Integers keep all their digits, and are rounded toward zero."""
    if is_float(x.dtype):
        return b.add(x, amount)
    whole = b.cast(b.apply("floor", b.scalar(amount, FLOAT64)), INT64)
    below = b.add(x, b.cast(whole, x.dtype))
    if amount.is_integer():
        return below
    return b.add(below, b.cast(b.apply("lt", b.cast(x, FLOAT64), -amount), x.dtype))


@_activation("Sigmoid")
def sigmoid(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.logistic(b, x)


@_activation("Swish")
def swish(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    alpha = n.real("alpha", 1.0)
    return b.mul(x, functions.logistic(b, x if alpha == 1 else b.mul(x, alpha)))


@_activation("HardSigmoid")
def hard_sigmoid(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.hard_sigmoid(b, x, n.real("alpha", 0.2), n.real("beta", 0.5))


@_activation("HardSwish")
def hard_swish(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.hard_swish(b, x)


def _exponential_unit(b: GraphBuilder, x: Value, exponent: Value, alpha: float) -> Value:
    return b.where(b.apply("lt", x, 0), b.mul(b.apply("expm1", exponent), alpha), x)


@_activation("Elu")
def elu(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return _exponential_unit(b, x, x, n.real("alpha", 1.0))


@_activation("Selu")
def selu(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    unit = _exponential_unit(b, x, x, n.real("alpha", 1.6732632423543772))
    return b.mul(unit, n.real("gamma", 1.0507009873554805))


@_activation("Celu")
def celu(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    alpha = n.real("alpha", 1.0)
    return _exponential_unit(b, x, b.div(x, alpha), alpha)


@_activation("Softplus")
def softplus(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.softplus(b, x)


@_activation("Softsign")
def softsign(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return b.div(x, b.add(1, b.apply("abs", x)))


@_activation("Mish")
def mish(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.mish(b, x)


@_activation("Gelu")
def gelu(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.gelu(b, x, n.choice("approximate", "none", "tanh") == "tanh")


def _row_axes(n: NodeContext, x: Value) -> Sequence[int]:
    """Before opset 13, a row is everything from the axis on."""
    if n.opset >= 13:
        return [n.b.axis(n.integer("axis", -1), x.rank)]
    return range(n.b.axis(n.integer("axis", min(1, x.rank - 1)), x.rank), x.rank)


@_activation("Softmax")
def softmax(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return b.softmax(x, _row_axes(n, x))


@_activation("LogSoftmax")
def log_softmax(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    return functions.log_softmax(b, x, _row_axes(n, x))


@_activation(
    "Hardmax", limits="a NaN is the largest, as in onnx's reference; onnxruntime has no fixed rule"
)
def hardmax(n: NodeContext, b: GraphBuilder, x: Value) -> Value:
    axes = _row_axes(n, x)
    first, end = axes[0], axes[-1] + 1
    rows = b.reshape(x, (*x.shape[:first], dims.product(x.shape[first:end]), *x.shape[end:]))
    places = b.iota(rows.shape[first], first, rows.rank)
    chosen = b.apply("eq", places, position_of_extreme(b, "max", rows, first))
    return b.reshape(b.cast(chosen, x.dtype), x.shape)


@converter("LayerNormalization", "RMSNormalization")
def row_normalization(n: NodeContext) -> Sequence[Value | None]:
    b, x, scale = n.b, n[0], n[1]
    axes = range(b.axis(n.integer("axis", -1), x.rank), x.rank)
    centres = n.op_type == "LayerNormalization"
    y, mean, inverse = normalize_rows(b, x, axes, n.real("epsilon", 1e-5), centres)
    y = b.mul(b.cast(y, scale.dtype), scale)
    if bias := n.optional(2):
        y = b.add(y, bias)
    stash = n.dtype("stash_type", FLOAT32)
    return y, mean and b.cast(mean, stash), b.cast(inverse, stash)
