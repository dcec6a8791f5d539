"""Attention's two products for a few rows, as in decoding: keys and values are read in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from anyshape.backends.cpu import scalars
from anyshape.backends.cpu.accesses import lanes_below
from anyshape.backends.cpu.dot_kernel import lane_sums
from anyshape.backends.cpu.frame import Task
from anyshape.backends.cpu.micro_kernel import emit_variants
from anyshape.backends.cpu.panel_readers import LINE_BYTES, Matrix
from anyshape.backends.cpu.points import Span
from anyshape.backends.llvm.ir import F32, U8, VOID, Function, Value
from anyshape.dims import Size
from anyshape.graph.dtypes import FLOAT32, DType, widened
from anyshape.loops import Axis, Load, Nest
from anyshape.loops.access import is_plain, linear_in
from anyshape.loops.terms import Apply, Broadcast, Convert, Term, Test, axes_of

FEWEST_KEYS = 32
_WIDEST, _MOST_ROWS = 256, 4
_MIXED_AT_ONCE, _MOST_VECTORS, _KEYS_AHEAD = 32, 4, 48
_Routine = Callable[[DType, int, int, Function, int], None]


class _Piece(NamedTuple):
    """Rows in memory, as far as the key `end`."""

    load: Load
    start: Size
    stride: Size
    end: Size | None


class Streamed:
    """The operand of a hook that only copies rows: from one tensor, or a past and its sequel."""

    def __init__(self, task: Task, pieces: list[_Piece], width: int) -> None:
        self._task, self._pieces, self._width = task, pieces, width

    @classmethod
    def of(cls, task: Task, hook: Nest) -> Streamed | None:
        (key, *columns), (value,) = hook.axes, hook.stores[0].operands
        width = columns[0].extent if len(columns) == 1 else None
        if width not in range(16, _WIDEST + 1, 16) or value.dtype != FLOAT32:
            return None
        value = _unwidened(value)
        parts: list[tuple[Term, Size | None]] = [(value, None)]
        if isinstance(value, Apply) and value.function == "select":
            test, past, new = value.operands
            test = test.operands[0] if isinstance(test, Broadcast) else test
            last = (
                linear_in(test.when[0], key)
                if isinstance(test, Test) and not test.when[1:]
                else None
            )
            if not last or last[0] != -1 or axes_of(last[1:]):
                return None
            parts = [(past, last[1] + 1), (new, None)]
        pieces = [
            piece
            for term, end in parts
            if (piece := _piece(term, key, columns[0], end, parts[0][1]))
        ]
        assert isinstance(width, int)
        return cls(task, pieces, width) if len(pieces) == len(parts) else None

    def _run(
        self, routine: _Routine, rows: Value, keys: Span, scores: Matrix, other: Matrix
    ) -> None:
        """Calls `routine` on each piece's share of `keys`, for a few rows at a time."""
        task, fn, sizes, first = self._task, self._task.fn, self._task.sizes.inner(), keys.start
        for load, start, stride, end in self._pieces:
            stop = keys.stop if end is None else fn.min(fn.max(sizes(end), first), keys.stop)
            offset, element = sizes(start) + first * sizes(stride), scalars.memory_type(load.dtype)
            source = fn.at(task.pointers[load.buffer], offset, element), sizes(stride)
            body = partial(routine, load.dtype, self._width, task.target.lanes(F32.bytes))
            name = f"{routine.__name__.removeprefix('_emit_')}_{load.dtype}_{self._width}"
            with fn.loop(0, rows, _MOST_ROWS) as top:
                own = fn.at(scores.pointer, top * scores.stride + first, F32), scores.stride
                beside = fn.at(other.pointer, top * other.stride, F32), other.stride
                operands = [fn.min(rows - top, _MOST_ROWS), stop - first, *source, *own, *beside]
                fn.call_routine(
                    name, VOID, operands, partial(emit_variants, most_rows=_MOST_ROWS, emit=body)
                )
            first = stop

    def score(self, rows: Value, queries: Value, keys: Span, scores: Matrix) -> None:
        self._run(_emit_score, rows, keys, scores, Matrix(queries, self._width))

    def mix(self, rows: Value, weights: Matrix, keys: Span, sums: Matrix) -> None:
        rows.fn.zero(sums.pointer, rows * sums.stride * F32.bytes)
        self._run(_emit_mix, rows, keys, weights, sums)


def _unwidened(term: Term) -> Term:
    return term.operands[0] if isinstance(term, Convert) and term.dtype == FLOAT32 else term


def _piece(
    term: Term, key: Axis, column: Axis, end: Size | None, past: Size | None
) -> _Piece | None:
    """A load may have no other condition than that its key is on its own side of `past`."""
    term = _unwidened(term)
    if type(term) is not Load or widened(term.dtype) != FLOAT32 or not is_plain(term.offset):
        return None
    sides = [] if past is None else [past - 1 - key.size if end is not None else key.size - past]
    along = linear_in(term.offset, column)
    down = linear_in(along[1], key) if along and along[0] == 1 else None
    if not down or axes_of(down[:1]) or not set(term.when) <= set(sides):
        return None
    return _Piece(term, down[1], down[0], end)


def _load(rows: Matrix, key: Value, column: int, dtype: DType, lanes: int) -> Value:
    fn, element = key.fn, scalars.memory_type(dtype)
    place = fn.at(fn.at(rows.pointer, key * rows.stride, element), column, element)
    return scalars.from_memory(fn.load(place, element.times(lanes)), dtype)


def _prefetch(rows: Matrix, key: Value, dtype: DType, width: int) -> None:
    start = key.fn.at(rows.pointer, (key + _KEYS_AHEAD) * rows.stride * dtype.itemsize, U8)
    for offset in range(0, width * dtype.itemsize, LINE_BYTES):
        key.fn.prefetch(key.fn.at(start, offset, U8), level=2)


def _emit_score(dtype: DType, width: int, lanes: int, fn: Function, rows: int) -> None:
    _, count, start, stride, scores, pitch, queries, _ = fn.parameters
    keys, vector, columns = Matrix(start, stride), F32.times(lanes), range(0, width, lanes)
    products = [fn.stack(F32, lanes * lanes) for _ in range(rows)]
    parts = [
        [fn.load(fn.at(queries, row * width + n, F32), vector) for n in columns]
        for row in range(rows)
    ]
    with fn.loop(0, count, lanes) as first:
        left = fn.min(count - first, lanes)
        with fn.loop(0, left) as n:
            _prefetch(keys, first + n, dtype, width)
            key = [_load(keys, first + n, column, dtype, lanes) for column in columns]
            for query, own in zip(parts, products, strict=True):
                total = fn.constant(0, vector)
                for pair in zip(query, key, strict=True):
                    total = fn.multiply_add(*pair, total)
                fn.store(fn.at(own, n * lanes, F32), total)
        for row, own in enumerate(products):
            totals = lane_sums([fn.load(fn.at(own, n * lanes, F32), vector) for n in range(lanes)])
            fn.store(fn.at(scores, row * pitch + first, F32), totals, lanes_below(left, lanes))


def _emit_mix(dtype: DType, width: int, lanes: int, fn: Function, rows: int) -> None:
    _, count, start, stride, weights, pitch, sums, sums_pitch = fn.parameters
    values, vector = Matrix(start, stride), F32.times(lanes)
    with fn.loop(0, count, _MIXED_AT_ONCE) as first:
        for low in range(0, width, _MOST_VECTORS * lanes):
            columns = range(low, min(low + _MOST_VECTORS * lanes, width), lanes)
            totals = {(row, n): fn.variable(0, vector) for n in columns for row in range(rows)}
            with fn.loop(first, fn.min(first + _MIXED_AT_ONCE, count)) as key:
                if not low:
                    _prefetch(values, key, dtype, width)
                own = [fn.load(fn.at(weights, row * pitch + key, F32), F32) for row in range(rows)]
                value = {n: _load(values, key, n, dtype, lanes) for n in columns}
                for (row, n), total in totals.items():
                    total.set(fn.multiply_add(fn.splat(own[row], lanes), value[n], total.get()))
            for (row, n), total in totals.items():
                place = fn.at(sums, row * sums_pitch + n, F32)
                fn.store(place, fn.load(place, vector) + total.get())
