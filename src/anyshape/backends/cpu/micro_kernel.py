"""The matmul micro-kernel, which multiplies a few rows by one panel and sums in registers.

One routine body serves every `Dot` and every weight format, in matmuls and in attention.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.dots import emit_dot
from anyshape.backends.cpu.panel_readers import Addressed, Columns, Matrix, PanelReader, Prefetch
from anyshape.backends.llvm.ir import I64, PTR, U8, VOID, Function, Operand, Type, Value, Variable
from anyshape.loops.dots import Dot
from anyshape.loops.weight_formats import Dense, WeightFormat
from anyshape.tiling.matmul import Tile

_TERMS_AHEAD = 16


@dataclass(frozen=True)
class MicroKernel:
    tile: Tile
    dot: Dot
    format: WeightFormat  # of the panels that it reads

    @property
    def element(self) -> Type:
        return scalars.memory_type(self.dot.sum)

    @property
    def for_decoded(self) -> MicroKernel:
        """The micro-kernel that reads what `decode` writes."""
        return replace(self, format=Dense(self.format.decoded.name, self.format.decoded))

    @property
    def prefetches(self) -> int:
        """How many prefetches go with each step."""
        return self._reader.cache_lines

    @property
    def _reader(self) -> PanelReader:
        return PanelReader(self.tile, self.dot, self.format)

    def decode(self, panel: Value, inner: Value, target: Value) -> None:
        """Emits a call that decodes `inner` terms of `panel` and stores them at `target`."""
        name = f"decode_{self.format}_to_{self.dot.right}_{self.tile.width}"
        panel.fn.call_routine(name, VOID, [panel, inner, target], self._emit_decode)

    def _emit_decode(self, fn: Function) -> None:
        (panel, inner, target), tile = fn.parameters, self.tile
        for k, vectors in self._reader.steps(Matrix(panel, tile.width), inner):
            for n, vector in enumerate(vectors):
                lane = k / self.dot.terms * tile.width + n * tile.lanes
                fn.store(fn.at(target, lane, self.element), vector)

    def call(
        self,
        rows: Value,
        inner: Value,
        a: Matrix | Columns | Addressed,
        b: Matrix,
        c: Matrix,
        adds: Operand = 0,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Emits `c = a @ b`, or `c += a @ b` if `adds`, for 1 to `tile.rows` rows."""
        fn, tile = rows.fn, self.tile
        name = f"{self.dot}_{self.format}_{tile.rows}x{tile.width}"
        name += "_prefetching" if prefetch else ""
        run, emit = inner, self._emit
        if isinstance(a, Addressed):
            name, run, emit = f"{name}_addressed", a.length, partial(emit, left=Addressed)
        elif isinstance(a, Columns):
            name, emit = f"{name}_transposed", partial(emit, left=Columns)
        operands = [rows, inner, run, fn.operand(adds, I64), *a[:2], *b, *c, *(prefetch or ())]
        fn.call_routine(name, VOID, operands, lambda f: emit_variants(f, tile.rows, emit))

    def _has_spare_slots(self, rows: int) -> bool:
        """Whether a step multiplies for long enough to issue a few more instructions for free."""
        return rows * self.tile.vectors >= 20 and self.tile.lanes * self.element.bytes == 64

    def _emit(self, fn: Function, rows: int, left: type = Matrix) -> None:
        _, inner, run, adds, a, a_stride, b, b_stride, c, c_stride, *ahead = fn.parameters
        tile, element, a_element = self.tile, self.element, scalars.memory_type(self.dot.left)
        vector, prefetch = element.times(tile.lanes), Prefetch(*ahead) if ahead else None
        sums = [[fn.variable(0, vector) for _ in range(tile.vectors)] for _ in range(rows)]

        def multiply(starts: list[Value], lines: Value, prefetch: Prefetch | None) -> None:
            for k, vectors in self._reader.steps(Matrix(lines, b_stride), run, prefetch):
                if left is Columns:  # each term is in a cache line of its own
                    k *= a_stride
                    fn.prefetch(fn.at(a, k + a_stride * _TERMS_AHEAD + rows, a_element))
                elif prefetch and left is Matrix and self._has_spare_slots(rows):
                    # The rows of the next tile take turns, at the same term.
                    below = rows + (k >> self.dot.terms.bit_length() - 1 & _turns(rows) - 1)
                    fn.prefetch(fn.at(a, below * a_stride + k, a_element), level=2)
                for start, row in zip(starts, sums, strict=True):
                    term = fn.splat(fn.load(fn.at(start, k, a_element), element), tile.lanes)
                    for total, right in zip(row, vectors, strict=True):
                        total.set(emit_dot(self.dot, term, right, total.get()))

        if left is Addressed:
            table = fn.variable(a)
            with fn.loop(0, inner, run, opaque=True) as k:
                starts = [fn.load(fn.at(table.get(), row, I64), PTR) for row in range(rows)]
                table.set(fn.at(table.get(), a_stride, I64))
                lines = fn.at(b, k * b_stride, scalars.memory_type(self.format.dtype))
                if prefetch:
                    passed = k / self.dot.terms * prefetch.step
                    prefetch = prefetch._replace(pointer=fn.at(prefetch.pointer, passed, U8))
                multiply(starts, lines, prefetch)
        else:
            step = 1 if left is Columns else a_stride
            multiply([fn.at(a, step * row, a_element) for row in range(rows)], b, prefetch)
        _store_sums(sums, Matrix(c, c_stride), adds)


def _turns(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def emit_variants(fn: Function, most_rows: int, emit: Callable[[Function, int], None]) -> None:
    """Dispatches on the first parameter, a number of rows. A row has the same sums in all."""
    for rows in range(most_rows, 0, -1):
        variant = fn.module.function(f"{fn.name}_{rows}", VOID, [x.type for x in fn.parameters])
        emit(variant, rows)
        with fn.when(fn.parameters[0].eq(rows)):
            fn.call(variant.name, VOID, fn.parameters)
            fn.ret()


def _store_sums(sums: Sequence[Sequence[Variable]], c: Matrix, adds: Value) -> None:
    fn, vector = adds.fn, sums[0][0].type
    for is_adding in fn.either(adds.ne(0)):
        for number, row in enumerate(sums):
            start = fn.at(c.pointer, c.stride * number, vector)
            for n, total in enumerate(row):
                place = fn.at(start, n * vector.lanes, vector)
                fn.store(place, total.get() + fn.load(place, vector) if is_adding else total.get())
