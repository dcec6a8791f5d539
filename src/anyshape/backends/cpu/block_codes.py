"""Products with weights that stay in memory as codes of a few bits.

Up to `DIRECT_ROWS` rows are multiplied as the codes are decoded in registers. For more, a part of
a panel is decoded into the cache once, for the ordinary micro-kernel. The sums are the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from anyshape.backends.cpu.micro_kernel import LINE_BYTES, Matrix, store_sums
from anyshape.backends.llvm.ir import F32, I32, U8, U32, VOID, Function, Value
from anyshape.loops.kernels import BlockCodes
from anyshape.tiling.matmul import Tile

DIRECT_ROWS = 3
_PREFETCH_BYTES = 4096


@dataclass(frozen=True)
class CodedPanel:
    tile: Tile
    codes: BlockCodes

    @property
    def _suffix(self) -> str:
        return "_".join(str(int(number)) for number in (*self.codes, self.tile.width))

    def decode(self, panel: Value, inner: Value, target: Value) -> None:
        """Emits a call that writes `inner` rows of float32 to `target`."""
        panel.fn.call_routine(f"decode_{self._suffix}", VOID, [panel, inner, target], self._decode)

    def _decode(self, fn: Function) -> None:
        (panel, inner, target), tile = fn.parameters, self.tile
        for k, weights in self._rows(fn, panel, inner):
            for n, vector in enumerate(weights):
                fn.store(fn.at(target, k * tile.width + n * tile.lanes, F32), vector)

    def multiply(
        self, rows: Value, inner: Value, a: Matrix, panel: Value, c: Value, adds: Value
    ) -> None:
        fn = rows.fn
        for count in range(1, DIRECT_ROWS + 1):
            name, body = f"multiply_codes_{self._suffix}_{count}", partial(self._multiply, count)
            with fn.when(rows.eq(count)):
                fn.call_routine(name, VOID, [panel, inner, a.pointer, a.stride, c, adds], body)

    def _multiply(self, rows: int, fn: Function) -> None:
        panel, inner, a, stride, c, adds = fn.parameters
        tile = self.tile
        sums = [
            [fn.variable(0, F32.times(tile.lanes)) for _ in range(tile.vectors)]
            for _ in range(rows)
        ]
        starts = [fn.at(a, stride * row, F32) for row in range(rows)]
        for k, weights in self._rows(fn, panel, inner):
            for start, row in zip(starts, sums, strict=True):
                left = fn.splat(fn.load(fn.at(start, k, F32), F32), tile.lanes)
                for total, weight in zip(row, weights, strict=True):
                    total.set(fn.multiply_add(left, weight, total.get()))
        store_sums(sums, Matrix(c, tile.width), adds)

    def _rows(
        self, fn: Function, panel: Value, inner: Value
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Emits the loops over a panel, and yields each row's number and weights."""
        tile, codes, place = self.tile, self.codes, fn.variable(panel)

        def next_words() -> list[Value]:
            start = place.get()
            place.set(fn.at(start, tile.width, U32))
            for line in range(0, tile.width * U32.bytes, LINE_BYTES):
                fn.prefetch(fn.at(start, _PREFETCH_BYTES + line, U8), level=2)
            starts = (fn.at(start, n * tile.lanes, U32) for n in range(tile.vectors))
            return [fn.load(pointer, U32.times(tile.lanes)) for pointer in starts]

        with fn.loop(0, inner, codes.block) as first:
            scales = [word.bits_as(F32) for word in next_words()]
            zeros = [word.bits_as(F32) for word in next_words()] if codes.has_zeros else None
            with fn.loop(first, first + codes.block, codes.per_word) as k:
                words = next_words()
                for n in range(codes.per_word):
                    steps = [self._number(word >> n * codes.bits) for word in words]
                    if zeros:
                        steps = [step - zero for step, zero in zip(steps, zeros, strict=True)]
                    yield k + n, [step * scale for step, scale in zip(steps, scales, strict=True)]

    def _number(self, word: Value) -> Value:
        """The code in the low bits, less the zero point if that is the usual one."""
        fn, codes = word.fn, self.codes
        largest, zero = (1 << codes.bits) - 1, 0 if codes.has_zeros else codes.usual_zero
        if word.type.lanes == 16 and codes.bits <= 4:  # one permutation looks at just four bits
            table = fn.vector([(lane & largest) - zero for lane in range(16)], F32)
            return fn.call("llvm.x86.avx512.permvar.sf.512", table.type, [table, word])
        return ((word & largest).bits_as(I32) - zero).to(F32)
