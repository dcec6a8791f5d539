"""The Triton kernels of MoE routing: a stable counting sort, and a copy that reads a token once.

1. Each chunk of assignments is counted by expert, and ranked among its own.
2. Each expert's counts are summed along the chunks.
3. One program sums the experts' totals, and writes the counts.
4. Each token's program adds those three to find its rows, and writes them. It also zeroes the
   rows with its own assignments' numbers, if those are past the last selected one.

On a GPU, a small call is step 4 alone: an assignment's row is the number of those that sort before
it. On an NPU, the call's plan deals each step's units to the cores.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from anyshape import kit
from anyshape.backends.triton.scalars import apply, fold
from anyshape.backends.triton.values import F32, I32, I64, Value, Variable
from anyshape.dims import Size
from anyshape.kit.device_kernel import DeviceKernel, Program
from anyshape.ops.routing.device_plan import (
    CHUNK,
    SUMMED_CHUNKS,
    SUMMED_EXPERTS,
    NpuPlan,
    plan_for_npu,
    table_lengths,
)
from anyshape.ops.routing.modes import COPY, DYNAMIC, ENDS, PAIRS, STATIC, Modes

_SMALL = 1024  # assignments
_LAST_KEY = 2**31 - 1


def write_routing(k: DeviceKernel, call: kit.Call) -> None:
    routing, count = _Routing(k, call), call.expert_idx.count
    is_large: list[Size] = []
    if k.device.is_gpu and not call.drop_pad_mode:
        routing.copy([count - 1, _SMALL - count], is_small=True)
        is_large = [kit.maximum(count - _SMALL - 1, -count)]  # or empty, and only counted
    routing.count(is_large)
    routing.sum_chunks(is_large)
    routing.sum_experts(is_large)
    routing.copy(is_large, is_small=False)
    if call.drop_pad_mode:
        routing.pad()


class _Choice(NamedTuple):
    """One of a token's assignments, or on a GPU a block of them."""

    assignment: Value
    is_there: Value
    expert: Value
    row: Value
    has_room: Value


class _Token(NamedTuple):
    number: Value
    hidden: Value
    lanes: int
    piece: Value | None  # the only one that the program takes, if there is one

    @contextmanager
    def columns(self, p: Program) -> Iterator[tuple[Value, Value]]:
        """The columns of the program's piece with their mask, or a loop over the whole row."""
        if self.piece is None:
            with p.steps(self.hidden, self.lanes) as step:
                yield step
        else:
            column = p.line(self.lanes) + self.piece * self.lanes
            yield column, column < self.hidden


class _Routing:
    def __init__(self, k: DeviceKernel, call: kit.Call) -> None:
        self.k, self.call = k, call
        self.start, self.experts, self.count_format = Modes.of(call)
        self.assignments = call.expert_idx.count
        self.x, self.ids = k.reads(call.x), k.reads(call.expert_idx)
        self.scale = call.scale and k.reads(call.scale)
        self.offset = k.reads(call.offset) if call.quant_mode == STATIC else None
        self.expanded, self.row_idx, self.counts, self.scales = k.results
        self.rows = k.types[3].shape[0]
        self.plan = None if k.device.is_gpu else k.passed(plan_for_npu(call, k.target))
        self.chunk = CHUNK if self.plan else 128
        self.chunks = kit.ceildiv(self.assignments, self.chunk)
        self.ranks, self.table, self.totals, self.firsts = (
            k.workspace(np.int32, length) for length in table_lengths(call, self.chunks)
        )

    def _expert(self, p: Program, assignment: Value, is_there: Value | None = None) -> Value:
        """The assignment's expert, counted from the range's start, or -1 if it is not selected."""
        is_there = assignment < p.long(self.assignments) if is_there is None else is_there
        given = p.load(self.ids, assignment, is_there)
        is_selected = is_there & (given >= self.start) & (given < self.start + self.experts)
        return p.fn.where(is_selected, given.to(I32) - self.start, -1)

    def count(self, when: Sequence[Size]) -> None:
        with (
            self.k.routine("route_count", 2, when) as p,
            p.tasks(self.plan.chunks) if self.plan else p.grid(self.chunks) as (chunk, *_),
        ):
            own, other = (p.line(self.chunk, d) + chunk * self.chunk for d in (0, 1))
            theirs, is_earlier = self._expert(p, other), other.to(I32) < own.to(I32)
            ranks = fold("sum", (theirs.eq(self._expert(p, own)) & is_earlier).to(I32))
            p.store(self.ranks, own, ranks, own < p.long(self.assignments))
            with p.steps(p.long(self.experts), self.chunk, 0) as (expert, is_there):
                seen = fold("sum", theirs.eq(expert.to(I32)).to(I32))
                p.store(self.table, expert * p.long(self.chunks) + chunk, seen, is_there)

    def sum_chunks(self, when: Sequence[Size]) -> None:
        with (
            self.k.routine("route_sum_chunks", 1, when) as p,
            p.tasks(self.plan.experts) if self.plan else p.grid(self.experts) as (expert, *_),
        ):
            total, chunks = Variable(p.fn.constant(0, I32)), p.long(self.chunks)
            with p.steps(chunks, SUMMED_CHUNKS) as (chunk, is_there):
                seen = p.load(self.table, expert * chunks + chunk, is_there)
                before = p.running_sum(seen) - seen + total.get()
                p.store(self.table, expert * chunks + chunk, before, is_there)
                total.set(total.get() + fold("sum", seen))
            p.store(self.totals, expert, total.get())

    def sum_experts(self, when: Sequence[Size]) -> None:
        with self.k.routine("route_sum_experts", 1, when) as p, p.grid(1):
            self._write_counts(p, lambda expert, there: p.load(self.totals, expert, there))

    def _write_counts(self, p: Program, total_of: Callable[[Value, Value], Value]) -> None:
        call, kind = self.call, self.count_format
        rows, pairs = (Variable(p.fn.constant(0, I32)) for _ in range(2))
        lanes = SUMMED_EXPERTS if self.plan else self.k.lanes(self.experts, SUMMED_EXPERTS)
        with p.steps(p.long(self.experts), lanes, 0) as step:
            expert, is_there = step
            total = total_of(expert, is_there)
            end = p.running_sum(total, 0) + rows.get()
            rows.set(rows.get() + fold("sum", total, whole=True))
            p.store(self.firsts, expert, end - total, is_there)
            if kind == PAIRS:
                is_used = total > 0
                pair = (p.running_sum(is_used.to(I32), 0) + pairs.get() - 1).to(I64)
                p.store(self.counts, pair * 2, expert + self.start, is_used)
                p.store(self.counts, pair * 2 + 1, total, is_used)
                pairs.set(pairs.get() + fold("sum", is_used.to(I32), whole=True))
            elif kind is not None:
                p.store(self.counts, expert, end if kind == ENDS else total, is_there)
        if kind == PAIRS:
            used = pairs.get().to(I64) * 2
            with p.steps(p.long(2 * call.expert_num) - used, 256) as (field, is_there):
                p.store(self.counts, used + field, 0, is_there)

    def _row_from_tables(self, p: Program, assignment: Value, expert: Value) -> Value:
        is_kept, wide = expert >= 0, expert.to(I64)
        place = p.load(self.table, wide * p.long(self.chunks) + assignment // self.chunk, is_kept)
        place = (place + p.load(self.ranks, assignment, is_kept)).to(I64)
        if self.call.drop_pad_mode:
            capacity = p.long(self.call.expert_capacity)
            return p.fn.where(is_kept & (place < capacity), wide * capacity + place, -1)
        return p.fn.where(is_kept, p.load(self.firsts, wide, is_kept).to(I64) + place, -1)

    def _row_by_counting(self, p: Program, assignment: Value, expert: Value) -> Value:
        def key(assignment: Value, expert: Value) -> Value:
            return p.fn.where(expert >= 0, expert * _SMALL + assignment.to(I32), _LAST_KEY)

        row = Variable(p.fn.constant(0, I32, expert.shape))
        with p.steps(p.long(self.assignments), 256) as (other, _):
            is_before = key(other, self._expert(p, other)) < key(assignment, expert)
            row.set(row.get() + fold("sum", is_before.to(I32)))
        return p.fn.where(expert >= 0, row.get(), -1).to(I64)

    def _total_by_counting(self, p: Program, expert: Value) -> Value:
        total = Variable(p.fn.constant(0, I32, expert.shape))
        with p.steps(p.long(self.assignments), 32) as (other, _):
            total.set(total.get() + fold("sum", self._expert(p, other).eq(expert.to(I32)).to(I32)))
        return total.get()

    def _selected(self, p: Program, is_small: bool) -> Value:
        """The number of selected assignments."""
        if not is_small:
            last = self.experts - 1
            return (p.load(self.firsts, last) + p.load(self.totals, last)).to(I64)
        total = Variable(p.fn.constant(0, I32))
        with p.steps(p.long(self.assignments), 256) as (other, _):
            total.set(total.get() + fold("sum", (self._expert(p, other) >= 0).to(I32), whole=True))
        return total.get().to(I64)

    def copy(self, when: Sequence[Size], is_small: bool) -> None:
        call, hidden = self.call, self.call.x.shape[1]
        scalings: list[tuple[bool, list[Size]]] = [(False, [])]
        if call.quant_mode == DYNAMIC and call.scale is not None:
            scalings = [(False, [1 - call.scale.shape[0]]), (True, [call.scale.shape[0] - 2])]
        for multiple, is_aligned in self.k.alignments(self.expanded.dtype.itemsize, hidden):
            for by_expert, is_scaled_so in scalings:
                needs = [*when, *is_aligned, *is_scaled_so]
                with self.k.routine("route_copy", 1 if self.plan else 2, needs) as p:
                    if self.plan:
                        self._copy_share(p, self.plan, by_expert)
                    else:
                        self._copy_piece(p, p.long(hidden, multiple), by_expert, is_small)

    def _copy_share(self, p: Program, plan: NpuPlan, by_expert: bool) -> None:
        """An NPU's program takes a run of tokens, and moves one row at a time."""
        with p.tasks(plan.tokens) as (number, _):
            token = _Token(number, p.long(self.call.x.shape[1]), plan.piece, None)

            @contextmanager
            def choices() -> Iterator[_Choice]:
                with p.fn.loop(0, p.long(self.call.expert_idx.shape[1])) as place:
                    yield self._choice(p, token, place, is_small=False)

            if by_expert:
                with choices() as own:
                    self._write_token(p, token, lambda: nullcontext(own), own, is_small=False)
            else:
                self._write_token(p, token, choices, None, is_small=False)

    def _copy_piece(self, p: Program, hidden: Value, by_expert: bool, is_small: bool) -> None:
        """A GPU's program takes one piece of a token, and a block of its rows."""
        call, (tokens, width) = self.call, self.call.expert_idx.shape
        height, lanes = (
            self.k.lanes(width, 8),
            self.k.lanes(call.x.shape[1], 512 if by_expert else 2048),
        )
        # A dynamic scale needs the whole row. Even an empty row has an index to write.
        is_whole = call.quant_mode == DYNAMIC
        pieces = 1 if is_whole else kit.maximum(kit.ceildiv(call.x.shape[1], lanes), 1)
        with p.grid(tokens, kit.ceildiv(width, height), pieces) as (number, group, piece):
            token = _Token(number, hidden, lanes, None if is_whole else piece)
            own = self._choice(p, token, p.line(height, 0) + group * height, is_small)
            self._write_token(
                p, token, lambda: nullcontext(own), own if by_expert else None, is_small
            )
            if is_small and call.expert_tokens_num_flag:
                with p.fn.when((number + group + piece).eq(0)):
                    self._write_counts(p, lambda expert, _: self._total_by_counting(p, expert))

    def _choice(self, p: Program, token: _Token, place: Value, is_small: bool) -> _Choice:
        width = p.long(self.call.expert_idx.shape[1])
        assignment, is_there = token.number * width + place, place < width
        expert = self._expert(p, assignment, is_there)
        row = (self._row_by_counting if is_small else self._row_from_tables)(p, assignment, expert)
        return _Choice(assignment, is_there, expert, row, (row >= 0) & (row < p.long(self.rows)))

    def _write_token(
        self,
        p: Program,
        token: _Token,
        choices: Callable[[], AbstractContextManager[_Choice]],
        scaled_for: _Choice | None,
        is_small: bool,
    ) -> None:
        """Writes the rows of `choices`. They are equal, unless `scaled_for` has their experts."""
        call, hidden = self.call, token.hidden

        def element(column: Value, is_inside: Value) -> Value:
            given = p.load(self.x, token.number * hidden + column, is_inside)
            if call.quant_mode != DYNAMIC or self.scale is None:
                return given if call.quant_mode == COPY else given.to(F32)
            if scaled_for:
                column = scaled_for.expert.to(I64) * hidden + column
                is_inside = scaled_for.has_room & is_inside
            return given.to(F32) * p.load(self.scale, column, is_inside)

        step = None
        if call.quant_mode == DYNAMIC:
            rows = scaled_for.expert.shape if scaled_for else ()
            step = _step(p, hidden, token.lanes, rows, element)
        with token.columns(p) as (column, is_inside):
            value = self._quantised(p, element(column, is_inside), step)
            with choices() as own:
                p.store(self.expanded, own.row * hidden + column, value, own.has_room & is_inside)
        with choices() as own:
            with nullcontext() if token.piece is None else p.fn.when(token.piece.eq(0)):
                if call.row_idx_type:
                    p.store(self.row_idx, own.row, own.assignment, own.row >= 0)
                else:
                    p.store(self.row_idx, own.assignment, own.row, own.is_there)
                if call.quant_mode == COPY and self.scale is not None:
                    step = p.load(self.scale, token.number)
                p.store(self.scales, own.row, 0 if step is None else step, own.has_room)
            if not call.drop_pad_mode:
                self._clear_spare(p, token, own, is_small)

    def _clear_spare(self, p: Program, token: _Token, own: _Choice, is_small: bool) -> None:
        row = own.assignment
        is_spare = own.is_there & (row >= self._selected(p, is_small))
        with p.fn.when(fold("max", is_spare, whole=True)):
            is_row = is_spare & (row < p.long(self.rows))
            with token.columns(p) as (column, is_inside):
                p.store(self.expanded, row * token.hidden + column, 0, is_row & is_inside)
            p.store(self.scales, row, 0, is_row)
            if self.call.row_idx_type:
                p.store(self.row_idx, row, -1, is_spare)

    def _quantised(self, p: Program, value: Value, step: Value | None) -> Value:
        if step is not None:
            value = apply("div", value, p.fn.where(step > 0, step, math.inf))
        elif self.offset is not None:
            value = value * p.load(self.scale, 0) + p.load(self.offset, 0)
        else:
            return value
        clipped = p.fn.map("tl.minimum", p.fn.map("tl.maximum", value, -128), 127)
        return p.fn.where(value.eq(value), apply("round", clipped), 0)  # the clip drops NaN

    def pad(self) -> None:
        capacity, hidden = self.call.expert_capacity, self.call.x.shape[1]
        lanes = self.plan.piece if self.plan else self.k.lanes(hidden, 1024)
        with self.k.routine("route_pad", 1) as p, self._empty_places(p) as (expert, place):
            row = expert * p.long(capacity) + place
            with p.steps(p.long(hidden), lanes) as (column, is_inside):
                p.store(self.expanded, row * p.long(hidden) + column, 0, is_inside)
            p.store(self.scales, row, 0)

    @contextmanager
    def _empty_places(self, p: Program) -> Iterator[tuple[Value, Value]]:
        capacity = self.call.expert_capacity
        if self.plan:
            with (
                p.tasks(self.plan.padded_experts) as (expert, _),
                p.fn.loop(p.load(self.totals, expert).to(I64), p.long(capacity)) as place,
            ):
                yield expert, place
        else:
            with (
                p.grid(self.experts, capacity) as (expert, place),
                p.fn.when(place >= p.load(self.totals, expert).to(I64)),
            ):
                yield expert, place


def _step(
    p: Program,
    hidden: Value,
    lanes: int,
    rows: tuple[int, ...],
    element: Callable[[Value, Value], Value],
) -> Value:
    """The dynamic scale of each row, or the one that they share."""
    largest = Variable(p.fn.constant(0, F32, (rows[0], lanes) if rows else p.line(lanes).shape))
    with p.steps(hidden, lanes) as step:
        largest.set(p.fn.map("tl.maximum", largest.get(), apply("abs", element(*step))))
    return apply("div", fold("max_number", largest.get(), whole=not rows), p.fn.constant(127, F32))
