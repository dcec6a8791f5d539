"""Attention's two products in int16, for long heads at a lower precision.

Each query, key and value has a scale of its own, so a masked key changes nothing. A value's scale
joins its weight, and each row of weights is then scaled so that no sum can leave int32.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce

from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.counting import ceil_div
from anyshape.backends.cpu.frame import Task
from anyshape.backends.cpu.micro_kernel import MicroKernel
from anyshape.backends.cpu.panel_readers import Matrix
from anyshape.backends.cpu.quantization import magnitude_bits
from anyshape.backends.cpu.rows import Row
from anyshape.backends.llvm.ir import F32, I32, U16, VOID, Function, Operand, Value
from anyshape.graph.dtypes import INT16
from anyshape.loops import AttentionKernel
from anyshape.loops.dots import select_dot
from anyshape.loops.weight_formats import FORMATS
from anyshape.primitives.linear_quantization import ROUNDER
from anyshape.primitives.row_quantization import LARGEST_NORM, SMALLEST_SCALE, largest_level
from anyshape.tiling.matmul import SUMMED_AT_ONCE, Tile

# A shorter head spends more on rounding than it saves.
FEWEST_ROWS, FEWEST_KEYS = 96, 128
_LARGEST_VALUE = 4095
_LARGEST_TOTAL = 2**19 - SUMMED_AT_ONCE  # of a row's weights, before each is rounded


class RoundedAttention:
    """Keeps rounded copies of what the template has packed in float32."""

    def __init__(self, kernel: AttentionKernel, task: Task, tile: Tile) -> None:
        self._fn, self._tile = task.fn, tile
        self._micro = MicroKernel(tile, select_dot(INT16, task.target), FORMATS["int16"])
        self._depth, self._pitch = map(task.sizes, (kernel.depth, kernel.value_pitch))
        keys, rows = kernel.score_pitch, tile.rows
        self._queries, self._keys, self._weights, self._values = (
            Row.scratch(task, U16, count)
            for count in (
                rows * kernel.depth,
                keys * kernel.depth,
                rows * SUMMED_AT_ONCE,
                keys * kernel.value_pitch,
            )
        )
        self._row_scales, self._key_scales, self._value_scales, self._sums = (
            Row.scratch(task, F32, n) for n in (rows, keys, keys, rows * kernel.value_pitch)
        )

    def _call(self, routine: Callable[[Tile, Function], None], *operands: Row | Operand) -> None:
        plain = [x.pointer if isinstance(x, Row) else x for x in operands]
        name = f"attention{routine.__name__}_{self._tile.width}"
        self._fn.call_routine(name, VOID, plain, partial(routine, self._tile))

    def take_queries(self, queries: Value, rows: Value) -> None:
        self._call(_round_queries, queries, rows, self._depth, self._queries, self._row_scales)

    def take_keys(self, panel: Value, first: Value) -> None:
        places = self._keys.after(first * self._depth), self._key_scales.after(first)
        self._call(_round_keys, panel, self._depth, *places)

    def take_values(self, values: Value, first: Value, count: Value) -> None:
        places = self._values.after(first * self._pitch), self._value_scales.after(first)
        self._call(_round_values, values, count, self._pitch, *places)

    def score(self, rows: Value, first: Value, scores: Matrix) -> None:
        """Multiplies the queries by the panel of keys from `first` on."""
        panel = Matrix(self._keys.after(first * self._depth).pointer, self._tile.width)
        queries = Matrix(self._queries.pointer, self._depth)
        self._micro.call(rows, self._depth, queries, panel, scores)
        self._call(_scale_scores, *scores, rows, self._row_scales, self._key_scales.after(first))

    def mix(self, rows: Value, weights: Matrix, first: Value, count: Value, sums: Value) -> None:
        """Adds to `sums` the `count` values from `first` on, or starts them if that is 0."""
        fn, pitch, scales = self._fn, self._pitch, self._value_scales.after(first)
        self._call(_round_weights, *weights, rows, count, scales, self._weights, self._row_scales)
        left = Matrix(self._weights.pointer, SUMMED_AT_ONCE)
        with fn.loop(0, pitch, self._tile.width) as column:
            panel = Matrix(self._values.after(first * pitch + 2 * column).pointer, pitch)
            own = Matrix(self._sums.after(column).pointer, pitch)
            self._micro.call(rows, ceil_div(count, 2) * 2, left, panel, own)
        self._call(_add_sums, self._sums, rows, pitch, self._row_scales, sums, first)


def _scale(*bounds: Value) -> Value:
    """The largest of `bounds`, or NaN if the last is."""
    fn = bounds[0].fn
    return reduce(fn.max, bounds, fn.constant(SMALLEST_SCALE, bounds[0].type))


def _levels(x: Value, inverse: Value) -> Value:
    """`x * inverse`, rounded, in the low 16 bits of an int32."""
    return x.fn.multiply_add(x, x.fn.splat(inverse, x.type.lanes), float(ROUNDER)).bits_as(I32)


def _paired(low: Value, high: Value) -> Value:
    return low & 0xFFFF | high << 16


def _total(x: Value) -> Value:
    while x.type.lanes > 1:
        low, high = x.fn.split(x, x.type.lanes // 2)
        x = low + high
    return x.fn.extract(x, 0)


def _scale_by_norm(peak: Value, squares: Value) -> Value:
    """`squares` is the sum of the squares of numbers that were divided by `_scale(peak)`."""
    by_norm = peak.fn.intrinsic("sqrt", squares) * (_scale(peak) / LARGEST_NORM)
    return _scale(peak / largest_level(INT16), by_norm)


def _vectors(row: Row, count: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
    with row.fn.loop(0, count, lanes) as position:
        yield position, row.load(position, lanes)


def _peak(row: Row, count: Value, lanes: int) -> Value:
    peaks = row.fn.variable(0, I32.times(lanes))
    for _, x in _vectors(row, count, lanes):
        peaks.set(row.fn.max(peaks.get(), magnitude_bits(x)))
    return row.fn.reduce("smax", peaks.get()).bits_as(F32)


def _round_queries(tile: Tile, fn: Function) -> None:
    queries, rows, depth, rounded, scales = fn.parameters
    with fn.loop(0, rows) as number:
        row, result = Row(queries, F32).after(number * depth), Row(rounded, U16)
        peak, squares = _peak(row, depth, tile.lanes), fn.variable(0, F32.times(tile.lanes))
        inverse = fn.splat(1 / _scale(peak), tile.lanes)
        for _, x in _vectors(row, depth, tile.lanes):
            squares.set(fn.multiply_add(x * inverse, x * inverse, squares.get()))
        Row(scales, F32)[number] = scale = _scale_by_norm(peak, _total(squares.get()))
        inverse = 1 / scale
        for position, x in _vectors(row, depth, tile.lanes):
            result.store(number * depth + position, _levels(x, inverse).to(U16))


def _round_keys(tile: Tile, fn: Function) -> None:
    """A panel has a key in each lane."""
    (panel, depth, rounded, scales), width = fn.parameters, tile.width
    keys, size = Row(panel, F32), depth * width
    peaks, squares = (fn.variable(0, element.times(width)) for element in (I32, F32))
    for _, x in _vectors(keys, size, width):
        peaks.set(fn.max(peaks.get(), magnitude_bits(x)))
    inverse = 1 / _scale(peak := peaks.get().bits_as(F32))
    for _, x in _vectors(keys, size, width):
        squares.set(fn.multiply_add(x * inverse, x * inverse, squares.get()))
    fn.store(scales, scale := _scale_by_norm(peak, squares.get()))
    inverse = 1 / scale
    with fn.loop(0, size, 2 * width) as position:
        pair = (_levels(keys.load(position + n, width), inverse) for n in (0, width))
        Row(rounded, U16).store(position, _paired(*pair))


def _round_values(tile: Tile, fn: Function) -> None:
    values, count, pitch, rounded, scales = fn.parameters
    with fn.loop(0, count, 2) as first:
        pair = []
        for key in (first, fn.min(first + 1, count - 1)):
            row = Row(values, F32).after(key * pitch)
            Row(scales, F32)[key] = scale = _scale(_peak(row, pitch, tile.lanes) / _LARGEST_VALUE)
            pair.append((row, 1 / scale))
        with fn.loop(0, pitch, tile.lanes) as column:
            levels = (_levels(row.load(column, tile.lanes), inverse) for row, inverse in pair)
            Row(rounded, U16).store(first * pitch + 2 * column, _paired(*levels))


def _scale_scores(tile: Tile, fn: Function) -> None:
    scores, pitch, rows, row_scales, key_scales = fn.parameters
    of_keys = Row(key_scales, F32).load(0, tile.width)
    with fn.loop(0, rows) as number:
        sums = Row(scores, I32).load(number * pitch, tile.width).to(F32)
        of_row = fn.splat(Row(row_scales, F32)[number], tile.width)
        Row(scores, F32).store(number * pitch, sums * of_keys * of_row)


def _round_weights(tile: Tile, fn: Function) -> None:
    """Overwrites the float32 weights, and rounds as far as a whole panel, with zeros."""
    (weights, pitch, rows, count, value_scales, rounded, scales), width = fn.parameters, tile.width
    whole, inside = count & -width, lanes_below(count & width - 1, width)
    with fn.loop(0, rows) as number:
        row, result = Row(weights, F32).after(number * pitch), Row(rounded, U16)
        peaks, totals = (fn.variable(0, F32.times(width)) for _ in range(2))
        for start, stop, mask in ((0, whole, None), (whole, count, inside)):
            with fn.loop(start, stop, width) as key:
                x = row.load(key, width, mask) * Row(value_scales, F32).load(key, width, mask)
                row.store(key, x)
                size = fn.intrinsic("fabs", x)
                peaks.set(fn.max(size, peaks.get()))
                totals.set(totals.get() + size)
        peak = fn.reduce("smax", peaks.get().bits_as(I32)).bits_as(F32)
        scale = _scale(peak / largest_level(INT16), _total(totals.get()) / _LARGEST_TOTAL)
        Row(scales, F32)[number], inverse = scale, 1 / scale
        for key, x in _vectors(row, count, width):
            result.store(number * SUMMED_AT_ONCE + key, _levels(x, inverse).to(U16))


def _add_sums(tile: Tile, fn: Function) -> None:
    sums, rows, pitch, scales, results, adds = fn.parameters
    with fn.loop(0, rows) as number:
        scale = fn.splat(Row(scales, F32)[number], tile.lanes)
        row = Row(results, F32).after(number * pitch)
        for column, x in _vectors(Row(sums, I32).after(number * pitch), pitch, tile.lanes):
            before = fn.select(adds.ne(0), row.load(column, tile.lanes), 0)
            row.store(column, fn.multiply_add(x.to(F32), scale, before))
