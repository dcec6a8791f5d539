"""Lossless weight compression: float32 weights that 16 bits hold exactly stream twice as fast."""

from __future__ import annotations

import numpy as np

from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.loops.weight_formats import FORMATS, WeightFormat
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.views import View
from anyshape.runtime.memory import MappedPages
from anyshape.target import TargetMachine

# Smaller matrices stay in the cache, where widening them would only cost.
_FEWEST_ELEMENTS = 64 * 1024
_FIRST_LOOK = 1024


def lossless_format(weights: Value, target: TargetMachine) -> WeightFormat:
    """Returns the smallest dense format that holds `weights` exactly."""
    count = weights.count
    if (
        weights.dtype == FLOAT32
        and weights.is_static
        and isinstance(count, int)
        and count >= _FEWEST_ELEMENTS
    ):
        for name in ("bfloat16", "float16") if target.converts_halves else ("bfloat16",):
            if _fits(weights, name):
                return FORMATS[name]
    return FORMATS[weights.dtype.name]


def _fits(value: Value, dtype: str) -> bool:
    if value.constant is not None:
        flat = value.constant.reshape(-1)
        fits = _holds(dtype, flat[:_FIRST_LOOK]) and _holds(dtype, flat)
        MappedPages([flat]).drop()
        return fits
    if isinstance(value.op, Cast):
        return value.operands[0].dtype.name == dtype
    return isinstance(value.op, View) and all(_fits(operand, dtype) for operand in value.operands)


def _holds(dtype: str, numbers: Array) -> bool:
    spare_bits = 0xFFFF if dtype == "bfloat16" else 0x1FFF
    if np.bitwise_or.reduce(numbers.view(np.uint32)) & spare_bits:
        return False
    with np.errstate(over="ignore"):  # float16 also has fewer exponents
        return dtype == "bfloat16" or np.array_equal(numbers.astype(dtype), numbers)
