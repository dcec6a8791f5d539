"""Discrete Fourier transforms: their lengths, one-sided forms and scaling."""

from __future__ import annotations

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.fourier import Fourier


def transform(b: GraphBuilder, x: Value, period: Size, inverse: bool, onesided: bool) -> Value:
    """Transforms the last axis but one. The last has a real and perhaps an imaginary part."""
    length, parts = x.shape[-2:]
    b.facts.require(le(1, period), "the length of a transform must be positive")
    b.facts.require(le(1, parts), "a number must have a real part")
    b.facts.require(le(parts, 2), "a number has a real and at most an imaginary part")
    half, to_real = dims.floordiv(period, 2) + 1, inverse and onesided
    used = b.facts.simplify(dims.minimum(length, half if to_real else period))
    z = Formula(b, x).slice(-2, 0, used).to(widened(x.dtype))
    if to_real:  # a frequency stands for its mirror image too, unless it is its own
        is_own = (Formula(b, b.iota(used, 0, 2)) * 2).apply("mod", period).apply("eq", 0)
        z = is_own.choose(z, z * 2)
    count = half if onesided and not inverse else period
    y = Formula(b, b.emit(Fourier(period, count, inverse), z.value))
    y = y / period if inverse else y
    return (y.slice(-1, 0) if to_real else y).to(x.dtype).value
