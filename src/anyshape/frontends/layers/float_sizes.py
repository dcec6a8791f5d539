"""Shape inference for sizes that are computed through floats, as `int(ceil(float(n) / 7))`.

Such a size stays symbolic only where exact arithmetic provably gives what the floats would. With
p bits of precision, a fraction over a power of two is held exactly while its numerator is within
2**p. Any other quotient a/b is an integer, and then exact, or at least 1/b from one. While |a| is
within 2**(p - 3), each rounding moves it by at most 1/(8b), so a few cannot change its floor.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape import dims
from anyshape.dims import Facts, Size, le
from anyshape.graph import Array, DType, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT64, is_float
from anyshape.primitives import GraphBuilder
from anyshape.primitives.indexing import Gather
from anyshape.primitives.pointwise import Cast, Elementwise, as_sizes
from anyshape.primitives.views import View

_MOST_ELEMENTS = 16
_MOST_STEPS = 24
_MOST_ROUNDINGS = 4
_SPARE_BITS = 3
# A bound is only worth assuming if it admits sizes this large.
_ROOMY = 1024


class _NotExactError(Exception):
    pass


@dataclass(frozen=True)
class _Ratio:
    """A float, as the fraction that it is or approximates. The denominator is positive."""

    numerator: Size
    denominator: Size = 1
    roundings: int = 0


def truncated(b: GraphBuilder, x: Value, dtype: DType) -> Value:
    """Casts the floats `x` to integers, with symbolic contents if they provably have them."""
    if x.contents is None and _is_short(x):
        try:
            # A trial first, so that a failure leaves no assumptions behind.
            _Tracer(b.facts.branch()).trace(x)
            ratios = _Tracer(b.facts).trace(x)
        except _NotExactError:
            return b.cast(x, dtype)
        whole = [dims.truncdiv(ratio.numerator, ratio.denominator) for ratio in ratios.flat]
        return b.cast(b.sizes(np.array(whole, object).reshape(ratios.shape), INT64), dtype)
    return b.cast(x, dtype)


def _is_short(x: Value) -> bool:
    return all(isinstance(size, int) for size in x.shape) and x.count in range(_MOST_ELEMENTS + 1)


def _is_power_of_two(size: Size) -> bool:
    return isinstance(size, int) and size.bit_count() == 1


def _is_tiny(ratio: _Ratio) -> bool:
    """Whether a float may lose precision as a denormal."""
    return any(factor > 2**64 for _, factor in dims.terms_of(ratio.denominator))


class _Tracer:
    def __init__(self, facts: Facts) -> None:
        self._facts, self._steps = facts, 0

    def trace(self, x: Value) -> Array:
        """The elements of a float tensor, as an array of ratios."""
        self._steps += 1
        if x.dtype not in (FLOAT32, FLOAT64) or not _is_short(x) or self._steps > _MOST_STEPS:
            raise _NotExactError
        op, operands = x.op, x.operands
        if x.constant is not None:
            return self._each(x, [_of_number(float(number)) for number in x.constant.flat])
        if isinstance(op, View) and op.map_sizes(lambda _: 0) is op:
            return np.asarray(op.evaluate(*map(self.trace, operands)))
        if isinstance(op, Gather) and operands[1].constant is not None:
            return op.evaluate(self.trace(operands[0]), operands[1].constant)
        if isinstance(op, Cast) and is_float(operands[0].dtype):
            ratios = list(self.trace(operands[0]).flat)
        elif isinstance(op, Cast) and operands[0].contents is not None:
            ratios = [_Ratio(size) for size in as_sizes(operands[0].contents).flat]
        elif isinstance(op, Elementwise) and op.function != "select":
            columns = zip(*(self.trace(operand).flat for operand in operands), strict=True)
            ratios = [self._apply(op.function, *column) for column in columns]
        else:
            raise _NotExactError
        return self._each(x, [self._stored(ratio, x.dtype) for ratio in ratios])

    def _each(self, x: Value, ratios: Sequence[_Ratio]) -> Array:
        return np.array(ratios, object).reshape(x.shape)

    def _stored(self, ratio: _Ratio, dtype: DType) -> _Ratio:
        """`ratio` after rounding to `dtype`."""
        roundings = ratio.roundings + (not _is_power_of_two(ratio.denominator))
        limit = 2 ** (np.finfo(dtype).nmant + 1 - (_SPARE_BITS if roundings else 0))
        numerator = self._facts.simplify(ratio.numerator)
        terms = dims.terms_of(numerator)
        reach = sum(abs(factor) * _ROOMY ** len(monomial) for monomial, factor in terms)
        if roundings > _MOST_ROUNDINGS or reach > limit or _is_tiny(ratio):
            raise _NotExactError
        if not self._facts.assume_within(numerator, -limit, limit, "a size is exact as a float"):
            raise _NotExactError
        return _Ratio(numerator, ratio.denominator, roundings)

    def _apply(self, function: str, *ratios: _Ratio) -> _Ratio:
        x, y = ratios[0], ratios[-1]
        a, b, c, d = x.numerator, x.denominator, y.numerator, y.denominator
        roundings = x.roundings + y.roundings
        match function:
            case "floor":
                return _Ratio(dims.floordiv(a, b))
            case "ceil":
                return _Ratio(dims.ceildiv(a, b))
            case "neg":
                return _Ratio(-a, b, x.roundings)
            case "add" | "sub" | "min" | "max" if not roundings or 1 in (b, d):
                both = math.lcm(b, d) if isinstance(b, int) and isinstance(d, int) else b * d
                left, right = a * dims.floordiv(both, b), c * dims.floordiv(both, d)
                if function in ("min", "max"):
                    choose = dims.minimum if function == "min" else dims.maximum
                    return _Ratio(choose(left, right), both, roundings)
                return _Ratio(left + right if function == "add" else left - right, both, roundings)
            case "mul" if not roundings:
                return _Ratio(a * c, b * d)
            case "div" if not roundings:
                sign = -1 if isinstance(c, int) and c < 0 else 1
                if self._facts.assume(le(1, sign * c), "a size is not divided by 0"):
                    return _Ratio(sign * a * d, sign * b * c)
        raise _NotExactError


def _of_number(number: float) -> _Ratio:
    if not math.isfinite(number):
        raise _NotExactError
    return _Ratio(*number.as_integer_ratio())
