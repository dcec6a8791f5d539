"""Transposes squares of vectors in registers."""

from __future__ import annotations

from anyshape.backends.cpu.panel_readers import Matrix
from anyshape.backends.llvm.ir import VOID, Function, Type


def transpose_square(source: Matrix, target: Matrix, vector: Type) -> None:
    def body(fn: Function) -> None:
        source, source_stride, target, target_stride = fn.parameters
        lanes, half = vector.lanes, vector.lanes // 2
        rows = [fn.load(fn.at(source, source_stride * n, vector), vector) for n in range(lanes)]
        zips = [
            [side * lanes + start + n for n in range(half) for side in (0, 1)]
            for start in (0, half)
        ]
        for _ in range(lanes.bit_length() - 1):  # this many perfect shuffles are a transposition
            rows = [
                fn.shuffle(rows[n], rows[n + half], picks) for n in range(half) for picks in zips
            ]
        for n, row in enumerate(rows):
            fn.store(fn.at(target, target_stride * n, vector), row)

    operands = [source.pointer, source.stride, target.pointer, target.stride]
    source.pointer.fn.call_routine(f"transpose_{vector.suffix}", VOID, operands, body)
