"""Operator overloading on graph values, for converters that compute long formulas."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from anyshape.dims import Size
from anyshape.graph import DType, Value
from anyshape.primitives import GraphBuilder
from anyshape.primitives.views import Copy

Term: TypeAlias = "Formula | Value | Size | float"


@dataclass(frozen=True, eq=False)
class Formula:
    """A tensor and the builder that extends it. A size goes on the right of an operator."""

    b: GraphBuilder
    value: Value

    def apply(self, function: str, *others: Term) -> Formula:
        return self._of(function, self, *others)

    def _of(self, function: str, *terms: Term) -> Formula:
        operands = [term.value if isinstance(term, Formula) else term for term in terms]
        return Formula(self.b, self.b.apply(function, *operands))

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no truth value while compiling")

    def __add__(self, other: Term) -> Formula:
        return self._of("add", self, other)

    def __radd__(self, other: float) -> Formula:
        return self._of("add", other, self)

    def __sub__(self, other: Term) -> Formula:
        return self._of("sub", self, other)

    def __rsub__(self, other: float) -> Formula:
        return self._of("sub", other, self)

    def __mul__(self, other: Term) -> Formula:
        return self._of("mul", self, other)

    def __rmul__(self, other: float) -> Formula:
        return self._of("mul", other, self)

    def __truediv__(self, other: Term) -> Formula:
        return self._of("div", self, other)

    def __rtruediv__(self, other: float) -> Formula:
        return self._of("div", other, self)

    def __neg__(self) -> Formula:
        return self._of("neg", self)

    def __abs__(self) -> Formula:
        return self._of("abs", self)

    def __lt__(self, other: Term) -> Formula:
        return self._of("lt", self, other)

    def __le__(self, other: Term) -> Formula:
        return self._of("le", self, other)

    def __gt__(self, other: Term) -> Formula:
        return self._of("lt", other, self)

    def __ge__(self, other: Term) -> Formula:
        return self._of("le", other, self)

    def __and__(self, other: Term) -> Formula:
        return self._of("and", self, other)

    def __or__(self, other: Term) -> Formula:
        return self._of("or", self, other)

    def __invert__(self) -> Formula:
        return self._of("not", self)

    def choose(self, then: Term, otherwise: Term) -> Formula:
        return self._of("select", self, then, otherwise)

    def max(self, other: Term) -> Formula:
        return self._of("max", self, other)

    def min(self, other: Term) -> Formula:
        return self._of("min", self, other)

    def clip(self, low: Term, high: Term) -> Formula:
        return self.max(low).min(high)

    def to(self, dtype: DType) -> Formula:
        return Formula(self.b, self.b.cast(self.value, dtype))

    def stored(self) -> Formula:
        """Materializes the tensor, so that it is not recomputed for each element that reads it."""
        return Formula(self.b, self.b.emit(Copy(), self.value))

    def reshape(self, *shape: Size) -> Formula:
        return Formula(self.b, self.b.reshape(self.value, shape))

    def slice(self, axis: int, start: Size, count: Size = 1, step: Size = 1) -> Formula:
        return Formula(self.b, self.b.slice(self.value, axis, start, count, step))

    def reduce(self, kind: str, *axes: int, keepdims: bool = True) -> Formula:
        return Formula(self.b, self.b.reduce(kind, self.value, axes, keepdims))
