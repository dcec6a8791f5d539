"""Arithmetic on Python's numbers, and the assertions about them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from anyshape import dims
from anyshape.dims import Facts, Size, eq, le, lt, ne, product
from anyshape.frontends.layers import functions
from anyshape.frontends.layers.float_sizes import truncated
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.torch.calls import Call, Number, Real, lowers
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, FLOAT64, INT64, is_float

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "floordiv": dims.floordiv, "mod": dims.remainder, "max": dims.maximum, "min": dims.minimum,
    "abs": lambda a: dims.maximum(a, -a),
    "and": operator.mul, "or": dims.maximum, "not": lambda a: 1 - a,
}  # fmt: skip
_RELATIONS = {"eq": eq, "ne": ne, "lt": lt, "le": le}
_MIRRORED = {"gt": "lt", "ge": "le"}
_ROUNDINGS = ("floor", "ceil", "round", "trunc", "int")


def _named(*names: str) -> str:
    return " ".join(f"number.{name}" for name in names)


def _function(c: Call) -> str:
    return c.op.removeprefix("number.")


def _any_real(*numbers: Number) -> bool:
    return any(isinstance(number, float | Real) for number in numbers)


def _on_reals(c: Call, function: str, *numbers: Number) -> Value:
    return c.b.apply(function, *(c.tensor(number, FLOAT64) for number in numbers))


def require(facts: Facts, truth: Number, reason: str) -> None:
    assert not isinstance(truth, float | Real)
    facts.require(ne(int(truth) if isinstance(truth, bool) else truth, 0), reason)


@lowers(_named(*_ON_SIZES))
def arithmetic(c: Call, *numbers: Any) -> Number:
    function = _function(c)
    if not _any_real(*numbers):
        if function in ("floordiv", "mod"):
            c.facts.require(ne(numbers[1], 0), "an integer is divided by zero")
        return c.facts.simplify(dims.without_remainders(_ON_SIZES[function](*numbers)))
    if function == "floordiv":
        return Real(c.b.apply("floor", _on_reals(c, "div", *numbers)))
    if function == "mod":
        return Real(functions.floored_remainder(c.b, *(c.tensor(x, FLOAT64) for x in numbers)))
    return Real(_on_reals(c, function, *numbers))


@lowers(_named(*_RELATIONS, *_MIRRORED))
def comparison(c: Call, left: Any, right: Any) -> Size:
    function = _function(c)
    if function in _MIRRORED:
        function, left, right = _MIRRORED[function], right, left
    if _any_real(left, right):
        return c.b.item(_on_reals(c, function, left, right))
    condition = _RELATIONS[function](left, right)
    verdict = c.facts.prove(condition)
    return condition.truth if verdict is None else int(verdict)


@lowers(_named("truediv"))
def quotient(c: Call, left: Number, right: Number) -> Real:
    return Real(_on_reals(c, "div", left, right))


@lowers(_named("pow"))
def power(c: Call, base: Any, exponent: Number) -> Number:
    if isinstance(exponent, int) and exponent >= 0 and not _any_real(base):
        return product([base] * exponent)
    result = _on_reals(c, "pow", base, exponent)
    is_whole = not _any_real(base, exponent) and not isinstance(exponent, int)
    return c.b.item(c.b.cast(result, INT64)) if is_whole else Real(result)


@lowers(_named("sqrt", "log2"))
def real_function(c: Call, number: Number) -> Real:
    if _function(c) == "sqrt":
        return Real(_on_reals(c, "sqrt", number))
    # The quotient of two logarithms may just miss a whole number.
    rough = Formula(c.b, _on_reals(c, "log", number)) / math.log(2)
    whole = rough.apply("round")
    is_exact = Formula(c.b, c.b.apply("pow", 2, whole.value)).apply("eq", c.tensor(number, FLOAT64))
    return Real(is_exact.choose(whole, rough).value)


@lowers(_named("float"))
def to_float(c: Call, number: Number) -> Real:
    return Real(c.tensor(number, FLOAT64))


@lowers(_named(*_ROUNDINGS))
def to_integer(c: Call, number: Number) -> Number:
    if not _any_real(number):
        return number
    real, function = c.tensor(number, FLOAT64), _function(c)
    return whole(c, real if function in ("trunc", "int") else c.b.apply(function, real))


def whole(c: Call, real: Value) -> Size:
    """Truncated, and still an expression in the sizes wherever that is exact."""
    return c.b.item(truncated(c.b, real, INT64))


@lowers(_named("ite"))
def choice(c: Call, test: Size, then: Any, otherwise: Any) -> Number:
    if not _any_real(then, otherwise):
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
