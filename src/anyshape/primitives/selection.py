"""Primitives that select positions: by order, by a mask, and by non-maximum suppression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from anyshape.dims import Facts, Size, le
from anyshape.graph import Array, TensorType
from anyshape.graph.dtypes import BOOL, INT32, INT64
from anyshape.loops import Buffer, Kernel, Nest, SortKernel
from anyshape.loops.row_kernels import CompactKernel, SuppressionKernel, overlap
from anyshape.loops.scalar_builder import NUMPY
from anyshape.primitives.base import Site, Standalone, numbers, replaced


@dataclass(frozen=True)
class ArgSort(Standalone):
    """The positions of the first `count` elements of the last axis in ascending stable order.

    The operand is int32 or int64: `GraphBuilder.sort_keys` maps every other dtype to those.
    """

    count: Size
    merges: bool = False  # a GPU's kernel for long rows, which needs a workspace

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        (keys,) = operands
        assert keys.dtype in (INT32, INT64)
        facts.require(le(0, self.count), "the number of elements to select cannot be negative")
        facts.require(le(self.count, keys.shape[-1]), "cannot select more elements than there are")
        return TensorType(INT64, replaced(keys.shape, len(keys.shape) - 1, self.count))

    def evaluate(self, *operands: Array) -> Array:
        (count,) = numbers([self.count])
        return np.argsort(operands[0], kind="stable")[..., :count].astype(INT64)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, shape = site.terms, site.operands[0].shape
        axes, index = terms.domain(shape)
        rows = axes[: sum(size != 1 for size in shape[:-1])]
        keys = Buffer(site.operands[0].dtype, "keys")
        fill = Nest(axes[len(rows) :], (terms.store(keys, index[-1], site.read(0, index), axes),))
        runs = (Buffer(INT64, "runs"), Buffer(INT64, "other runs")) if self.merges else ()
        return SortKernel(rows, shape[-1], self.count, fill, keys, result, runs)


@dataclass(frozen=True)
class TruePositions(Standalone):
    """The ascending positions of the true elements of a vector, which must have `count` of them."""

    count: Size

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        assert operands[0].dtype == BOOL
        return TensorType(INT64, (self.count,))

    def evaluate(self, *operands: Array) -> Array:
        return np.flatnonzero(operands[0]).astype(INT64)

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, (length,) = site.terms, site.operands[0].shape
        axes, index = terms.domain([length])
        store = terms.store(Buffer(BOOL, "mask"), index[0], site.read(0, index), axes)
        return CompactKernel(length, self.count, Nest(axes, (store,)), result)


@dataclass(frozen=True)
class Suppress(Standalone):
    """Greedy non-maximum suppression: `count` boxes of each image and class, padded with -1.

    The operands are sort keys `[images, classes, boxes]`, whose largest possible value excludes a
    box; the four edges `[images, boxes]`, as `overlap` takes them; and the overlap that is allowed.
    """

    count: Size

    def infer(self, facts: Facts, *operands: TensorType) -> TensorType:
        return TensorType(INT64, (*operands[0].shape[:2], self.count))

    def evaluate(self, *operands: Array) -> Array:
        keys, *edges, allowed = operands
        picks = np.full((*keys.shape[:2], *numbers([self.count])), -1, INT64)
        for image, kind in np.ndindex(keys.shape[:2]):
            own, boxes = keys[image, kind], np.array([edge[image] for edge in edges])
            left = np.argsort(own, kind="stable")[: np.count_nonzero(own < np.iinfo(own.dtype).max)]
            for turn in range(picks.shape[2]):
                if not left.size:
                    break
                picks[image, kind, turn], left = left[0], left[1:]
                best, zero = boxes[:, picks[image, kind, turn]], np.zeros_like(allowed)
                left = left[~(overlap(NUMPY.apply, [*boxes[:, left]], [*best], zero) > allowed)]
        return picks

    def kernel(self, site: Site, result: Buffer) -> Kernel:
        terms, keys = site.terms, site.operands[0]
        rows, (image, kind) = terms.domain(keys.shape[:2])
        box = terms.axis(keys.shape[2], set(rows))
        key = site.read(0, (image, kind, box.size))
        fill = Nest((box,), (terms.store(Buffer(keys.dtype, "keys"), box.size, key, (*rows, box)),))
        site.next_nest()
        parts = [*(site.read(edge, (image, box.size)) for edge in range(1, 5)), site.read(5, ())]
        described = Buffer(parts[0].dtype, "box")
        stores = tuple(terms.store(described, n, part, ()) for n, part in enumerate(parts))
        return SuppressionKernel(rows, box, self.count, fill, Nest((), stores), result)
