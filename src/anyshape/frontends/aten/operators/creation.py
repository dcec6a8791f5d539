"""Lowerings of tensor factories, such as full and arange. Uninitialised tensors hold zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape import dims
from anyshape.dims import Size, le, ne
from anyshape.frontends.aten.calls import Call, Number, Operand, lowers
from anyshape.frontends.aten.operators.sizes import any_real, to_int, whole
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT64, INT64, is_float


def _number(c: Call) -> int:
    return int("ones" in c.op)


@lowers("full")
def full(c: Call, shape: Sequence[Size], fill: Operand) -> Value:
    return c.b.broadcast_to(c.tensor(fill, c.dtype), shape)


@lowers("new_full")
def new_full(c: Call, _: Value, shape: Sequence[Size], fill: Operand) -> Value:
    return full(c, shape, fill)


@lowers("full_like fill.Scalar fill.Tensor copy")
def full_like(c: Call, x: Value, fill: Operand) -> Value:
    if isinstance(fill, Value) and fill.rank > x.rank:  # its leading axes have size 1
        fill = c.b.squeeze(fill, range(fill.rank - x.rank))
    return full(c, x.shape, fill)


@lowers("zeros ones empty.memory_format empty_strided empty_permuted")
def blank(c: Call, shape: Sequence[Size], *_: Any) -> Value:
    return full(c, shape, _number(c))


@lowers("new_zeros new_ones new_empty new_empty_strided")
def new_blank(c: Call, x: Value, shape: Sequence[Size], *_: Any) -> Value:
    return full(c, shape, _number(c))


@lowers("zeros_like ones_like empty_like zero")
def blank_like(c: Call, x: Value) -> Value:
    return full(c, x.shape, _number(c))


@lowers("scalar_tensor")
def scalar(c: Call, number: Number) -> Value:
    return c.tensor(number, c.dtype)


@lowers("arange")
def count_to(c: Call, end: Number) -> Value:
    return count_between(c, 0, end)


@lowers("arange.start arange.start_step")
def count_between(c: Call, start: Any, end: Any, step: Any = 1) -> Value:
    b = c.b
    if c.dtype == INT64:  # for this dtype alone, torch truncates the bounds before it counts
        start, end, step = (to_int(c, number) for number in (start, end, step))
    if any_real(start, end, step):
        first, last, stride = (c.tensor(number, FLOAT64) for number in (start, end, step))
        count = whole(c, b.apply("ceil", b.div(b.sub(last, first), stride)))
        c.facts.require(le(0, count), "a range must step toward its end")
        if not is_float(c.dtype):
            first, stride = (b.cast(b.cast(x, INT64), FLOAT64) for x in (first, stride))
        return b.add(first, b.mul(b.cast(b.iota(count), FLOAT64), stride))
    c.facts.require(ne(step, 0), "the step cannot be 0")
    count = c.facts.simplify(-dims.floordiv(start - end, step))
    c.facts.require(le(0, count), "a range must step toward its end")
    return progression(c, count, start, step)


@lowers("prims::iota")
def progression(c: Call, count: Size, start: Size, step: Size, *_: Any) -> Value:
    places = c.b.iota(count) if step == 1 else c.b.mul(c.b.iota(count), step)
    return places if start == 0 else c.b.add(start, places)
