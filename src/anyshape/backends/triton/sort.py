"""The Triton sort template, a rank sort: an element's place is the count of those before it.

That is quadratic, but stable, needs no workspace, and keeps every core busy on a single row.
"""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.backends.triton import scalars
from anyshape.backends.triton.points import Point, Tile
from anyshape.backends.triton.routines import Routine, Scene, Writer, fitted
from anyshape.backends.triton.values import I64, Variable, all_of
from anyshape.dims import dense_strides, flatten
from anyshape.loops import Axis, SortKernel

_SIDE = 64


def sort_routines(kernel: SortKernel, scene: Scene) -> Iterator[Routine]:
    (key,) = kernel.fill.stores[0].operands
    (axis,) = kernel.fill.axes or (Axis.over(1, 0),)
    lanes, writer = fitted(scene.most([axis]), _SIDE, 2), Writer(scene, "sort", 2)
    with Point(writer, _SIDE).tiled(Tile(kernel.rows), Tile([axis], lanes)) as point:
        fn, own = point.fn, point.runs[axis]
        mine = point.value(key)
        counts = Variable(fn.constant(0, own.flat.type, (lanes, lanes)))
        with point.loop(axis, lanes) as inner:
            theirs, other = inner.value(key), inner.runs[axis]
            is_before = (theirs < mine) | (theirs.eq(mine) & (other.flat < own.flat))
            counted = all_of(is_before, other.mask)
            assert counted is not None
            counts.set(counts.get() + counted.to(own.flat.type))
        place = scalars.fold("sum", counts.get()).to(I64)
        strides = dense_strides([*(row.extent for row in kernel.rows), kernel.count])
        start = flatten([row.size for row in kernel.rows], strides[:-1])
        is_kept = all_of(own.mask, place < point.size(kernel.count, I64))
        fn.store(
            point.address(writer.pointers[kernel.result], start) + place, own.flat.to(I64), is_kept
        )
    yield writer.finish([scene.opaque(kernel.count) - 1])
