"""Converters for random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.layers import distributions
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from anyshape.runtime.random_numbers import NumPyUniforms, RandomKeys


def _key(n: NodeContext) -> Value:
    """A new key each time that the node runs, starting from its seed."""
    seed = int(n.real("seed")) % 2**32 if n.has("seed") else None
    return n.fallback(RandomKeys(seed), [], [(INT64, ())])[0]


def _drawn_as(dtype: DType) -> DType:
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def _result_type(n: NodeContext) -> tuple[DType, Sequence[Size]]:
    if n.inputs:
        return n.dtype("dtype", n[0].dtype), n[0].shape
    return n.dtype("dtype", FLOAT32), n.integers("shape")


@converter("RandomNormal", "RandomNormalLike")
def normal(n: NodeContext) -> Value:
    dtype, shape = _result_type(n)
    drawn = distributions.normal(n.b, _key(n), shape, _drawn_as(dtype))
    return (drawn * n.real("scale", 1.0) + n.real("mean", 0.0)).to(dtype).value


@converter("RandomUniform", "RandomUniformLike")
def uniform(n: NodeContext) -> Value:
    dtype, shape = _result_type(n)
    low, high = n.real("low", 0.0), n.real("high", 1.0)
    drawn = distributions.uniform(n.b, _key(n), shape, _drawn_as(dtype))
    if high - low > np.finfo(np.float32).max:
        drawn = drawn.to(FLOAT64)
    return (drawn * (high - low) + low).to(dtype).value


@converter("Bernoulli")
def bernoulli(n: NodeContext) -> Value:
    dtype, shape = _result_type(n)
    chances = Formula(n.b, n[0]).to(_drawn_as(n[0].dtype))
    return (
        (distributions.uniform(n.b, _key(n), shape, chances.value.dtype) < chances).to(dtype).value
    )


@converter("Multinomial")
def multinomial(n: NodeContext) -> Value:
    n.expect(n[0].rank == 2, f"the input must have rank 2, not {n[0].rank}")
    n.facts.require(dims.le(1, n[0].shape[1]), "there must be a class to draw")
    drawn = distributions.categorical(n.b, _key(n), n[0], n.integer("sample_size", 1))
    return n.b.cast(drawn, n.dtype("dtype", INT32))


@converter("Dropout", limits="in training mode with a seed, NumPy's draws are a fallback")
def dropout(n: NodeContext) -> Sequence[Value]:
    b, x, training = n.b, n[0], n.optional(2)
    if training and n.known(training, "the training mode").any():
        ratio = b.cast(n.optional(1) or b.constant(0.5), FLOAT64)
        if ratio.constant is None or ratio.constant.any():
            if n.has("seed"):
                stream = NumPyUniforms(n.integer("seed") % 2**32)
                (drawn,) = n.fallback(stream, [b.sizes(x.shape)], [(FLOAT64, x.shape)])
            else:
                drawn = distributions.uniform(b, _key(n), x.shape, FLOAT32).value
            kept = b.apply("le", b.cast(ratio, drawn.dtype), drawn)
            return b.where(kept, b.mul(x, b.cast(b.div(1, b.sub(1, ratio)), x.dtype)), 0), kept
    return x, b.full(x.shape, 1, BOOL if n.opset >= 10 else x.dtype)
