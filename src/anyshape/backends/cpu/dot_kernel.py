"""The dot kernel: multiplies a few rows by a matrix whose columns are contiguous, in place.

Its vectors run along the inner axis, so nothing is transposed, and each result costs one sum over
a vector's lanes instead. It has the micro-kernel's tile of registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.counting import ceil_div
from anyshape.backends.cpu.micro_kernel import MicroKernel, emit_variants
from anyshape.backends.cpu.panel_readers import Matrix
from anyshape.backends.cpu.strided_panels import vector_steps
from anyshape.backends.llvm.ir import I64, U8, VOID, Function, Operand, Value

_FEWEST_STREAMS = 4  # or a single row would wait for the latency of its additions
_FIXED_POINT = 256
_COLUMNS_TO_NEXT_PAGES = 8


class Share(NamedTuple):
    """Tile `number` of `tiles` prefetches its part of the columns that start at `following`."""

    following: Value
    number: Operand
    tiles: Value


@dataclass(frozen=True)
class DotKernel:
    micro: MicroKernel  # gives the tile and the dtypes

    def call(
        self,
        rows: Value,
        inner: Value,
        columns: Value,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        adds: Operand,
        share: Share,
    ) -> None:
        """Emits `c = a @ b.T`, or adds that to `c`. It may write a whole tile's width of `c`."""
        fn, tile = rows.fn, self.micro.tile
        name = f"dots_{self.micro.format}_{tile.rows}x{tile.width}"
        operands = [rows, inner, columns, fn.operand(adds, I64), *a, *b, *c, *share]
        fn.call_routine(name, VOID, operands, lambda f: emit_variants(f, tile.rows, self._emit))

    def _emit(self, fn: Function, rows: int) -> None:
        _, inner, columns, adds, a, a_stride, b, b_stride, c, c_stride, *share = fn.parameters
        tile, element, stored = self.micro.tile, self.micro.element, self.micro.format.dtype
        vector, b_element = element.times(tile.lanes), scalars.memory_type(stored)
        group = tile.vectors
        while 2 * group <= min(_FEWEST_STREAMS, tile.vectors * tile.rows // rows, tile.width):
            group *= 2
        lefts = [fn.at(a, a_stride * row, element) for row in range(rows)]
        following, number, tiles = share
        pace = ceil_div(fn.constant(_FIXED_POINT * b_element.bytes, I64), tiles)
        with fn.loop(0, columns, group, opaque=True) as column:
            numbers = (fn.min(column + n, columns - 1) for n in range(group))
            rights = [fn.at(b, number * b_stride, b_element) for number in numbers]
            # The tiles together prefetch one group of columns after the other, piece by piece.
            turn = number * (tile.width // group) + column / group
            piece = turn / tiles * group * b_stride + turn % tiles * (inner / tiles)
            distance = fn.at(following, piece, b_element).to(I64) - rights[0].to(I64)
            for right in rights:  # a touch further ahead has the page translated in time
                further = fn.at(right, b_stride * _COLUMNS_TO_NEXT_PAGES, b_element)
                fn.prefetch(fn.at(further, distance, U8), level=2)
            sums = [[fn.variable(0, vector) for _ in rights] for _ in lefts]
            for k, mask in vector_steps(inner, tile.lanes):
                loaded = [
                    fn.load(fn.at(right, k, b_element), b_element.times(tile.lanes), mask)
                    for right in rights
                ]
                weights = [scalars.from_memory(bits, stored) for bits in loaded]
                for left, own_sums in zip(lefts, sums, strict=True):
                    x = fn.load(fn.at(left, k, element), vector, mask)
                    for total, weight in zip(own_sums, weights, strict=True):
                        total.set(fn.multiply_add(x, weight, total.get()))
                ahead = distance + (k * pace >> _FIXED_POINT.bit_length() - 1)
                for right in rights:
                    fn.prefetch(fn.at(right, ahead, U8), level=2)
            totals = lane_sums([total.get() for row in sums for total in row])
            for is_adding in fn.either(adds.ne(0)):
                for row in range(rows):
                    own = fn.shuffle(totals, totals, range(row * group, (row + 1) * group))
                    place = fn.at(c, c_stride * row + column, element)
                    fn.store(place, own + fn.load(place, own.type) if is_adding else own)


def lane_sums(vectors: Sequence[Value]) -> Value:
    """Returns a vector whose lane `n` is the sum of `vectors[n]`, always in the same order."""
    fn, lanes = vectors[0].fn, vectors[0].type.lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            fn.shuffle(x, y, range(0, 2 * lanes, 2)) + fn.shuffle(x, y, range(1, 2 * lanes, 2))
            for x, y in pairs
        ]
    spare = (1 << (len(vectors) - 1).bit_length()) - len(vectors)
    return fn.join([*vectors, *vectors[:spare]])
