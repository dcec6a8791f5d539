"""The Triton kernels of MoE routing: a stable counting sort, and a copy that reads a token once.

1. Each chunk of assignments is counted by expert, and ranked among its own.
2. Each expert's counts are summed along the chunks.
3. One program sums the experts' totals, and writes the counts.
4. Each token's program adds those three to find its rows, and writes them. It also zeroes the
   rows with its own assignments' numbers, if those are past the last selected one.

A small call is step 4 alone: an assignment's row is the number of those that sort before it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from anyshape import kit
from anyshape.backends.triton.scalars import apply, fold
from anyshape.backends.triton.values import F32, I32, I64, Value, Variable
from anyshape.dims import Size
from anyshape.kit.device_kernel import DeviceKernel, Program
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


class _Routing:
    def __init__(self, k: DeviceKernel, call: kit.Call) -> None:
        self.k, self.call = k, call
        self.start, self.experts, self.count_format = Modes.of(call)
        self.assignments = call.expert_idx.count
        self.x, self.ids = k.reads(call.x), k.reads(call.expert_idx)
        self.scale = call.scale and k.reads(call.scale)
        self.offset = k.reads(call.offset) if call.quant_mode == STATIC else None
        self.expanded, self.row_idx, self.counts, self.scales = k.results
        self.chunk = 128 if k.device.is_gpu else 32  # a block holds chunk x chunk elements
        self.chunks = kit.ceildiv(self.assignments, self.chunk)
        self.ranks = k.workspace(np.int32, self.assignments)
        self.table = k.workspace(np.int32, self.experts * self.chunks)
        self.totals, self.firsts = (k.workspace(np.int32, self.experts) for _ in range(2))

    def _expert(self, p: Program, assignment: Value, is_there: Value | None = None) -> Value:
        """The assignment's expert, counted from the range's start, or -1 if it is not selected."""
        is_there = assignment < p.long(self.assignments) if is_there is None else is_there
        given = p.load(self.ids, assignment, is_there)
        is_selected = is_there & (given >= self.start) & (given < self.start + self.experts)
        return p.fn.where(is_selected, given.to(I32) - self.start, -1)

    def count(self, when: Sequence[Size]) -> None:
        with self.k.routine("route_count", 2, when) as p, p.grid(self.chunks) as (chunk,):
            own, other = (p.line(self.chunk, d) + chunk * self.chunk for d in (0, 1))
            theirs, is_earlier = self._expert(p, other), other.to(I32) < own.to(I32)
            ranks = fold("sum", (theirs.eq(self._expert(p, own)) & is_earlier).to(I32))
            p.store(self.ranks, own, ranks, own < p.long(self.assignments))
            with p.steps(p.long(self.experts), self.chunk, 0) as (expert, is_there):
                seen = fold("sum", theirs.eq(expert.to(I32)).to(I32))
                p.store(self.table, expert * p.long(self.chunks) + chunk, seen, is_there)

    def sum_chunks(self, when: Sequence[Size]) -> None:
        with self.k.routine("route_sum_chunks", 1, when) as p, p.grid(self.experts) as (expert,):
            total, chunks = Variable(p.fn.constant(0, I32)), p.long(self.chunks)
            with p.steps(chunks, 512) as (chunk, is_there):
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
        with p.steps(p.long(self.experts), self.k.lanes(self.experts, 256, 128), 0) as step:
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
        rank = 2 if self.k.device.is_gpu else 1  # an NPU moves one row at a time
        scalings: list[tuple[bool, list[Size]]] = [(False, [])]
        if call.quant_mode == DYNAMIC and call.scale is not None:
            scalings = [(False, [1 - call.scale.shape[0]]), (True, [call.scale.shape[0] - 2])]
        for multiple, is_aligned in self.k.alignments(self.expanded.dtype.itemsize, hidden):
            for by_expert, is_scaled_so in scalings:
                with self.k.routine("route_copy", rank, [*when, *is_aligned, *is_scaled_so]) as p:
                    self._copy(p, p.long(hidden, multiple), by_expert, is_small)

    def _copy(self, p: Program, hidden: Value, by_expert: bool, is_small: bool) -> None:
        call, (tokens, width) = self.call, self.call.expert_idx.shape
        height = self.k.lanes(width, 8, 1) if p.writer.rank == 2 else 1
        lanes = self.k.lanes(
            call.x.shape[1], 512 if by_expert else 2048, 64 if call.quant_mode == COPY else 256
        )
        # A dynamic scale needs the whole row. Even an empty row has an index to write.
        pieces = 0 if call.quant_mode == DYNAMIC else kit.ceildiv(call.x.shape[1], lanes)
        groups = kit.ceildiv(width, height)
        with p.grid(tokens, groups, kit.maximum(pieces, 1)) as (token, group, piece):
            choice = p.line(height, 0) + group * height
            assignment, is_there = token * p.long(width) + choice, choice < p.long(width)
            expert = self._expert(p, assignment, is_there)
            row_of = self._row_by_counting if is_small else self._row_from_tables
            row = row_of(p, assignment, expert)
            rows = p.long(self.k.types[3].shape[0])
            has_room = (row >= 0) & (row < rows)

            def element(column: Value, is_inside: Value) -> Value:
                given = p.load(self.x, token * hidden + column, is_inside)
                if call.quant_mode != DYNAMIC or self.scale is None:
                    return given if call.quant_mode == COPY else given.to(F32)
                if by_expert:
                    column, is_inside = expert.to(I64) * hidden + column, has_room & is_inside
                return given.to(F32) * p.load(self.scale, column, is_inside)

            step = None
            if call.quant_mode == DYNAMIC:
                step = _step(p, hidden, lanes, expert.shape if by_expert else (), element)
            own_piece = piece if step is None else None
            with _columns(p, hidden, lanes, own_piece) as (column, is_inside):
                value = self._quantised(p, element(column, is_inside), step)
                p.store(self.expanded, row * hidden + column, value, has_room & is_inside)
            with p.fn.when(piece.eq(0)):
                if call.row_idx_type:
                    p.store(self.row_idx, row, assignment, row >= 0)
                else:
                    p.store(self.row_idx, assignment, row, is_there)
                if call.quant_mode == COPY and self.scale is not None:
                    p.store(self.scales, row, p.load(self.scale, token), has_room)
                else:
                    p.store(self.scales, row, 0 if step is None else step, has_room)
            if not call.drop_pad_mode:
                is_spare = is_there & (assignment >= self._selected(p, is_small))
                with p.fn.when(fold("max", is_spare, whole=True)):
                    is_row = is_spare & (assignment < rows)
                    with _columns(p, hidden, lanes, own_piece) as (column, is_inside):
                        p.store(self.expanded, assignment * hidden + column, 0, is_row & is_inside)
                    p.store(self.scales, assignment, 0, is_row)
                    if call.row_idx_type:
                        p.store(self.row_idx, assignment, -1, is_spare)
            if is_small and call.expert_tokens_num_flag:
                with p.fn.when((token + group + piece).eq(0)):
                    self._write_counts(p, lambda expert, _: self._total_by_counting(p, expert))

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
        with self.k.routine("route_pad", 1) as p, p.grid(self.experts, capacity) as (expert, place):
            row = expert * p.long(capacity) + place
            with p.fn.when(place >= p.load(self.totals, expert).to(I64)):
                with p.steps(p.long(hidden), self.k.lanes(hidden, 1024, 32)) as (column, is_inside):
                    p.store(self.expanded, row * p.long(hidden) + column, 0, is_inside)
                p.store(self.scales, row, 0)


@contextmanager
def _columns(
    p: Program, hidden: Value, lanes: int, piece: Value | None
) -> Iterator[tuple[Value, Value]]:
    """The columns of one piece of a row with their mask, or a loop over the whole row."""
    if piece is None:
        with p.steps(hidden, lanes) as step:
            yield step
    else:
        column = p.line(lanes) + piece * lanes
        yield column, column < hidden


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
