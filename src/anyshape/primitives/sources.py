"""Primitives without operands: constants, live parameters, tensors of sizes, and iota."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.dims import Facts, Shape, Size, dense_strides, flatten, if_nonnegative
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import INT32, INT64, first_element, is_computable
from anyshape.primitives.base import Fusible, Primitive, Site, numbers

if TYPE_CHECKING:
    from anyshape.loops import Term

# Larger constants are never inspected: they are data, so layers that differ in them share code.
SMALL_CONSTANT = 256


@dataclass(frozen=True, eq=False)
class Constant(Fusible):
    array: Array
    is_data: bool = False  # kernels load it, however simple it is, and so fit other layers too

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def evaluate(self, *operands: Array) -> Array:
        return self.array

    @functools.cached_property
    def formula(self) -> tuple[bytes, tuple[int, ...]] | None:
        """The first element and the step on each axis, if the elements are affine in the index.

        Such a constant needs no load. A uniform one has an empty tuple of steps.
        """
        array = self.array
        if self.is_data or not (0 < array.size <= SMALL_CONSTANT and is_computable(array.dtype)):
            return None
        first = first_element(array).tobytes()
        steps = [] if array.tobytes() == first * array.size else _arithmetic_steps(array)
        return None if steps is None else (first, tuple(steps))

    @property
    def attributes(self) -> dict[str, Any]:
        return {"array": self.array}

    def lower(self, site: Site, index: Shape) -> Term:
        array, terms = self.array, site.terms
        if self.formula is None:
            return site.storage()
        first, steps = first_element(array).item(), self.formula[1]
        if steps:
            return terms.convert(terms.index(first + flatten(index, steps)), array.dtype)
        return terms.literal(first, array.dtype)


def _arithmetic_steps(array: Array) -> list[int] | None:
    """The step along each axis, if `array` is a folded range: a gather by it is a plain view."""
    if array.dtype not in (INT32, INT64) or np.abs(array.astype(float)).max() >= 2**31:
        return None
    changes = [np.diff(array.astype(INT64), axis=axis) for axis in range(array.ndim)]
    steps = [int(first_element(change)) if change.size else 0 for change in changes]
    return steps if all((c == step).all() for c, step in zip(changes, steps, strict=True)) else None


@dataclass(frozen=True)
class Parameter(Primitive):
    """A live weight: the dense tensor at the address in entry `number` of the module's table."""

    number: int
    type: TensorType

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Sizes(Fusible):
    """A small integer or boolean tensor whose elements are sizes, in row-major order."""

    elements: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self, *operands: Array) -> Array:
        return np.array(self.elements, INT64).astype(self.dtype).reshape(self.shape)

    def lower(self, site: Site, index: Shape) -> Term:
        position = flatten(index, dense_strides(self.shape))
        return site.terms.convert(
            site.terms.index(_element_at(position, self.elements)), self.dtype
        )


def _element_at(position: Size, elements: Shape) -> Size:
    """`elements[position]`: affine if they rise evenly, else a balanced tree of conditionals."""
    first, half = elements[0], len(elements) // 2
    step = elements[1] - first if half else 0
    if (
        isinstance(step, int)
        and abs(step) < 2**31
        and all(element == first + n * step for n, element in enumerate(elements))
    ):
        return first + position * step
    low = _element_at(position, elements[:half])
    high = _element_at(position - half, elements[half:])
    return if_nonnegative(position - half, high, low)


@dataclass(frozen=True)
class Iota(Fusible):
    """The int64 vector `0, 1, ..., count - 1`."""

    count: Size

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(INT64, (self.count,))

    def evaluate(self, *operands: Array) -> Array:
        return np.arange(*numbers([self.count]), dtype=INT64)

    def lower(self, site: Site, index: Shape) -> Term:
        return site.terms.index(index[0])
