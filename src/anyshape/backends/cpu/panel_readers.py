"""Reads a packed panel into registers, line by line, and decodes its weight format there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anyshape.backends.cpu import scalars
from anyshape.backends.llvm.ir import F32, I32, U8, U16, U32, Function, Operand, Type, Value
from anyshape.graph.dtypes import INT32, DType
from anyshape.loops.dots import Dot
from anyshape.loops.scalar_builder import NUMPY
from anyshape.loops.weight_formats import Nibbles, Quantized, WeightFormat
from anyshape.tiling.matmul import Tile

LINE_BYTES = 64
_MOST_ROW_POINTERS = 6  # that registers hold beside the others
_QUANTIZED_PREFETCH_BYTES = 4096

# The number of a step's first term, and the right operands of that step's dot instructions.
_Steps = Iterator[tuple[Value, list[Value]]]


class Matrix(NamedTuple):
    """A matrix whose rows are contiguous and start `stride` elements apart."""

    pointer: Value
    stride: Operand


class Columns(NamedTuple):
    """A matrix whose columns are contiguous and start `stride` elements apart."""

    pointer: Value
    stride: Operand


class Addressed(NamedTuple):
    """Rows in runs of `length` elements. A run's addresses are `stride` after the last one's."""

    pointer: Value
    stride: Operand
    length: Value


class Prefetch(NamedTuple):
    """A step prefetches as many cache lines as it reads: from `pointer` on, `gap` bytes apart.

    Then `pointer` advances by `step` bytes.
    """

    pointer: Value
    gap: Operand
    step: Operand


@dataclass(frozen=True)
class PanelReader:
    tile: Tile
    dot: Dot
    format: WeightFormat

    @property
    def cache_lines(self) -> int:
        """How many a step reads of a dense panel."""
        return -(-self.tile.width * self.dot.terms * self.format.dtype.itemsize // LINE_BYTES)

    def steps(self, panel: Matrix, inner: Value, prefetch: Prefetch | None = None) -> _Steps:
        """Emits the loops over `inner` terms of `panel`, and yields inside them for each step."""
        if isinstance(self.format, Quantized):
            return self._quantized_steps(self.format, panel.pointer, inner)
        if isinstance(self.format, Nibbles):
            return self._nibble_steps(self.format, panel.pointer, inner)
        return self._dense_steps(panel, inner, prefetch)

    def _dense_steps(self, panel: Matrix, inner: Value, prefetch: Prefetch | None) -> _Steps:
        fn, tile, terms, stored = inner.fn, self.tile, self.dot.terms, self.format.dtype
        element, sums = map(scalars.memory_type, (stored, self.dot.sum))

        def load(place: Value) -> Value:
            if stored == self.dot.right:
                return fn.load(place, sums.times(tile.lanes))
            narrow = scalars.from_memory(fn.load(place, element.times(tile.lanes * terms)), stored)
            widened = narrow.to(scalars.register_type(self.dot.right))
            return fn.bitcast(widened, sums.times(tile.lanes)) if terms > 1 else widened

        line = fn.variable(panel.pointer)
        ahead = fn.variable(prefetch.pointer) if prefetch else None
        # Strength reduction would step from row to row, with an addition for each.
        with fn.loop(0, inner, terms, opaque=tile.rows <= _MOST_ROW_POINTERS) as k:
            start = line.get()
            vectors = [
                load(fn.at(start, n * tile.lanes * terms, element)) for n in range(tile.vectors)
            ]
            line.set(fn.at(line.get(), panel.stride * terms, element))
            if prefetch and ahead:
                for n in range(self.cache_lines):
                    fn.prefetch(fn.at(ahead.get(), prefetch.gap * n, U8), level=2)
                ahead.set(fn.at(ahead.get(), prefetch.step, U8))
            yield k, vectors

    def _line_reader(self, panel: Value) -> Callable[[], list[Value]]:
        """A panel of words is always contiguous, and is prefetched at a fixed distance."""
        fn, tile, line = panel.fn, self.tile, panel.fn.variable(panel)

        def next_line() -> list[Value]:
            start = line.get()
            line.set(fn.at(start, tile.width, U32))
            for offset in range(0, tile.width * U32.bytes, LINE_BYTES):
                fn.prefetch(fn.at(start, _QUANTIZED_PREFETCH_BYTES + offset, U8), level=2)
            starts = (fn.at(start, n * tile.lanes, U32) for n in range(tile.vectors))
            return [fn.load(pointer, U32.times(tile.lanes)) for pointer in starts]

        return next_line

    def _nibble_steps(self, format: Nibbles, panel: Value, inner: Value) -> _Steps:
        """No product of a code and a step leaves its byte, so 16-bit lanes multiply two at once."""
        fn, lanes, next_line = inner.fn, self.tile.lanes, self._line_reader(panel)
        terms, bits = self.dot.terms, 32 // self.dot.terms
        pairs, decoded = U16.times(2 * lanes), Type("u", bits).times(terms * lanes)
        ones = sum(1 << low for low in range(0, 32, bits))

        def grid(header: Value) -> tuple[Value, Value]:
            base = (header.bits_as(I32) << 16 >> 24).bits_as(U32) & (1 << bits) - 1
            return (header & 0xFF) * 0x00010001, base * ones

        def weights(codes: Value, step: Value, base: Value) -> Value:
            steps = fn.bitcast(codes & 0xF * ones, pairs) * fn.bitcast(step, pairs)
            sums = fn.bitcast(steps, decoded) + fn.bitcast(base, decoded)
            return fn.bitcast(sums, I32.times(lanes))

        with fn.loop(0, inner, format.block) as first:
            headers = next_line()
            for group in range(2):
                grids = [grid(header >> 16 * group) for header in headers]
                start = first + group * format.group
                with fn.loop(start, start + format.group, 8, opaque=True) as k:
                    words = list(zip(next_line(), grids, strict=True))
                    for n in range(8 // terms):
                        yield k + n * terms, [weights(x >> 4 * n, *own) for x, own in words]

    def _quantized_steps(self, format: Quantized, panel: Value, inner: Value) -> _Steps:
        fn, next_line = inner.fn, self._line_reader(panel)
        b = _VectorBuilder(fn, self.tile.lanes)
        with fn.loop(0, inner, format.block) as first:
            header = [[x.bits_as(F32) for x in next_line()] for _ in range(format.header_words)]
            with fn.loop(first, first + format.block, format.per_word) as k:
                words = next_line()
                for n in range(format.per_word):
                    numbers = [_decode(b, format, word >> n * format.bits) for word in words]
                    yield k + n, [format.rescale(b, *x) for x in zip(numbers, *header, strict=True)]


@dataclass(frozen=True)
class _VectorBuilder:
    """The `ScalarBuilder` whose values are LLVM vectors."""

    fn: Function
    lanes: int

    def literal(self, value: int | float, dtype: DType) -> Value:
        return self.fn.constant(value, scalars.register_type(dtype).times(self.lanes))

    def apply(self, name: str, *operands: Value) -> Value:
        return scalars.apply(name, *operands)

    def convert(self, x: Value, dtype: DType) -> Value:
        return scalars.convert(x, dtype)

    def reinterpret(self, x: Value, dtype: DType) -> Value:
        return scalars.from_memory(x.bits_as(scalars.memory_type(dtype)), dtype)


def _decode(b: _VectorBuilder, format: Quantized, word: Value) -> Value:
    """Decodes the field in the low bits of `word`."""
    if b.lanes == 16 and format.bits <= 4:
        # AVX-512's permutation reads the low four bits, so it replaces any decoder by a table.
        numbers = format.decoder(NUMPY, np.arange(16, dtype=INT32) & format.field_mask)
        table = b.fn.vector(numbers.tolist(), F32)
        return b.fn.call("llvm.x86.avx512.permvar.sf.512", table.type, [table, word])
    number: Value = format.decoder(b, (word & format.field_mask).bits_as(I32))
    return number
