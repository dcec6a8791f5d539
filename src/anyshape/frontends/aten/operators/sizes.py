"""Lowerings of scalar arithmetic (SymInt, SymFloat, SymBool) and of run-time assertions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from anyshape import dims
from anyshape.dims import Facts, Size, eq, le, lt, ne, product
from anyshape.frontends.aten.calls import Call, Number, Real, lowers
from anyshape.frontends.aten.operators.pointwise import floored_quotient
from anyshape.frontends.layers import functions
from anyshape.frontends.layers.float_sizes import truncated
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, FLOAT64, INT64, is_float

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "floordiv": dims.floordiv, "mod": dims.remainder, "max": dims.maximum, "min": dims.minimum,
    "abs": lambda a: dims.maximum(a, -a), "not": lambda a: 1 - a,
}  # fmt: skip
_ON_TRUTHS: dict[str, Callable[[Size, Size], Size]] = {
    "and": operator.mul,
    "or": dims.maximum,
    "xor": lambda a, b: ne(a, b).truth,
}
_RELATIONS = {"eq": eq, "ne": ne, "lt": lt, "le": le}
_MIRRORED = {"gt": "lt", "ge": "le"}


def _named(*names: str) -> str:
    return " ".join(f"number.{name}" for name in names)


def _function(c: Call) -> str:
    return c.op.removeprefix("number.")


def any_real(*numbers: Number) -> bool:
    return any(isinstance(number, float | Real) for number in numbers)


def _on_reals(c: Call, function: str, *numbers: Number) -> Value:
    return c.b.apply(function, *(c.tensor(number, FLOAT64) for number in numbers))


def require(facts: Facts, truth: Number, reason: str) -> None:
    assert not isinstance(truth, float | Real)
    facts.require(ne(int(truth) if isinstance(truth, bool) else truth, 0), reason)


@lowers(_named(*_ON_SIZES))
def arithmetic(c: Call, *numbers: Any) -> Number:
    function = _function(c)
    if not any_real(*numbers):
        if function in ("floordiv", "mod"):
            c.facts.require(ne(numbers[1], 0), "an integer is divided by zero")
        return c.facts.simplify(dims.without_remainders(_ON_SIZES[function](*numbers)))
    if function == "floordiv":
        return Real(floored_quotient(c.b, *(c.tensor(x, FLOAT64) for x in numbers)))
    if function == "mod":
        return Real(functions.floored_remainder(c.b, *(c.tensor(x, FLOAT64) for x in numbers)))
    return Real(_on_reals(c, function, *numbers))


@lowers(_named(*_ON_TRUTHS))
def bitwise(c: Call, left: Size, right: Size) -> Size:
    """Python's `&`, `|` and `^`, which join conditions as well as integers."""
    function, ranges = _function(c), map(c.facts.interval, (left, right))
    if all(low >= 0 and high <= 1 for low, high in ranges):
        return c.facts.simplify(_ON_TRUTHS[function](left, right))
    # The masks that test and round a size leave an expression: `n & 7` and `n & -8`.
    for size, mask in ((left, right), (right, left)):
        if function == "and" and isinstance(mask, int):
            if mask >= 0 and (mask + 1).bit_count() == 1:
                return c.facts.simplify(dims.remainder(size, mask + 1))
            if mask < 0 and mask.bit_count() == 1:
                return c.facts.simplify(-mask * dims.floordiv(size, -mask))
    return c.b.item(c.b.apply(f"bit_{function}", left, right))


@lowers(_named("lshift", "rshift"))
def shift(c: Call, size: Size, count: Size) -> Size:
    c.facts.require(le(0, count), "a shift cannot be negative")
    is_left = _function(c) == "lshift"
    if isinstance(count, int):
        return size * (1 << count) if is_left else c.facts.simplify(dims.floordiv(size, 1 << count))
    return c.b.item(c.b.apply("shift_left" if is_left else "shift_right", size, count))


@lowers(_named(*_RELATIONS, *_MIRRORED))
def comparison(c: Call, left: Any, right: Any) -> Size:
    function = _function(c)
    if function in _MIRRORED:
        function, left, right = _MIRRORED[function], right, left
    if any_real(left, right):
        return c.b.item(_on_reals(c, function, left, right))
    condition = _RELATIONS[function](left, right)
    verdict = c.facts.prove(condition)
    return condition.truth if verdict is None else int(verdict)


@lowers(_named("truediv"))
def quotient(c: Call, left: Number, right: Number) -> Real:
    return Real(_on_reals(c, "div", left, right))


@lowers(_named("pow"))
def power(c: Call, base: Any, exponent: Number) -> Number:
    if isinstance(exponent, int) and exponent >= 0 and not any_real(base):
        return product([base] * exponent)
    result = _on_reals(c, "pow", base, exponent)
    is_whole = not any_real(base, exponent) and not isinstance(exponent, int)
    return c.b.item(c.b.cast(result, INT64)) if is_whole else Real(result)


@lowers(_named(*"sqrt log2 sin cos tan asin acos atan sinh cosh tanh".split()))
def real_function(c: Call, number: Number) -> Real:
    x = c.tensor(number, FLOAT64)
    function = _function(c)
    return Real(functions.log2(c.b, x) if function == "log2" else c.b.apply(function, x))


@lowers(_named("float"))
def to_float(c: Call, number: Number) -> Real:
    return Real(c.tensor(number, FLOAT64))


@lowers(_named("trunc", "int"))
def to_int(c: Call, number: Number) -> Number:
    return whole(c, c.tensor(number, FLOAT64)) if any_real(number) else number


@lowers(_named("floor", "ceil", "round"))
def rounded(c: Call, number: Number, digits: int | None = None) -> Number:
    if digits is not None:
        c.unsupported("rounding a number that varies to decimal places")
    return whole(c, _on_reals(c, _function(c), number)) if any_real(number) else number


def whole(c: Call, real: Value) -> Size:
    """Truncates a float to a size, which stays a symbolic expression wherever that is exact."""
    return c.b.item(truncated(c.b, real, INT64))


@lowers(_named("ite"))
def choice(c: Call, test: Size, then: Any, otherwise: Any) -> Number:
    if not any_real(then, otherwise):
        return dims.if_zero(test, otherwise, then)
    arms = (c.tensor(arm, FLOAT64) for arm in (then, otherwise))
    return Real(c.b.where(c.tensor(test, BOOL), *arms))


@lowers(_named("sum"))
def total(c: Call, sizes: Sequence[Size]) -> Size:
    return dims.total(sizes)


@lowers("sym_size.int")
def size(c: Call, x: Value, dim: int) -> Size:
    return c.b.shape_of(x)[dim]


@lowers("sym_numel")
def count(c: Call, x: Value) -> Size:
    return c.facts.simplify(x.count)


@lowers("item _local_scalar_dense")
def item(c: Call, x: Value) -> Number:
    return Real(c.b.cast(c.b.reshape(x, ()), FLOAT64)) if is_float(x.dtype) else c.b.item(x)


@lowers("_assert_scalar")
def assert_number(c: Call, truth: Size, message: str) -> None:
    require(c.facts, truth, message)


@lowers("_assert_async _assert_async.msg")
def assert_tensor(c: Call, truth: Value, message: str = "an assertion must hold") -> None:
    require(c.facts, c.b.item(c.b.cast(truth, BOOL)), message)


@lowers("sym_constrain_range sym_constrain_range_for_size")
def constrain(c: Call, size: Size, low: int | None, high: int | None) -> None:
    if low is not None or c.op.endswith("size"):
        c.facts.require(le(low or 0, size), "the program bounds a size")
    if high is not None:
        c.facts.require(le(size, high), "the program bounds a size")
