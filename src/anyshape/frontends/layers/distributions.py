"""Random tensors. Each is a pure function of its `key`, an int64 scalar that must not be reused."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from anyshape.dims import Size, product
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.indexing import insertion_points
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.random_bits import RandomBits


def _bits(b: GraphBuilder, key: Value, shape: Sequence[Size], is_second: bool = False) -> Formula:
    counters = b.reshape(b.iota(product(shape)), shape)
    return Formula(b, b.emit(RandomBits(), key, b.sub(-1, counters) if is_second else counters))


def _fraction(bits: Formula, dtype: DType, start: int = 0) -> Formula:
    """A number in `[0, 1)`, from as many bits from `start` on as `dtype` holds exactly."""
    digits, whole = np.finfo(dtype).nmant + 1, INT32 if dtype == FLOAT32 else INT64
    part = bits.apply("shift_right", start).to(whole).apply("bit_and", 2**digits - 1)
    return part.to(dtype) * 2.0**-digits


def uniform(b: GraphBuilder, key: Value, shape: Sequence[Size], dtype: DType) -> Formula:
    """float32 or float64 numbers in `[0, 1)`."""
    return _fraction(_bits(b, key, shape), dtype)


def row_bits(b: GraphBuilder, key: Value, rows: Sequence[Size]) -> Value:
    """What `DropoutScales` spreads along each row."""
    return _bits(b, b.reshape(key, ()), rows).stored().value


def normal(b: GraphBuilder, key: Value, shape: Sequence[Size], dtype: DType) -> Formula:
    """Standard normal float32 or float64 numbers, by the transform of Box and Muller."""
    bits = _bits(b, key, shape)
    if dtype == FLOAT32:  # the radius gets the 40 bits that the angle leaves, for long tails
        finer = (bits.to(INT32).apply("bit_and", 0xFFFF) + 1).to(dtype) * 2.0**-40
        share, turn = _fraction(bits, dtype, 16) + finer, _fraction(bits, dtype, 40)
    else:
        share, turn = 1 - _fraction(bits, dtype), _fraction(_bits(b, key, shape, True), dtype)
    return (share.apply("log") * -2).apply("sqrt") * (turn * (2 * math.pi)).apply("cos")


def categorical(b: GraphBuilder, key: Value, logits: Value, count: Size) -> Value:
    """`count` int64 draws for each row of a matrix of unnormalised log-probabilities."""
    rows, classes = logits.shape
    x = Formula(b, logits).to(widened(logits.dtype))
    weights = (x - x.reduce("max_number", 1).stored()).apply("exp").to(FLOAT64)
    bounds = Formula(b, b.cumulative("sum", weights.value, 1))
    targets = uniform(b, key, (rows, count), FLOAT64) * bounds.slice(1, classes - 1)
    # NaN is above no bound, so it would draw a class past the last.
    return b.apply("min", insertion_points(b, bounds.value, targets.value, True), classes - 1)
