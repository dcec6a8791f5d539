"""Converters for random number generation. It runs in NumPy, so it is reported as a fallback."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from anyshape.runtime.random_numbers import RandomGenerator

_LIMITS = "the draws are a fallback"


def _random_numbers(n: NodeContext, shape: Sequence[Size], normal: bool = False) -> Value:
    """Standard normal or uniform float64 numbers: new ones in each call, from the node's seed."""
    seed = None
    if n.has("seed"):
        seed = int(n.integer("seed") if n.op_type == "Dropout" else n.real("seed")) % 2**32
    return n.fallback(RandomGenerator(normal, seed), [n.b.sizes(shape)], [(FLOAT64, shape)])[0]


def _result_type(n: NodeContext) -> tuple[DType, Sequence[Size]]:
    if n.inputs:
        return n.dtype("dtype", n[0].dtype), n[0].shape
    return n.dtype("dtype", FLOAT32), n.integers("shape")


@converter("RandomNormal", "RandomNormalLike", limits=_LIMITS)
def normal(n: NodeContext) -> Value:
    b, (dtype, shape) = n.b, _result_type(n)
    spread = b.mul(_random_numbers(n, shape, normal=True), n.real("scale", 1.0))
    return b.cast(b.add(spread, n.real("mean", 0.0)), dtype)


@converter("RandomUniform", "RandomUniformLike", limits=_LIMITS)
def uniform(n: NodeContext) -> Value:
    b, (dtype, shape) = n.b, _result_type(n)
    low, high = n.real("low", 0.0), n.real("high", 1.0)
    return b.cast(b.add(b.mul(_random_numbers(n, shape), high - low), low), dtype)


@converter("Bernoulli", limits=_LIMITS)
def bernoulli(n: NodeContext) -> Value:
    b, (dtype, shape) = n.b, _result_type(n)
    return b.cast(b.apply("lt", _random_numbers(n, shape), b.cast(n[0], FLOAT64)), dtype)


@converter("Multinomial", limits=_LIMITS)
def multinomial(n: NodeContext) -> Value:
    b, (batch, classes) = n.b, n[0].shape
    n.facts.require(dims.le(1, classes), "there must be a class to draw")
    bounds = b.cumulative("sum", b.softmax(b.cast(n[0], FLOAT64), [1]), 1)
    uniforms = _random_numbers(n, (batch, n.integer("sample_size", 1), 1))
    passed = b.apply("le", b.unsqueeze(b.slice(bounds, 1, 0, classes - 1), [1]), uniforms)
    return b.cast(b.reduce("sum", b.cast(passed, INT64), [2], False), n.dtype("dtype", INT32))


@converter("Dropout", limits="in training mode the draws are a fallback")
def dropout(n: NodeContext) -> Sequence[Value]:
    b, x, training = n.b, n[0], n.optional(2)
    if training and n.known(training, "the training mode").any():
        ratio = b.cast(n.optional(1) or b.constant(0.5), FLOAT64)
        if ratio.constant is None or ratio.constant.any():
            kept = b.apply("le", ratio, _random_numbers(n, x.shape))
            return b.where(kept, b.mul(x, b.cast(b.div(1, b.sub(1, ratio)), x.dtype)), 0), kept
    return x, b.full(x.shape, 1, BOOL if n.opset >= 10 else x.dtype)
