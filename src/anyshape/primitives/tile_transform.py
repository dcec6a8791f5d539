"""The tile transform of Winograd convolution: a constant matrix applied to each axis of a tile."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anyshape.dims import Facts, dense_strides, flatten, product
from anyshape.graph import Array, TensorType
from anyshape.loops import Buffer, Kernel, LoopKernel, Nest, Term, TermBuilder
from anyshape.primitives.base import Site, Standalone, replaced


@dataclass(frozen=True)
class TileTransform(Standalone):
    """`y[i, j, ...]` is the sum of `matrix[i][a] * matrix[j][b] * x[a, b, ...]`.

    One step of its nest reads a whole tile and writes a whole tile, so partial sums are shared.
    With `spare`, each `y[i, j]` is flat and ends in so many elements that must not be read. They
    keep the stores of a step from falling into one cache set.
    """

    matrix: tuple[tuple[float, ...], ...]
    spare: int = 0
    line: int | None = None  # if given, a tile is only a line along this axis

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (x,) = operands
        if self.line is not None:
            return TensorType(x.dtype, replaced(x.shape, self.line, len(self.matrix)))
        assert x.shape[:2] == (len(self.matrix[0]),) * 2
        each = (product(x.shape[2:]) + self.spare,) if self.spare else x.shape[2:]
        return TensorType(x.dtype, (len(self.matrix), len(self.matrix), *each))

    def evaluate(self, *operands: Array) -> Array:
        (x,) = operands
        if self.line is not None:
            y = np.tensordot(self.matrix, x, (1, self.line))
            return np.moveaxis(y, 0, self.line).astype(x.dtype)
        y = np.asarray(np.einsum("ia,jb,ab...->ij...", self.matrix, self.matrix, x), x.dtype)
        if self.spare:
            return np.pad(y.reshape(*y.shape[:2], -1), [(0, 0), (0, 0), (0, self.spare)])
        return y

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        if self.line is None:
            return LoopKernel((self._squares(site, result),))
        return LoopKernel((self._lines(site, result, self.line),))

    def _lines(self, site: Site, result: Buffer, axis: int) -> Nest:
        terms, strides = site.terms, dense_strides(site.result.shape)
        axes, index = terms.domain(replaced(site.result.shape, axis, 1))
        line = [site.read(0, replaced(index, axis, a)) for a in range(len(self.matrix[0]))]
        offsets = (flatten(replaced(index, axis, i), strides) for i in range(len(self.matrix)))
        stores = (
            terms.store(result, offset, _weighted(terms, weights, line), axes)
            for offset, weights in zip(offsets, self.matrix, strict=True)
        )
        return Nest(axes, tuple(stores))

    def _squares(self, site: Site, result: Buffer) -> Nest:
        terms, shape = site.terms, site.operands[0].shape[2:]
        axes, index = terms.domain(shape)
        strides = (*dense_strides(site.result.shape)[:2], *dense_strides(shape))
        sides = range(len(self.matrix[0]))
        tile = [[site.read(0, (a, b, *index)) for b in sides] for a in sides]
        halfway = [[_weighted(terms, weights, row) for row in tile] for weights in self.matrix]
        stores = (
            terms.store(
                result,
                flatten((i, j, *index), strides),
                _weighted(terms, weights, column),
                axes,
            )
            for j, column in enumerate(halfway)
            for i, weights in enumerate(self.matrix)
        )
        return Nest(axes, tuple(stores))


def _weighted(terms: TermBuilder, weights: Sequence[float], values: Sequence[Term]) -> Term:
    """The weighted sum. Values with weights of one magnitude are combined, then scaled once."""
    groups: dict[float, tuple[float, Term]] = {}
    for weight, value in zip(weights, values, strict=True):
        if abs(weight) in groups:
            first, total = groups[abs(weight)]
            groups[abs(weight)] = (
                first,
                terms.apply("add" if weight == first else "sub", total, value),
            )
        elif weight:
            groups[abs(weight)] = weight, value
    parts = (
        total if weight == 1 else terms.apply("mul", total, terms.literal(weight, total.dtype))
        for weight, total in groups.values()
    )
    return functools.reduce(functools.partial(terms.apply, "add"), parts)
