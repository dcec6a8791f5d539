"""Pointwise primitives: elementwise functions and casts. Operands have the result's shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape, ne, remainder, without_remainders
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import BOOL, INT32, INT64, is_computable, is_float, is_integer, widened
from anyshape.loops.functions import FUNCTIONS, conversion_type
from anyshape.loops.terms import Index, Literal
from anyshape.primitives.base import (
    DataError,
    Fusible,
    Site,
    expect,
    require_same_dtype,
    require_same_shape,
)

if TYPE_CHECKING:
    from anyshape.loops import Term

_DIVISIONS = ("div", "rem", "mod")
_ZERO_DIVISOR = "an integer is divided by zero"


class Pointwise(Fusible):
    pass


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """One of `loops.functions.FUNCTIONS`."""

    function: str

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        function, last = FUNCTIONS[self.function], operands[-1]
        assert len(operands) == function.arity
        if self.function == "select":
            expect(operands[0].dtype == BOOL, facts, f"a condition cannot be {operands[0].dtype}")
        require_same_dtype(facts, operands[-2:])
        if not function.takes(last.dtype):
            expect(False, facts, f"{self.function} is not defined on {last.dtype}")
        for operand in operands[:-1]:
            require_same_shape(facts, operand.shape, last.shape, "operands")
        return TensorType(BOOL if function.compares else last.dtype, last.shape)

    def evaluate(self, *operands: Array) -> Array:
        function, dtype = FUNCTIONS[self.function], operands[-1].dtype
        if self.function in _DIVISIONS and is_integer(dtype) and not operands[1].all():
            raise DataError(_ZERO_DIVISOR)
        result = function.on_arrays(*(x.astype(widened(x.dtype), copy=False) for x in operands))
        return np.asarray(result, BOOL if function.compares else dtype)

    def evaluate_sizes(
        self, facts: Facts, types: Sequence[TensorType], *operands: Array
    ) -> Array | None:
        function = FUNCTIONS[self.function]
        if function.on_sizes is None:
            return None
        sizes = [as_sizes(operand) for operand in operands]
        if self.function in _DIVISIONS:
            for divisor in sizes[1].ravel():
                facts.require(ne(divisor, 0), _ZERO_DIVISOR)
        on_sizes = remainder if self.function == "mod" else function.on_sizes
        each = np.frompyfunc(lambda *row: without_remainders(on_sizes(*row)), function.arity, 1)
        result = np.asarray(each(*sizes), object)
        return result if function.compares or _fits(facts, result, types[-1].dtype) else None

    def lower(self, site: Site, index: Shape) -> Term:
        terms = site.terms
        operands = [site.read(position, index) for position in range(len(site.operands))]
        is_division = self.function in _DIVISIONS and is_integer(site.result.dtype)
        if is_division and not _is_nonzero(operands[1], terms.facts):
            nonzero = terms.apply("ne", operands[1], terms.literal(0, site.result.dtype))
            operands[1] = site.checked(operands[1], nonzero, 1, _ZERO_DIVISOR)
        return terms.apply(self.function, *operands)


def _is_nonzero(term: Term, facts: Facts) -> bool:
    if isinstance(term, Index):
        return facts.proves(ne(term.size, 0))
    return isinstance(term, Literal) and term.value != 0


def as_sizes(array: Array) -> Array:
    """An integer or boolean array as objects, so that arithmetic on it is exact."""
    return array if array.dtype == object else array.astype(INT64).astype(object)


def _fits(facts: Facts, sizes: Array, dtype: DType) -> bool:
    """Whether `dtype` holds `sizes` without wrapping. The host checks int64 for overflow."""
    if dtype != INT32:
        return dtype in (INT64, BOOL)
    low, high = np.iinfo(INT32).min, np.iinfo(INT32).max
    return all(
        facts.assume_within(size, low, high, "a size fits in int32") for size in sizes.ravel()
    )


@dataclass(frozen=True)
class Cast(Pointwise):
    """A conversion to `dtype`.

    Integers wrap. Floats truncate, saturate in `conversion_type`, and then wrap. NaN gives 0.
    """

    dtype: DType

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        for dtype in (operands[0].dtype, self.dtype):
            expect(is_computable(dtype), facts, f"cannot convert {dtype}")
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        if is_float(x.dtype) and is_integer(self.dtype):
            wide = conversion_type(self.dtype)
            limits, real = np.iinfo(wide), np.nan_to_num(x.astype(np.float64))
            inside = np.clip(real, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(wide)
            x = np.where(real >= float(limits.max), wide.type(limits.max), inside)
        return x.astype(self.dtype)

    def evaluate_sizes(
        self, facts: Facts, types: Sequence[TensorType], *operands: Array
    ) -> Array | None:
        (sizes,) = operands
        if self.dtype == BOOL:
            return np.asarray(np.frompyfunc(lambda size: ne(size, 0).truth, 1, 1)(sizes), object)
        return sizes if _fits(facts, sizes, self.dtype) else None

    def lower(self, site: Site, index: Shape) -> Term:
        return site.terms.convert(site.read(0, index), self.dtype)


@dataclass(frozen=True)
class Bitcast(Pointwise):
    """The same bits as another type of the same width."""

    dtype: DType

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        is_valid = x.dtype.itemsize == self.dtype.itemsize and BOOL not in (x.dtype, self.dtype)
        expect(is_valid, facts, f"cannot reinterpret {x.dtype} as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].view(self.dtype)

    def lower(self, site: Site, index: Shape) -> Term:
        return site.terms.reinterpret(site.read(0, index), self.dtype)
