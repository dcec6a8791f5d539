"""Reductions and scans along axes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from anyshape.dims import Facts, Shape, ceildiv, dense_strides, flatten, maximum, minimum
from anyshape.graph import Array, TensorType
from anyshape.graph.dtypes import FLOAT64, is_float
from anyshape.loops import Buffer, Kernel, LoopKernel, Nest
from anyshape.loops.functions import FUNCTIONS, REDUCTIONS, identity_of
from anyshape.loops.row_kernels import ScanKernel
from anyshape.primitives.base import Fusible, Site, Standalone, expect, replaced

if TYPE_CHECKING:
    from anyshape.loops import Term

_SCANNED_COLUMNS = 512  # by one task


def _expect_defined(facts: Facts, kind: str, x: TensorType) -> None:
    if not FUNCTIONS[REDUCTIONS[kind]].takes(x.dtype):
        expect(False, facts, f"{kind} is not defined on {x.dtype}")


@dataclass(frozen=True)
class Reduce(Fusible):
    """One of `REDUCTIONS` over ascending `axes`, which stay with size 1."""

    kind: str
    axes: tuple[int, ...]

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        _expect_defined(facts, self.kind, x)
        return TensorType(x.dtype, tuple(1 if a in self.axes else n for a, n in enumerate(x.shape)))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        combine = (
            np.fmax if self.kind == "max_number" else FUNCTIONS[REDUCTIONS[self.kind]].on_arrays
        )
        wide = x.astype(np.float64) if is_float(x.dtype) else x
        start = wide.dtype.type(identity_of(self.kind, x.dtype))
        result = combine.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=start)  # type: ignore[union-attr]
        return np.asarray(result, x.dtype)

    def evaluate_sizes(
        self, facts: Facts, types: Sequence[TensorType], *operands: Array
    ) -> Array | None:
        (x,) = operands
        combine = FUNCTIONS[REDUCTIONS[self.kind]].on_sizes
        if combine is None or not x.size or types[0].dtype.itemsize == 4:
            return None
        fold = np.frompyfunc(combine, 2, 1)
        return functools.reduce(lambda y, axis: fold.reduce(y, axis, keepdims=True), self.axes, x)

    def lower(self, site: Site, index: Shape) -> Term:
        shape = site.operands[0].shape
        loops = {axis: site.new_axis(shape[axis]) for axis in self.axes if shape[axis] != 1}
        term = site.read(0, [loops[a].size if a in loops else i for a, i in enumerate(index)])
        for axis in reversed(loops.values()):
            term = site.terms.reduce(self.kind, axis, term)
        return term


@dataclass(frozen=True)
class OverlapAdd(Fusible):
    """Sums along the axis `taps`, with tap `t` moved `t` places along the later `axis`."""

    taps: int
    axis: int

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        _expect_defined(facts, "sum", x)
        length = maximum(x.shape[self.axis] + x.shape[self.taps] - 1, 0)
        return TensorType(x.dtype, replaced(replaced(x.shape, self.axis, length), self.taps))

    def evaluate(self, *operands: Array) -> Array:
        x = np.moveaxis(operands[0], (self.taps, self.axis), (0, 1))
        total = np.zeros((max(sum(x.shape[:2]) - 1, 0), *x.shape[2:]), x.dtype)
        for start, tap in enumerate(x):
            total[start : start + len(tap)] += tap
        return np.moveaxis(total, 0, self.axis - 1)

    def lower(self, site: Site, index: Shape) -> Term:
        terms, shape = site.terms, site.operands[0].shape
        tap = site.new_axis(shape[self.taps])
        index = (*index[: self.taps], tap.size, *index[self.taps :])
        place = index[self.axis] - tap.size
        inside = terms.unproved([place, shape[self.axis] - 1 - place])
        element = site.read(0, replaced(index, self.axis, place), inside)
        zero = terms.literal(0, site.result.dtype)
        return terms.reduce("sum", tap, terms.choose(inside, element, zero))


@dataclass(frozen=True)
class Cumulative(Standalone):
    """The inclusive running `sum`, `prod`, `max` or `min` along `axis`. A CPU runs a `Scan`."""

    kind: str
    axis: int

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        _expect_defined(facts, self.kind, operands[0])
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        combine = FUNCTIONS[REDUCTIONS[self.kind]].on_arrays
        wide = FLOAT64 if is_float(x.dtype) else x.dtype
        return np.asarray(combine.accumulate(x.astype(wide), self.axis, wide), x.dtype)  # type: ignore[attr-defined]

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, x = site.terms, site.operands[0]
        axes, index = terms.domain(x.shape)
        strides = dense_strides(x.shape)
        offset, place = flatten(index, strides), index[self.axis]
        value = site.read(0, index)
        if place != 0:
            before = terms.reload(result, offset - strides[self.axis], (place - 1,), axes)
            value = terms.choose(
                [place - 1], terms.apply(REDUCTIONS[self.kind], before, value), value
            )
        ordered = frozenset(axis for axis in axes if axis.size == place)
        return LoopKernel((Nest(axes, (terms.store(result, offset, value, axes),), ordered),))


@dataclass(frozen=True)
class Scan(Standalone):
    """A CPU's form of `Cumulative`, on `[rows..., steps, columns]`."""

    kind: str

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: Array) -> Array:
        return Cumulative(self.kind, -2).evaluate(*operands)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, (*outer, length, width) = site.terms, site.operands[0].shape
        rows, row = terms.domain(outer)
        step = terms.axis(length, set(rows))
        columns, (column,) = terms.domain([width], [*rows, step])
        blocks = terms.axis(ceildiv(width, _SCANNED_COLUMNS), {*rows, step, *columns})
        pitch, axes = minimum(width, _SCANNED_COLUMNS), (step, *columns)
        element = site.read(0, (*row, step.size, column))
        store = terms.store(Buffer(result.dtype, "tile"), step.size * pitch + column, element, axes)
        across = columns[0] if columns else None
        fill = Nest(axes, (store,))
        return ScanKernel(self.kind, (*rows, blocks), step, across, pitch, fill, result)
