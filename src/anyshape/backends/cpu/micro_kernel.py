"""The micro-kernel: a few rows times one panel, summed in registers. All products use it."""

from __future__ import annotations

from dataclasses import dataclass

from anyshape.backends.cpu.llvm import I64, U8, VOID, Function, Module, Operand, Type, Value
from anyshape.tiling.matmul import Tile

_LINE = 64


@dataclass(frozen=True)
class Matrix:
    """Contiguous rows that are `stride` elements apart."""

    pointer: Value
    stride: Operand


@dataclass(frozen=True)
class Prefetch:
    """While multiplying, fetch from `pointer` on, `step` bytes further for each vector read."""

    pointer: Value
    step: Value


def multiply(
    fn: Function,
    element: Type,
    tile: Tile,
    rows: Value,
    inner: Value,
    a: Matrix,
    b: Matrix,
    c: Matrix,
    adds: Operand = 0,
    prefetch: Prefetch | None = None,
) -> None:
    """Emits `c = a @ b`, or `c += a @ b` if `adds`, for 1 to `tile.rows` rows of `tile.width`."""
    name = f"multiply_{element.suffix}_{tile.rows}x{tile.width}" + "_prefetching" * bool(prefetch)
    operands = [rows, inner, fn.operand(adds, I64)]
    for matrix in (a, b, c):
        operands += [matrix.pointer, fn.operand(matrix.stride, I64)]
    if prefetch:
        operands += [prefetch.pointer, prefetch.step]
    if name not in fn.module.functions:
        _define(fn.module, name, [operand.type for operand in operands], element, tile)
    fn.call(name, VOID, operands)


def _define(module: Module, name: str, parameters: list[Type], element: Type, tile: Tile) -> None:
    """One variant for each number of rows. A row has the same sums in all of them."""
    dispatch = module.function(name, VOID, parameters)
    for rows in range(tile.rows, 0, -1):
        variant = module.function(f"{name}_{rows}", VOID, parameters)
        _emit_variant(variant, element, tile._replace(rows=rows))
        with dispatch.when(dispatch.parameters[0].eq(rows)):
            dispatch.call(variant.name, VOID, dispatch.parameters)
            dispatch.ret()


def _emit_variant(fn: Function, element: Type, tile: Tile) -> None:
    _, inner, adds, a, a_stride, b, b_stride, c, c_stride, *prefetch = fn.parameters
    vector = element.times(tile.lanes)
    sums = [[fn.variable(0, vector) for _ in range(tile.vectors)] for _ in range(tile.rows)]
    starts = [fn.at(a, a_stride * row, element) for row in range(tile.rows)]
    b_row = fn.variable(b)
    ahead = fn.variable(prefetch[0]) if prefetch else None
    with fn.loop(0, inner) as k:
        right = [
            fn.load(fn.at(b_row.get(), n * tile.lanes, element), vector)
            for n in range(tile.vectors)
        ]
        b_row.set(fn.at(b_row.get(), b_stride, element))
        for _ in range(lines_per_row(tile, element) if ahead else 0):
            assert ahead
            fn.prefetch(ahead.get(), level=2)
            ahead.set(fn.at(ahead.get(), prefetch[1], U8))
        for start, row in zip(starts, sums, strict=True):
            left = fn.splat(fn.load(fn.at(start, k, element), element), tile.lanes)
            for total, factor in zip(row, right, strict=True):
                total.set(fn.multiply_add(left, factor, total.get()))
    for is_adding in fn.either(adds.ne(0)):
        for number, row in enumerate(sums):
            for n, total in enumerate(row):
                place = fn.at(fn.at(c, c_stride * number, element), n * tile.lanes, element)
                fn.store(place, total.get() + fn.load(place, vector) if is_adding else total.get())


def lines_per_row(tile: Tile, element: Type) -> int:
    return -(-tile.width * element.bytes // _LINE)
