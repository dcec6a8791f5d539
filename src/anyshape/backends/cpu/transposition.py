"""Transposes squares of vectors in registers."""

from __future__ import annotations

from anyshape.backends.native.llvm import I64, PTR, VOID, Module, Type


def transposer(module: Module, element: Type, lanes: int) -> str:
    """A function (source, stride, target, stride) that transposes one square of vectors."""
    name = f"transpose_{element.times(lanes).suffix}"
    if name not in module.functions:
        fn = module.function(name, VOID, [PTR, I64, PTR, I64])
        source, source_stride, target, target_stride = fn.parameters
        rows = [
            fn.load(fn.at(source, source_stride * n, element), element.times(lanes))
            for n in range(lanes)
        ]
        half = lanes // 2
        zips = [
            [side * lanes + start + n for n in range(half) for side in (0, 1)]
            for start in (0, half)
        ]
        for _ in range(lanes.bit_length() - 1):  # this many perfect shuffles are a transposition
            rows = [
                fn.shuffle(rows[n], rows[n + half], picks) for n in range(half) for picks in zips
            ]
        for n, row in enumerate(rows):
            fn.store(fn.at(target, target_stride * n, element), row)
    return name
