"""The micro-kernel: a few rows times one panel, summed in registers. All products use it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.byte_products import add_byte_products
from anyshape.backends.llvm.ir import (
    I64,
    U8,
    VOID,
    Function,
    Operand,
    Type,
    Value,
    Variable,
)
from anyshape.graph import DType
from anyshape.tiling.matmul import Tile, terms_per_step

LINE_BYTES = 64


@dataclass(frozen=True)
class Matrix:
    """Contiguous rows that are `stride` elements apart."""

    pointer: Value
    stride: Operand


@dataclass(frozen=True)
class Prefetch:
    """While multiplying, fetch from `pointer` on, `step` bytes further for each line read."""

    pointer: Value
    step: Value


@dataclass(frozen=True)
class MicroKernel:
    """Sums in `dtype`. The right operand is stored as `right`: the same, 16-bit floats, or int8.

    With int8 the left operand is bytes too, and each step takes four terms of every sum at once.
    """

    tile: Tile
    dtype: DType
    right: DType

    @property
    def element(self) -> Type:
        return scalars.memory_type(self.dtype)

    @property
    def group(self) -> int:
        return terms_per_step(self.right.itemsize)

    @property
    def widens(self) -> bool:
        return self.group == 1 and self.right != self.dtype

    def widen(self, source: Value, count: Value, target: Value) -> None:
        """Emits a call that converts `count` numbers, whole rows of a panel, to `dtype`."""
        name = f"widen_{self.right}_{self.tile.width}"
        count.fn.call_routine(name, VOID, [source, count, target], self._emit_widening)

    def _emit_widening(self, fn: Function) -> None:
        source, count, target = fn.parameters
        with fn.loop(0, count, self.tile.width) as first:
            row = self._load_right(fn.at(source, first, scalars.memory_type(self.right)))
            for n, vector in enumerate(row):
                fn.store(fn.at(target, first + n * self.tile.lanes, self.element), vector)

    def call(
        self,
        rows: Value,
        inner: Value,
        a: Matrix,
        b: Matrix,
        c: Matrix,
        adds: Operand = 0,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Emits `c = a @ b`, or `c += a @ b` if `adds`, for 1 to `tile.rows` rows."""
        fn, tile = rows.fn, self.tile
        name = f"multiply_{self.dtype}_{self.right}_{tile.rows}x{tile.width}"
        operands = [rows, inner, fn.operand(adds, I64)]
        for matrix in (a, b, c):
            operands += [matrix.pointer, fn.operand(matrix.stride, I64)]
        if prefetch:
            name += "_prefetching"
            operands += [prefetch.pointer, prefetch.step]
        fn.call_routine(name, VOID, operands, self._emit_dispatch)

    def _emit_dispatch(self, fn: Function) -> None:
        """One variant for each number of rows. A row has the same sums in all of them."""
        for rows in range(self.tile.rows, 0, -1):
            variant = fn.module.function(f"{fn.name}_{rows}", VOID, [x.type for x in fn.parameters])
            self._emit_variant(variant, rows)
            with fn.when(fn.parameters[0].eq(rows)):
                fn.call(variant.name, VOID, fn.parameters)
                fn.ret()

    def _emit_variant(self, fn: Function, rows: int) -> None:
        _, inner, adds, a, a_stride, b, b_stride, c, c_stride, *prefetch = fn.parameters
        tile, element, group = self.tile, self.element, self.group
        vector, a_element = element.times(tile.lanes), element if group == 1 else U8
        sums = [[fn.variable(0, vector) for _ in range(tile.vectors)] for _ in range(rows)]
        starts = [fn.at(a, a_stride * row, a_element) for row in range(rows)]
        b_row = fn.variable(b)
        ahead = fn.variable(prefetch[0]) if prefetch else None
        with fn.loop(0, inner, group) as k:
            right = self._load_right(b_row.get())
            b_row.set(fn.at(b_row.get(), b_stride * group, scalars.memory_type(self.right)))
            if ahead:
                for _ in range(0, tile.width * group * self.right.itemsize, LINE_BYTES):
                    fn.prefetch(ahead.get(), level=2)
                    ahead.set(fn.at(ahead.get(), prefetch[1], U8))
            for start, row in zip(starts, sums, strict=True):
                left = fn.splat(fn.load(fn.at(start, k, a_element), element), tile.lanes)
                for total, factor in zip(row, right, strict=True):
                    multiply_add = fn.multiply_add if group == 1 else add_byte_products
                    total.set(multiply_add(left, factor, total.get()))
        store_sums(sums, Matrix(c, c_stride), adds)

    def _load_right(self, pointer: Value) -> list[Value]:
        fn, tile = pointer.fn, self.tile
        stored = self.right if self.group == 1 else self.dtype  # four bytes to a word
        vector = scalars.memory_type(stored).times(tile.lanes)
        places = [fn.at(pointer, n * tile.lanes, vector) for n in range(tile.vectors)]
        return [scalars.from_memory(fn.load(place, vector), stored) for place in places]


def store_sums(sums: Sequence[Sequence[Variable]], c: Matrix, adds: Value) -> None:
    fn, vector = adds.fn, sums[0][0].type
    for is_adding in fn.either(adds.ne(0)):
        for number, row in enumerate(sums):
            start = fn.at(c.pointer, c.stride * number, vector)
            for n, total in enumerate(row):
                place = fn.at(start, n * vector.lanes, vector)
                fn.store(place, total.get() + fn.load(place, vector) if is_adding else total.get())
