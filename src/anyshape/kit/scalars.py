"""The numbers and the memory that a kernel works on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from anyshape.dims import Expr, Shape, Size, dense_strides, flatten
from anyshape.errors import Error
from anyshape.graph import DType
from anyshape.graph.dtypes import INT64, is_float
from anyshape.loops import Buffer, Term, TermBuilder
from anyshape.loops.functions import FUNCTIONS
from anyshape.primitives.base import is_fraction

Number: TypeAlias = "Scalar | Size | float"


def _operator(function: str, swapped: bool = False) -> Callable[[Scalar, Number], Scalar]:
    def apply(self: Scalar, other: Number) -> Scalar:
        if isinstance(other, str | None):
            return NotImplemented
        left, right = self, self.like(other)
        return right.apply(function, left) if swapped else left.apply(function, right)

    return apply


class Scalar:
    """A number in a kernel. Memory is read where the number is used, not where it is written down.

    A Python number or a size beside it takes its dtype. Nothing is fused or reordered, so float
    arithmetic rounds after each step.
    """

    def __init__(self, terms: TermBuilder, term: Term) -> None:
        self._terms, self._term = terms, term

    @staticmethod
    def _of(terms: TermBuilder, number: Number, dtype: DType = INT64) -> Scalar:
        if isinstance(number, Scalar):
            return number
        if isinstance(number, Expr):
            return Scalar(terms, terms.convert(terms.index(number), dtype))
        if is_fraction(number) and not is_float(dtype):
            raise Error(f"{number} would be truncated to {dtype}: convert the other with `to`")
        return Scalar(terms, terms.literal(np.asarray(number).astype(dtype).item(), dtype))

    @property
    def dtype(self) -> DType:
        return self._term.dtype

    def like(self, number: Number) -> Scalar:
        return Scalar._of(self._terms, number, self.dtype)

    def to(self, dtype: Any) -> Scalar:
        return Scalar(self._terms, self._terms.convert(self._term, np.dtype(dtype)))

    def apply(self, function: str, *others: Number) -> Scalar:
        """Such as `x.apply("exp")`, `x.apply("max", 0)` or `x.apply("eq", y)`."""
        operands = [self, *map(self.like, others)]
        known = FUNCTIONS.get(function)
        is_alike = all(operand.dtype == self.dtype for operand in operands)
        if not (known and known.arity == len(operands) and is_alike and known.takes(self.dtype)):
            listed = ", ".join(str(operand.dtype) for operand in operands)
            raise Error(f"there is no function {function}({listed})")
        return Scalar(self._terms, self._terms.apply(function, *(x._term for x in operands)))

    def choose(self, then: Number, otherwise: Number) -> Scalar:
        """`then` where this boolean holds. Both are evaluated."""
        dtypes = [x.dtype for x in (then, otherwise) if isinstance(x, Scalar)]
        if not dtypes and any(map(is_fraction, (then, otherwise))):
            raise Error(f"{then} and {otherwise} have no dtype: give one through `k.number`")
        a, b = (Scalar._of(self._terms, x, (*dtypes, INT64)[0]) for x in (then, otherwise))
        if self.dtype != bool or a.dtype != b.dtype:
            raise Error(f"{self.dtype} cannot choose between {a.dtype} and {b.dtype}")
        return Scalar(self._terms, self._terms.apply("select", self._term, a._term, b._term))

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Scalar:
        return self.apply("neg")

    def __abs__(self) -> Scalar:
        return self.apply("abs")

    def __bool__(self) -> bool:
        raise Error("a kernel's number has no truth value in Python: use `when` or `choose`")


class Memory:
    """A dense tensor. Index it with one size for each axis, or with one flat offset."""

    def __init__(
        self,
        buffer: Buffer,
        shape: Shape,
        load: Callable[[Memory, Size], Scalar],
        store: Callable[[Memory, Size, Number, Scalar | None], None],
    ) -> None:
        self.shape, self.dtype = shape, buffer.dtype
        self._buffer, self._load, self._store = buffer, load, store

    def _offset(self, index: Size | Shape) -> Size:
        if not isinstance(index, tuple):
            return index
        if len(index) != len(self.shape):
            raise Error(f"{self._buffer.name} has {len(self.shape)} axes, not {len(index)}")
        return flatten(index, dense_strides(self.shape))

    def __getitem__(self, index: Size | Shape) -> Scalar:
        return self._load(self, self._offset(index))

    def __setitem__(self, index: Size | Shape, value: Number) -> None:
        self._store(self, self._offset(index), value, None)

    def store(self, index: Size | Shape, value: Number, where: Scalar) -> None:
        """Writes only where the boolean `where` holds, also inside a vector loop."""
        self._store(self, self._offset(index), value, where)
