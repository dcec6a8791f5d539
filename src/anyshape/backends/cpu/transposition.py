"""Transposes squares of vectors in registers."""

from __future__ import annotations

from anyshape.backends.cpu.panel_readers import Matrix
from anyshape.backends.llvm.ir import VOID, Function, Type, Value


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
