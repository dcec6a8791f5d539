"""Prefetches for nests over images, whose order of accesses hides their streams from the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.frame import Task
from anyshape.backends.cpu.panel_readers import LINE_BYTES
from anyshape.backends.cpu.points import Point
from anyshape.backends.llvm.sizes import Sizes
from anyshape.dims import Size, ceildiv
from anyshape.loops import Axis, Load, Store
from anyshape.loops.access import is_plain, local_part, stride_along, with_axes
from anyshape.loops.schedule import Loop, evaluations
from anyshape.loops.terms import Reduce

_BYTES_AHEAD = 2048
_ROWS_AHEAD = 8  # where a loop takes only a short piece of each row
_MOST_STREAMS = 8
_MOST_STEP = 2  # a longer one may skip whole lines


def prefetch_pixels(task: Task, loop: Loop, along: Axis, points: Sequence[Point]) -> None:
    """Prefetches what later `points` of a vector loop are the first to touch.

    `along` is the axis of the loop around it.
    """
    fn, lanes = task.fn, points[0].lanes
    items = [item for item, _ in evaluations(loop.steps)]
    reduced = [item.axis for item in items if isinstance(item, Reduce)]
    accesses = [x for x in items if isinstance(x, Load | Store) and is_plain(x.offset)]
    if not lanes or len(accesses) > _MOST_STREAMS:
        return
    for access in accesses:
        step, pitch = (stride_along(access.offset, axis) for axis in (loop.axis, along))
        taps = {tap: _newest(access, tap) for tap in reduced if tap in access.axes}
        if not (
            isinstance(step, int)
            and 0 < step <= _MOST_STEP
            and pitch not in (None, 0)
            and all(taps.values())
        ):
            continue
        assert pitch is not None
        element = scalars.memory_type(access.dtype)
        ahead: Size = _BYTES_AHEAD // element.bytes
        if isinstance(pitch, int):
            ahead = ceildiv(ahead, abs(pitch) * len(points)) * pitch * len(points)
        elif isinstance(loop.axis.extent, int):
            ahead = _ROWS_AHEAD * pitch
        for point, places in itertools.product(points, itertools.product(*taps.values())):
            offset = point.offset(with_axes(access.offset, dict(zip(taps, places, strict=True))))
            sizes = Sizes(fn, {**point.sizes.values, loop.axis: lanes.first})
            start = fn.at(task.pointers[access.buffer], sizes(local_part(offset)), element)
            for lane in range(0, step * lanes.count, LINE_BYTES // element.bytes):
                place = fn.at(start, sizes(offset - local_part(offset) + ahead + lane), element)
                fn.prefetch(place, writes=isinstance(access, Store))


def _newest(access: Load | Store, tap: Axis) -> range:
    """Returns the positions of `tap` that the window before did not read."""
    own = stride_along(access.offset, tap)
    if not isinstance(tap.extent, int) or own is None:
        return range(0)
    strides = (stride_along(access.offset, axis) for axis in access.axes if axis is not tap)
    count = _MOST_STEP if own != 1 and own * _MOST_STEP in strides else 1
    return range(max(tap.extent - count, 0), tap.extent)
