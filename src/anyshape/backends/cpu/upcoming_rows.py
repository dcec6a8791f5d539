"""A matmul of many rows by small weights waits for its rows, so it prefetches those instead."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.backends.cpu.frame import Task
from anyshape.backends.cpu.points import Span
from anyshape.backends.llvm.ir import U8, Value
from anyshape.dims import Size
from anyshape.loops import Buffer, Load, MatmulKernel, Nest
from anyshape.loops.terms import walk

_MOST_SOURCES = 2


class UpcomingRows(NamedTuple):
    """A task's share of the memory that the next block of rows reads."""

    top: Value
    # Where each source's share starts, and its bytes for each of the task's own rows, if positive.
    sources: list[tuple[Value, Value]]

    def share(self, number: Value, first: Value, end: Value) -> tuple[Value, Value]:
        """Returns the address and the size of what a row tile prefetches. Sources take turns."""
        fn, (start, row_bytes), turns = first.fn, self.sources[0], len(self.sources)
        turn, count = number % turns, end - first
        for n, (other, its_bytes) in enumerate(self.sources[1:], 1):
            start, row_bytes = (
                fn.select(turn.eq(n), other, start),
                fn.select(turn.eq(n), its_bytes, row_bytes),
            )
        return fn.at(
            start, (first - self.top - turn * count) * row_bytes, U8
        ), count * turns * row_bytes


def upcoming_rows(
    kernel: MatmulKernel, task: Task, rows: Span, panel: Value, panels: Value
) -> UpcomingRows | None:
    weights = kernel.inner * kernel.column.extent * kernel.format.dtype.itemsize
    fits = task.sizes(weights) <= task.target.cache_bytes // 2
    if fits.known == 0:
        return None
    if isinstance(kernel.a, Nest):
        loads = [x for x in walk(kernel.a.stores) if isinstance(x, Load) and kernel.row in x.axes]
        if not (kernel.runs and 0 < len(loads) <= _MOST_SOURCES) or any(x.inputs for x in loads):
            return None
        sources = [(load.buffer, load.offset) for load in loads]
        # Only a window's last tap reads what no earlier row has read.
        taps = [(axis, task.sizes(axis.extent) - 1) for axis in kernel.a.axes]
    elif kernel.a.is_transposed:
        return None
    else:
        sources, taps = [(kernel.a.buffer, kernel.a.offset + kernel.row.size * kernel.a.stride)], []
    fn, count = task.fn, rows.stop - rows.start
    has_weights = (rows.start > 0) | panels.eq(1)  # the first block brings them into the cache
    is_wanted = fits & has_weights & (rows.stop < task.sizes(kernel.row.extent))
    here, beyond = task.sizes.inner(), task.sizes.inner()
    here.values.update([*taps, (kernel.row, rows.stop)])
    beyond.values.update([*taps, (kernel.row, rows.stop + count)])

    def share(buffer: Buffer, offset: Size) -> tuple[Value, Value]:
        start, end = (sizes(offset) * buffer.dtype.itemsize for sizes in (here, beyond))
        row_bytes = (end - start) / (count * panels)
        own = fn.at(task.pointers[buffer], start + row_bytes * count * panel, U8)
        return own, fn.select(is_wanted, row_bytes, 0)

    return UpcomingRows(rows.start, [share(*source) for source in sources])
