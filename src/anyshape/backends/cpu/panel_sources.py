"""Panel sources: how a right operand, however it is stored, reaches the matmul micro-kernel.

A task either packs a panel into its scratch memory, once for many row tiles, or lets each tile read
the operand in place. A row has the same sums both ways, except in the dot kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.counting import ceil_div
from anyshape.backends.cpu.dot_kernel import DotKernel, Share
from anyshape.backends.cpu.micro_kernel import MicroKernel
from anyshape.backends.cpu.panel_readers import LINE_BYTES, Addressed, Columns, Matrix, Prefetch
from anyshape.backends.cpu.strided_panels import LINES_AHEAD, StridedPacker
from anyshape.backends.cpu.transposition import transpose_square
from anyshape.backends.llvm.ir import I64, U8, Operand, Value
from anyshape.loops.kernels import Lines
from anyshape.loops.weight_formats import Dense

# Up to this many rows, quantized weights are decoded in registers.
_MOST_ROWS_IN_PLACE = 3
# From this many row tiles on, 16-bit weights are widened once and not by each tile.
_FEWEST_TILES_TO_WIDEN = 16
# A single tile reads a panel as fast as memory gives it, and prefetches only this far ahead.
_STREAMING_BYTES = 1024
_STREAMING_COLUMNS = 4


class RowTile(NamedTuple):
    """Tile `number` of a task, which computes `c = a @ panel`, or adds that to `c` if `adds`."""

    number: Operand
    rows: Value
    a: Matrix | Columns | Addressed
    c: Matrix
    adds: Operand = 0
    upcoming: tuple[Value, Value] | None = None  # an address and bytes to prefetch, not a panel


Multiply = Callable[[RowTile], None]
_Prefetcher = Callable[[RowTile], Prefetch]


@dataclass(frozen=True)
class PanelSource:
    """`inner` terms of one panel of a right operand."""

    micro: MicroKernel  # reads the packed panel
    inner: Value
    pack: Callable[[Value], None]  # emits code that writes the packed panel to an address
    packs: Value | None  # whether to pack now; None if that never pays
    in_place: Multiply | None = None  # without it, the scratch must still hold the panel
    prefetcher: _Prefetcher | None = None  # for tiles that read the packed panel

    def open(self, scratch: Callable[[], Value]) -> Multiply:
        """Emits the packing, if any, and returns the emitter that multiplies a row tile."""
        packs, in_place = self.packs, self.in_place
        if packs is None:
            assert in_place
            return in_place
        panel = scratch()
        with packs.fn.when(packs):
            self.pack(panel)
        packed = _reading(self.micro, panel, self.inner, self.prefetcher)
        if in_place is None:
            return packed

        def multiply(tile: RowTile) -> None:
            for is_packed in packs.fn.either(packs):
                (packed if is_packed else in_place)(tile)

        return multiply


def _reading(
    micro: MicroKernel, panel: Value, inner: Value, prefetcher: _Prefetcher | None = None
) -> Multiply:
    def multiply(tile: RowTile) -> None:
        prefetch = prefetcher(tile) if prefetcher else None
        if prefetch and tile.upcoming:
            fn, (start, size) = inner.fn, tile.upcoming
            lines = fn.max(inner / micro.dot.terms * micro.prefetches, 1)
            gap = fn.min(ceil_div(size, lines), LINE_BYTES)
            choices = zip((start, gap, gap * micro.prefetches), prefetch, strict=True)
            prefetch = Prefetch(*(fn.select(size > 0, *pair) for pair in choices))
        right = Matrix(panel, micro.tile.width)
        micro.call(tile.rows, inner, tile.a, right, tile.c, tile.adds, prefetch)

    return multiply


def stored_source(micro: MicroKernel, panel: Value, inner: Value, rows: Value) -> PanelSource:
    """Returns the source of a panel that is stored in `micro.format`, for a task of `rows` rows."""
    fn, format, decoded = panel.fn, micro.format, micro.for_decoded
    decode = partial(micro.decode, panel, inner)
    if not isinstance(format, Dense):
        short = replace(micro, tile=micro.tile._replace(rows=_MOST_ROWS_IN_PLACE))
        is_tall = rows > _MOST_ROWS_IN_PLACE
        return PanelSource(decoded, inner, decode, is_tall, _reading(short, panel, inner))
    element = scalars.memory_type(format.dtype)
    tiles, size = ceil_div(rows, micro.tile.rows), inner * micro.tile.width
    share = size / tiles
    distance = fn.select(tiles > 1, size, _STREAMING_BYTES // element.bytes)

    def prefetcher(reader: MicroKernel) -> _Prefetcher:
        """Each row tile prefetches its share of the stored panel that comes next."""
        per_line = LINE_BYTES * element.bytes // reader.format.dtype.itemsize
        gap = ceil_div(fn.constant(per_line, I64), tiles)
        return lambda tile: Prefetch(
            fn.at(panel, distance + tile.number * share, element),
            gap,
            gap * reader.prefetches,
        )

    in_place = _reading(micro, panel, inner, prefetcher(micro))
    if decoded == micro:
        return PanelSource(decoded, inner, decode, None, in_place)
    is_tall = tiles >= _FEWEST_TILES_TO_WIDEN
    return PanelSource(decoded, inner, decode, is_tall, in_place, prefetcher(decoded))


class StridedPart(NamedTuple):
    """`inner` terms of `columns` columns of a matrix that is not packed, and what follows them."""

    matrix: Matrix
    inner: Value
    columns: Value
    following: Value  # the start of the part that this thread will most likely take next


def columns_source(
    micro: MicroKernel, lines: Lines, part: StridedPart, rows: Value, is_short: Value
) -> PanelSource:
    """Returns the source of a panel whose columns are contiguous, for a task of `rows` rows.

    Transposing only pays over many rows, so a matmul that `is_short` takes dot products.
    """
    (start, stride), inner, columns, following = part
    fn, element = inner.fn, scalars.memory_type(micro.format.dtype)
    tiles, width = ceil_div(rows, micro.tile.rows), micro.tile.width

    def prefetcher(tile: RowTile) -> Prefetch:
        """Each row tile prefetches a few of the columns that come next."""
        first = fn.at(following, tile.number * width / tiles * stride, element)
        return Prefetch(first, stride * element.bytes, element.bytes)

    def dots(tile: RowTile) -> None:
        near = fn.at(start, stride * _STREAMING_COLUMNS, element)
        ahead = Share(fn.select(tiles > 1, following, near), tile.number, tiles)
        assert isinstance(tile.a, Matrix)
        operands = tile.a, part.matrix, tile.c
        DotKernel(micro).call(tile.rows, inner, columns, *operands, tile.adds, ahead)

    pack = partial(StridedPacker(micro, lines).call, part.matrix, inner, columns)
    return PanelSource(micro.for_decoded, inner, pack, ~is_short, dots, prefetcher)


def rows_source(micro: MicroKernel, lines: Lines, part: StridedPart, rows: Value) -> PanelSource:
    """Returns the source of a panel whose rows are contiguous, for a task of `rows` rows.

    Those lie too far apart to stay in the cache, so only a single tile reads them in place.
    """
    (start, stride), inner, columns, following = part
    fn, element = inner.fn, scalars.memory_type(micro.format.dtype)
    tiles, step = ceil_div(rows, micro.tile.rows), stride * element.bytes

    def prefetcher(tile: RowTile) -> Prefetch:
        """Each row tile prefetches one cache line of every row that comes next."""
        line = tile.number * micro.prefetches / tiles
        return Prefetch(fn.at(following, line * LINE_BYTES, U8), 0, step)

    def in_place(tile: RowTile) -> None:
        ahead = Prefetch(fn.at(start, stride * LINES_AHEAD, element), LINE_BYTES, step)
        micro.call(tile.rows, inner, tile.a, part.matrix, tile.c, tile.adds, ahead)

    pack = partial(StridedPacker(micro, lines).call, part.matrix, inner, columns)
    packs = (tiles > 1) | (columns < micro.tile.width)
    return PanelSource(micro.for_decoded, inner, pack, packs, in_place, prefetcher)


def transposed_source(
    micro: MicroKernel, columns: Callable[[], Matrix], inner: Value, packs: Value
) -> PanelSource:
    """Returns the source of a panel whose columns are the rows of the matrix `columns()`.

    Packing transposes whole squares of lanes, so it reads and writes `inner` rounded up to those.
    """
    fn, tile, element = inner.fn, micro.tile, micro.element

    def pack(panel: Value) -> None:
        start, stride = columns()
        with fn.loop(0, inner, tile.lanes) as k, fn.loop(0, tile.width, tile.lanes) as column:
            source = Matrix(fn.at(start, column * stride + k, element), stride)
            target = Matrix(fn.at(panel, k * tile.width + column, element), tile.width)
            transpose_square(source, target, element.times(tile.lanes))

    return PanelSource(micro, inner, pack, packs)
