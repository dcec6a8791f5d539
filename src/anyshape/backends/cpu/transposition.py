"""Transposes squares of vectors in registers."""

from __future__ import annotations

from functools import partial

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import Accesses, Lanes, lanes_below
from anyshape.backends.cpu.panel_readers import Matrix
from anyshape.backends.cpu.points import Span
from anyshape.backends.llvm.ir import VOID, Function, Type, Value
from anyshape.backends.llvm.sizes import Sizes
from anyshape.loops import Axis, Load, Store
from anyshape.loops.access import linear_in
from anyshape.loops.schedule import STRIP


def transposed(rows: list[Value]) -> list[Value]:
    fn, lanes, half = rows[0].fn, len(rows), len(rows) // 2
    zips = [
        [side * lanes + start + n for n in range(half) for side in (0, 1)] for start in (0, half)
    ]
    for _ in range(lanes.bit_length() - 1):  # this many perfect shuffles are a transposition
        rows = [fn.shuffle(rows[n], rows[n + half], picks) for n in range(half) for picks in zips]
    return rows


def transpose_square(source: Matrix, target: Matrix, vector: Type) -> None:
    def body(fn: Function) -> None:
        source, source_stride, target, target_stride = fn.parameters
        starts = (fn.at(source, source_stride * n, vector) for n in range(vector.lanes))
        for n, row in enumerate(transposed([fn.load(start, vector) for start in starts])):
            fn.store(fn.at(target, target_stride * n, vector), row)

    operands = [source.pointer, source.stride, target.pointer, target.stride]
    source.pointer.fn.call_routine(f"transpose_{vector.suffix}", VOID, operands, body)


class Tile:
    """Holds a vector of `access` for each point of a `strip`, along which memory is contiguous."""

    def __init__(
        self,
        access: Load | Store,
        buffer: Value,
        sizes: Sizes,
        lanes: Lanes,
        axis: Axis,
        strip: Span,
    ) -> None:
        fn, parts = sizes.fn, linear_in(access.offset, lanes.axis)
        assert parts
        self._access, self._first = access, strip.start
        self._vector = scalars.memory_type(access.dtype).times(lanes.count)
        self._tile = fn.stack(self._vector, STRIP)
        corner = Sizes(fn, {**sizes.values, lanes.axis: lanes.first, axis: strip.start})
        start, stride = fn.at(buffer, corner(access.offset), self._vector), corner(parts[0])
        if access.when:
            holds = Accesses(corner, None).holds(access.when)
            start = fn.select(holds, start, fn.address_of(fn.module.table([0] * STRIP)))
            stride = fn.select(holds, stride, 0)
        rows = lanes.count if lanes.left is None else fn.min(lanes.left, lanes.count)
        self._operands = [self._tile, start, stride, rows, strip.stop - strip.start]

    def row(self, position: Value) -> Value:
        return position.fn.at(
            self._tile, (position - self._first) * self._vector.lanes, self._vector
        )

    def fill(self) -> None:
        if isinstance(self._access, Load):
            self._call("fill")

    def flush(self) -> None:
        if isinstance(self._access, Store):
            self._call("flush")

    def _call(self, verb: str) -> None:
        body = partial(_emit_transfer, vector=self._vector, fills=verb == "fill")
        self._tile.fn.call_routine(f"{verb}_tile_{self._vector.suffix}", VOID, self._operands, body)


def _emit_transfer(fn: Function, vector: Type, fills: bool) -> None:
    """Moves `rows` rows of `length` elements between memory and the columns of a tile.

    The last square overlaps its neighbour, and the last row stands in for missing ones.
    """
    (tile, start, stride, rows, length), lanes = fn.parameters, vector.lanes

    def squares(mask: Value | None) -> None:
        with fn.loop(0, length, lanes, opaque=True) as column:
            first = fn.max(fn.min(column, length - lanes), 0)
            memory = [
                fn.at(start, fn.min(rows - 1, n) * stride + first, vector) for n in range(lanes)
            ]
            own = [fn.at(tile, (first + n) * lanes, vector) for n in range(lanes)]
            for place in memory:  # more rows are under way than the hardware would follow
                fn.prefetch(fn.at(place, STRIP, vector), level=2, writes=not fills)
            sources, targets = (memory, own) if fills else (own, memory)
            square = transposed([fn.load(x, vector, mask if fills else None) for x in sources])
            for n in reversed(range(lanes)):  # so a row is written after those it stands in for
                fn.store(targets[n], square[n], None if fills else mask)

    for is_long in fn.either(length >= lanes):
        if is_long:
            squares(None)
        elif "avx512bw" in fn.module.features:
            squares(lanes_below(length, lanes))
        else:
            with fn.loop(0, lanes if fills else rows) as row, fn.loop(0, length) as column:
                place = fn.at(start, fn.min(rows - 1, row) * stride + column, vector)
                slot = fn.at(tile, column * lanes + row, vector)
                fn.store(slot if fills else place, fn.load(place if fills else slot, vector.scalar))
