"""Panel sources: how a right operand, however it is stored, reaches the matmul micro-kernel.

A task either packs a panel into its scratch memory, once for many row tiles, or lets each tile read
the operand in place. A row has the same sums both ways.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.counting import ceil_div
from anyshape.backends.cpu.micro_kernel import MicroKernel
from anyshape.backends.cpu.panel_readers import LINE_BYTES, Matrix, Prefetch
from anyshape.backends.cpu.transposition import transpose_square
from anyshape.backends.llvm.ir import I64, Operand, Value
from anyshape.loops.weight_formats import Quantized
from anyshape.target import TargetMachine

# Up to this many rows, quantized weights are decoded in registers.
_MOST_ROWS_IN_PLACE = 3
# From this many row tiles on, 16-bit weights are widened once and not by each tile.
_FEWEST_TILES_TO_WIDEN = 16
# A single tile reads a panel as fast as memory gives it, and prefetches only this far ahead.
_STREAMING_BYTES = 1024


class RowTile(NamedTuple):
    """Tile `number` of a task, which computes `c = a @ panel`, or adds that to `c` if `adds`."""

    number: Operand
    rows: Value
    a: Matrix
    c: Matrix
    adds: Operand = 0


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
        right = Matrix(panel, micro.tile.width)
        micro.call(tile.rows, inner, tile.a, right, tile.c, tile.adds, prefetch)

    return multiply


def stored_source(
    micro: MicroKernel, panel: Value, inner: Value, rows: Value, target: TargetMachine
) -> PanelSource:
    """Returns the source of a panel that is stored in `micro.format`, for a task of `rows` rows."""
    fn, format, decoded = panel.fn, micro.format, micro.for_decoded
    decode = partial(micro.decode, panel, inner)
    if isinstance(format, Quantized):
        short = replace(micro, tile=micro.tile._replace(rows=_MOST_ROWS_IN_PLACE))
        is_tall = rows > _MOST_ROWS_IN_PLACE
        return PanelSource(decoded, inner, decode, is_tall, _reading(short, panel, inner))
    element = scalars.memory_type(format.dtype)
    tiles, size = ceil_div(rows, micro.tile.rows), inner * micro.tile.width
    distance = fn.select(tiles > 1, size, _STREAMING_BYTES // element.bytes)

    def prefetcher(reader: MicroKernel) -> _Prefetcher:
        """Each row tile prefetches its share of the stored panel that comes next."""
        per_line = LINE_BYTES * element.bytes // reader.format.dtype.itemsize
        step = ceil_div(fn.constant(per_line, I64), tiles)
        return lambda tile: Prefetch(
            fn.at(panel, distance + tile.number * size / tiles, element), step
        )

    in_place = _reading(micro, panel, inner, prefetcher(micro))
    if decoded == micro or target.converts_for_free:
        return PanelSource(decoded, inner, decode, None, in_place)
    is_tall = tiles >= _FEWEST_TILES_TO_WIDEN
    return PanelSource(decoded, inner, decode, is_tall, in_place, prefetcher(decoded))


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
