"""Packs one panel of a matrix that is stored as plain rows or columns, such as a live weight.

The matrix is not ours, so nothing beyond its edges is read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.micro_kernel import MicroKernel
from anyshape.backends.cpu.panel_readers import LINE_BYTES, Matrix
from anyshape.backends.cpu.transposition import transposed
from anyshape.backends.llvm.ir import I64, U8, VOID, Function, Value
from anyshape.loops.kernels import Lines

# How many lines of a matrix a reader prefetches ahead, where each is only a panel wide.
LINES_AHEAD = 24


def vector_steps(count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """Emits a loop over whole vectors and then a masked step, and yields inside each."""
    fn, whole = count.fn, count & -lanes
    with fn.loop(0, whole, lanes, opaque=True) as k:
        yield k, None
    with fn.when(whole < count):
        yield whole, lanes_below(count - whole, lanes)


@dataclass(frozen=True)
class StridedPacker:
    micro: MicroKernel  # has the format of the matrix
    lines: Lines

    def call(self, b: Matrix, inner: Value, columns: Value, panel: Value) -> None:
        """Writes `inner` terms of `columns` columns to `panel`, rounded up to whole vectors."""
        name = f"pack_{self.lines}_{self.micro.format}_{self.micro.tile.width}"
        body = self._transpose if self.lines.are_columns else self._copy
        inner.fn.call_routine(name, VOID, [*b, inner, columns, panel], body)

    def reorder(self, rows: Value, count: Value) -> None:
        """Brings `count` elements of left `rows` into the order of the stored terms instead."""
        name = f"reorder_{self.lines}_{self.micro.dot}"
        rows.fn.call_routine(name, VOID, [rows, count], self._reorder)

    def _reorder(self, fn: Function) -> None:
        (rows, count), element, order = fn.parameters, self.micro.element, self.lines.positions
        table, before = fn.address_of(fn.module.table(order)), fn.stack(element, len(order))
        with fn.loop(0, count, len(order)) as first:
            group = fn.at(rows, first, element)
            fn.copy(before, group, fn.constant(len(order) * element.bytes, I64))
            with fn.loop(0, len(order)) as n:
                source = fn.at(before, fn.load(fn.at(table, n, I64), I64), element)
                fn.store(fn.at(group, n, element), fn.load(source, element))

    def _load(self, start: Value, offset: Value | int, mask: Value | None) -> Value:
        fn, stored = start.fn, self.micro.format.dtype
        vector = scalars.memory_type(stored).times(self.micro.tile.lanes)
        return scalars.from_memory(fn.load(fn.at(start, offset, vector), vector, mask), stored)

    def _copy(self, fn: Function) -> None:
        b, stride, inner, columns, panel = fn.parameters
        tile, stored = self.micro.tile, scalars.memory_type(self.micro.format.dtype)
        for is_whole in fn.either(columns.eq(tile.width)):
            with fn.loop(0, inner) as k:
                line, ahead = (fn.at(b, (k + n) * stride, stored) for n in (0, LINES_AHEAD))
                for offset in range(0, tile.width * stored.bytes, LINE_BYTES):
                    fn.prefetch(fn.at(ahead, offset, U8), level=2)
                for first in range(0, tile.width, tile.lanes):
                    mask = None if is_whole else lanes_below(columns - first, tile.lanes)
                    place = fn.at(panel, k * tile.width + first, self.micro.element)
                    fn.store(place, self._load(line, first, mask))

    def _transpose(self, fn: Function) -> None:
        b, stride, inner, columns, panel = fn.parameters
        tile, stored = self.micro.tile, scalars.memory_type(self.micro.format.dtype)
        with fn.loop(0, tile.width, tile.lanes) as first:
            # Lanes past the last column repeat it.
            numbers = [fn.min(first + n, columns - 1) for n in range(tile.lanes)]
            starts = [fn.at(b, number * stride, stored) for number in numbers]
            # The micro-kernel prefetches past this part, since it has work to do meanwhile.
            ahead = fn.at(b, fn.min(first + tile.lanes, tile.width - tile.lanes) * stride, stored)
            for k, mask in vector_steps(inner, tile.lanes):
                square = transposed([self._load(start, k, mask) for start in starts])
                for n, (line, vector) in enumerate(zip(self._places(k), square, strict=True)):
                    fn.prefetch(fn.at(ahead, stride * n + k, stored), level=2)
                    fn.store(fn.at(panel, line + first, self.micro.element), vector)

    def _places(self, k: Value) -> list[Value]:
        """Returns where the lines of the panel start that a vector of stored terms at `k` fills."""
        fn, tile, order = k.fn, self.micro.tile, self.lines.positions
        if self.lines.taps == 1:
            return [k * tile.width + n * tile.width for n in range(tile.lanes)]
        padded = [*order, *range(len(order), len(order) + -len(order) % tile.lanes)]
        table = fn.address_of(fn.module.table([position * tile.width for position in padded]))
        within = k % len(order)
        entries = (fn.at(fn.at(table, within, I64), n, I64) for n in range(tile.lanes))
        return [(k - within) * tile.width + fn.load(entry, I64) for entry in entries]
