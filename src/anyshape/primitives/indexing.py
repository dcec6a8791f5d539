"""Gather and scatter: primitives that address elements by the values of other tensors.

An index counts from the end if it is negative, and fails the run if it is out of range.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape, Size, dense_strides, flatten, le, lt, product, symbols_of
from anyshape.graph import Array, DType, TensorType
from anyshape.graph.dtypes import FLOAT64, INT64, is_float, is_integer, widened
from anyshape.loops import Buffer, Index, Kernel, LoopKernel, Nest, Store
from anyshape.loops.functions import FUNCTIONS
from anyshape.loops.terms import Indirect, walk
from anyshape.primitives.base import (
    DataError,
    Fusible,
    Site,
    Standalone,
    expect,
    numbers,
    replaced,
    require_same_dtype,
    require_same_shape,
)

if TYPE_CHECKING:
    from anyshape.loops import Term

OUT_OF_RANGE = "index {value} is out of range for an axis of size {limit}"
_NEGATIVE = "index {value} is out of range: it cannot be negative"
_BEYOND_INT64 = "an index of 2**63 or more is out of range for an axis of size {limit}"


def valid_positions(indices: Array, size: int) -> Array:
    wide = indices.astype(INT64)
    if (bad := (wide < (0 if indices.dtype == np.uint64 else -size)) | (wide >= size)).any():
        raise DataError(OUT_OF_RANGE.format(value=indices[bad][0], limit=size))
    return np.where(wide < 0, wide + size, wide)


def _position(site: Site, operand: int, index: Sequence[Size], size: Size) -> Size:
    """An element of an index operand, as a position that is valid unless the axis is empty."""
    terms, facts = site.terms, site.terms.facts
    given, zero = terms.convert(site.read(operand, index), INT64), terms.literal(0, INT64)
    if site.operands[operand].dtype == np.uint64:
        given = site.checked(given, terms.apply("le", zero, given), operand, _BEYOND_INT64, size)
    # A loaded position must stay one `Indirect` symbol: threads split a scatter's rows by it.
    if isinstance(given, Index) and not given.inputs:
        for position in (given.size, given.size + size):
            if facts.proves(le(0, position)) and facts.proves(lt(position, size)):
                return position
    limit = terms.index(size)
    ok = terms.apply(
        "and", terms.apply("le", terms.index(-size), given), terms.apply("lt", given, limit)
    )
    checked = site.checked(given, ok, operand, OUT_OF_RANGE, size)
    wrapped = terms.apply(
        "select", terms.apply("lt", checked, zero), terms.apply("add", checked, limit), checked
    )
    return terms.indirect(terms.apply("select", ok, wrapped, zero), size)


def _after_checks(site: Site, element: Term, positions: Sequence[Size]) -> Term:
    """`element`, made to depend on each loaded position, and so on its check.

    Along an axis of size 1 or a broadcast one, the position is unused and its check is dead code.
    """
    terms = site.terms
    loaded = [s.term for size in positions for s in symbols_of(size) if isinstance(s, Indirect)]
    reached = set(walk([element])) if loaded else set()
    for term in loaded:
        if term not in reached:
            element = terms.apply("select", terms.apply("eq", term, term), element, element)
    return element


def _expect_indices(facts: Facts, indices: Sequence[TensorType]) -> None:
    for operand in indices:
        expect(is_integer(operand.dtype), facts, f"indices cannot be {operand.dtype}")
        require_same_shape(facts, operand.shape, indices[0].shape, "index tensors")


@dataclass(frozen=True)
class NotNegative(Fusible):
    """The identity on indices that may not count from the end. A negative one fails the run."""

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        _expect_indices(facts, operands)
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        (indices,) = operands
        if (indices < 0).any():
            raise DataError(_NEGATIVE.format(value=indices.min()))
        return indices

    def lower(self, site: Site, index: Shape) -> Term:
        terms = site.terms
        given = terms.convert(site.read(0, index), INT64)
        ok = terms.apply("le", terms.literal(0, INT64), given)
        return terms.convert(site.checked(given, ok, 0, _NEGATIVE), site.result.dtype)


@dataclass(frozen=True)
class Gather(Fusible):
    """TensorFlow's GatherV2 on (params, indices), with `0 <= batch_dims <= axis`."""

    axis: int
    batch_dims: int = 0
    moved_operands = slice(1)

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        params, indices = operands
        _expect_indices(facts, [indices])
        shared = self.batch_dims
        require_same_shape(facts, params.shape[:shared], indices.shape[:shared], "batch axes")
        return TensorType(params.dtype, replaced(params.shape, self.axis, *indices.shape[shared:]))

    def evaluate(self, *operands: Array) -> Array:
        params, indices = operands
        positions = valid_positions(indices, params.shape[self.axis])
        shape = replaced(params.shape, self.axis, *indices.shape[self.batch_dims :])
        result = np.empty(numbers(shape), params.dtype)
        for batch in np.ndindex(params.shape[: self.batch_dims]) if result.size else ():
            result[batch] = np.take(params[batch], positions[batch], self.axis - self.batch_dims)
        return result

    def lower(self, site: Site, index: Shape) -> Term:
        params, indices = site.operands
        end = self.axis + len(indices.shape) - self.batch_dims
        size = params.shape[self.axis]
        position = _position(site, 1, (*index[: self.batch_dims], *index[self.axis : end]), size)
        element = site.read(0, (*index[: self.axis], position, *index[end:]), [size - 1])
        return _after_checks(site, element, [position])


@dataclass(frozen=True)
class Reindex(Fusible):
    """A gather by int64 positions that a pass has made: none repeats, and none needs a check.

    The position -1 gives zeros.
    """

    axis: int

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return Gather(self.axis).infer(facts, *operands)

    def evaluate(self, *operands: Array) -> Array:
        x, positions = operands
        zeros = np.zeros(numbers(replaced(x.shape, self.axis, 1)), x.dtype)
        return np.take(np.concatenate([x, zeros], self.axis), positions, self.axis)

    def lower(self, site: Site, index: Shape) -> Term:
        (x, positions), terms = site.operands, site.terms
        end, size = self.axis + len(positions.shape), x.shape[self.axis]
        given, zero = site.read(1, index[self.axis : end]), terms.literal(0, INT64)
        position = terms.indirect(terms.apply("max", given, zero), size)
        element = site.read(0, (*index[: self.axis], position, *index[end:]), [size - 1])
        is_given = terms.apply("le", zero, given)
        return terms.apply("select", is_given, element, terms.literal(0, x.dtype))


@dataclass(frozen=True)
class Take(Fusible):
    """NumPy's `x[i, j, ...]` on (x, i, j, ...): one index tensor per axis, all of one shape."""

    moved_operands = slice(1)

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        x, *indices = operands
        expect(len(indices) == len(x.shape) > 0, facts, "there must be one index for each axis")
        _expect_indices(facts, indices)
        return TensorType(x.dtype, indices[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        x, *indices = operands
        return np.asarray(x[tuple(map(valid_positions, indices, x.shape))], x.dtype)

    def lower(self, site: Site, index: Shape) -> Term:
        shape = site.operands[0].shape
        positions = [_position(site, 1 + axis, index, size) for axis, size in enumerate(shape)]
        element = site.read(0, positions, [size - 1 for size in shape])
        return _after_checks(site, element, positions)


@dataclass(frozen=True)
class Scatter(Standalone):
    """A copy of x after `x[i, j, ...] = updates`, on (x, updates, i, j, ...).

    Updates apply in row-major order, through the function `combine` if there is one. A sum
    is rounded after each update, as in PyTorch and onnxruntime, unless it is `precise`.
    """

    combine: str | None = None
    precise: bool = False
    moved_operands = slice(2)

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        x, updates, *indices = operands
        expect(len(indices) == len(x.shape) > 0, facts, "there must be one index for each axis")
        _expect_indices(facts, indices)
        require_same_dtype(facts, [x, updates])
        require_same_shape(facts, updates.shape, indices[0].shape, "updates and indices")
        if self.combine:
            defined = FUNCTIONS[self.combine].takes(x.dtype)
            expect(defined, facts, f"{self.combine} is not defined on {x.dtype}")
        return x

    def evaluate(self, *operands: Array) -> Array:
        x, updates, *indices = operands
        result = x.astype(self.accumulator(x.dtype))
        where = tuple(p.ravel() for p in map(valid_positions, indices, x.shape))
        if self.combine:
            FUNCTIONS[self.combine].on_arrays.at(result, where, updates.ravel())  # type: ignore[attr-defined]
        else:
            result[where] = updates.ravel()
        return result.astype(x.dtype, copy=False)

    def accumulator(self, dtype: DType) -> DType:
        """The type in which updates of `dtype` are combined."""
        if self.combine is None or not is_float(dtype):
            return dtype
        return FLOAT64 if self.precise else widened(dtype)

    def evaluate_sizes(
        self, facts: Facts, types: Sequence[TensorType], *operands: Array
    ) -> Array | None:
        return None if self.combine else super().evaluate_sizes(facts, types, *operands)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms = site.terms
        x, updates = site.operands[:2]
        strides = dense_strides(x.shape)
        axes, index = terms.domain(x.shape)
        offset, value = flatten(index, strides), site.read(0, index)
        in_place = value is terms.load(result, offset)
        copy = () if in_place else (Nest(axes, (terms.store(result, offset, value, axes),)),)

        site.next_nest()
        axes, index = terms.domain(updates.shape)
        positions = [_position(site, 2 + axis, index, size) for axis, size in enumerate(x.shape)]
        offset, when = flatten(positions, strides), terms.unproved([product(x.shape) - 1])
        value = site.read(1, index)
        if self.combine:
            value = terms.apply(self.combine, terms.reload(result, offset, when, axes), value)
        store: Store = terms.store(result, offset, value, axes, when)
        # Updates cannot collide along an axis that is itself one of the positions.
        ordered = frozenset(axis for axis in axes if axis.size not in positions)
        return LoopKernel((*copy, Nest(axes, (store,), ordered)))
