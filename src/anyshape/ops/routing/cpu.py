"""The tiling plan and the CPU kernel of MoE routing.

1. Each core counts a run of the assignments, by expert.
2. One core turns those counts into the first row of each (expert, core).
3. Each core walks its run again, and gives every assignment its row.
4. Tokens are split between cores. Each is read once and written to its rows. Each core also
   zeroes a share of the rows that no assignment has, or they would show an earlier call's tokens.
5. Under drop/pad, experts are split between cores, which zero the rows that stayed empty.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.kit import Memory, Scalar, Shares, eq, le, lt
from anyshape.ops.routing.modes import COPY, DYNAMIC, ENDS, PAIRS, STATIC, Modes

# The least work that is worth launching a core for.
_ASSIGNMENTS_PER_CORE = 4096
_BYTES_PER_CORE = 32 * 1024
_VECTOR_BYTES = 64


@dataclass(frozen=True)
class RoutingPlan:
    assignments: Shares
    tokens: Shares
    padded_experts: Shares
    piece: Size  # the elements of a token that a core holds at once
    count_buffer_bytes: Size
    row_buffer_bytes: Size
    workspace_bytes: Size


def plan_routing(call: kit.Call, target: kit.Target) -> RoutingPlan:
    (tokens, hidden), count = call.x.shape, call.expert_idx.count
    experts = Modes.of(call).experts
    element_bytes = call.x.dtype.itemsize if call.quant_mode == COPY else 1

    def cores_for(amount: Size, per_core: int) -> Size:
        return kit.minimum(kit.maximum(kit.floordiv(amount, per_core), 1), target.cores)

    assignments = Shares.of(count, cores_for(count, _ASSIGNMENTS_PER_CORE + experts))
    copying_cores = cores_for(count * hidden * call.x.dtype.itemsize, _BYTES_PER_CORE)
    piece = kit.minimum(kit.maximum(hidden, 1), target.fitting(target.budget // 2, element_bytes))
    tables = (4 * assignments.cores * experts, 4 * experts, 4 * count)
    return RoutingPlan(
        assignments,
        Shares.of(kit.minimum(tokens, count), copying_cores),
        Shares.of(call.expert_num * call.drop_pad_mode, copying_cores),
        piece,
        target.aligned(4 * experts),
        target.aligned(piece * element_bytes),
        target.allocated(*tables),
    )


def write_routing(k: kit.Kernel, call: kit.Call, plan: RoutingPlan) -> None:
    routing = _Routing(k, call, plan)
    routing.count()
    routing.accumulate()
    routing.place()
    routing.copy()
    if call.drop_pad_mode:
        routing.pad()


class _Routing:
    def __init__(self, k: kit.Kernel, call: kit.Call, plan: RoutingPlan) -> None:
        self.k, self.call, self.plan = k, call, plan
        self.start, self.experts, self.count_format = Modes.of(call)
        self.hidden = call.x.shape[1]
        self.x, self.ids = k.reads(call.x), k.reads(call.expert_idx)
        self.scale = call.scale and k.reads(call.scale)
        self.expanded, self.row_idx, self.counts, self.scales = k.results
        self.table = k.workspace(np.int32, plan.assignments.cores, self.experts)
        self.totals = k.workspace(np.int32, self.experts)
        self.selected = k.workspace(np.int32, 1)
        self.rows = (
            k.workspace(np.int32, call.expert_idx.count) if call.row_idx_type else self.row_idx
        )

    @contextmanager
    def _selected(self, assignment: Size) -> Iterator[Size]:
        """Runs a block if the assignment is selected, with its expert's place in the range."""
        expert = self.k.size(self.ids[assignment])
        with self.k.when(le(self.start, expert), lt(expert, self.start + self.experts)):
            yield expert - self.start

    def count(self) -> None:
        k, shares = self.k, self.plan.assignments
        with k.tasks(shares.cores, 4 * shares.units) as core:
            seen = k.local(np.int32, self.experts)
            with k.vector(self.experts) as e:
                seen[e] = 0
            with k.loop(shares.start(core), shares.stop(core)) as p, self._selected(p) as expert:
                seen[expert] += 1
            with k.vector(self.experts) as e:
                self.table[core, e] = seen[e]

    def accumulate(self) -> None:
        k, call, kind = self.k, self.call, self.count_format
        with k.tasks(1):
            row, pairs = k.local(np.int32), k.local(np.int64)
            row[()] = pairs[()] = 0
            with k.loop(0, self.experts) as e:
                if call.drop_pad_mode:
                    row[()] = 0  # places are counted within each expert
                first = k.keep(row[()])
                with k.loop(0, self.plan.assignments.cores) as core:
                    count = k.keep(self.table[core, e])
                    self.table[core, e] = row[()]
                    row[()] += count
                total = self.totals[e] = row[()] - first
                if kind == PAIRS:
                    with k.when(total > 0):
                        pair = k.size(pairs[()])
                        self.counts[pair, 0] = e + self.start
                        self.counts[pair, 1] = total.to(np.int64)
                        pairs[()] += 1
                elif kind is not None:
                    self.counts[e] = (row[()] if kind == ENDS else total).to(np.int64)
            self.selected[0] = row[()]
            if kind == PAIRS:
                used = 2 * k.size(pairs[()])
                with k.vector(2 * call.expert_num - used) as j:
                    self.counts[used + j] = 0

    def place(self) -> None:
        k, call, shares = self.k, self.call, self.plan.assignments
        with k.tasks(shares.cores, 8 * shares.units) as core:
            following = k.local(np.int32, self.experts)
            with k.vector(self.experts) as e:
                following[e] = self.table[core, e]
            with k.loop(shares.start(core), shares.stop(core)) as p:
                self.rows[p] = -1
                with self._selected(p) as expert:
                    row = k.size(following[expert])
                    following[expert] = row + 1
                    if call.drop_pad_mode:
                        with k.when(lt(row, call.expert_capacity)):
                            self.rows[p] = expert * call.expert_capacity + row
                    else:
                        self.rows[p] = row
                    if call.row_idx_type:
                        self.row_idx[row] = p

    @contextmanager
    def _rows_of(self, token: Size) -> Iterator[tuple[Size, Size]]:
        """A loop over the token's assignments that have a row, with that row."""
        k, width = self.k, self.ids.shape[1]
        with k.loop(token * width, (token + 1) * width) as p:
            row = k.size(self.rows[p])
            with k.when(le(0, row), lt(row, self.scales.shape[0])):
                yield p, row

    def copy(self) -> None:
        k, call, shares = self.k, self.call, self.plan.tokens
        row_vectors = kit.floordiv(self.hidden * call.x.dtype.itemsize, _VECTOR_BYTES) + 4
        with k.tasks(shares.cores, 6 * row_vectors * call.expert_idx.count) as core:
            held = k.local(self.expanded.dtype, self.plan.piece)
            with k.loop(shares.start(core), shares.stop(core)) as token:
                if call.quant_mode != DYNAMIC or self.scale is None:
                    self._shared_by_rows(token, held, None)
                else:
                    with k.when(eq(self.scale.shape[0], 1)):
                        self._shared_by_rows(token, held, 0)
                    with k.when(lt(1, self.scale.shape[0])), self._rows_of(token) as (p, row):
                        element, step = self._element(token, k.size(self.ids[p]) - self.start)
                        with k.vector(self.hidden) as j:
                            self.expanded[row * self.hidden + j] = element(j)
                        self.scales[row] = step
            if not call.drop_pad_mode:
                self._clear_unselected(core, shares.cores)

    def _clear_unselected(self, core: Size, cores: Size) -> None:
        k, selected = self.k, self.k.size(self.selected[0])

        def share(end: Size) -> tuple[Size, Size]:
            each = kit.ceildiv(end - selected, kit.maximum(cores, 1))
            first = k.size(selected + core * each)
            return first, k.size(kit.minimum(each, end - first))

        with k.when(lt(selected, self.scales.shape[0])):
            self._clear_rows(*share(self.scales.shape[0]))
        if self.call.row_idx_type:
            first, count = share(self.row_idx.shape[0])
            with k.vector(count) as j:
                self.row_idx[first + j] = -1

    def _clear_rows(self, first: Size, count: Size) -> None:
        with self.k.vector(count * self.hidden) as j:
            self.expanded[first * self.hidden + j] = 0
        with self.k.vector(count) as j:
            self.scales[first + j] = 0

    def _shared_by_rows(self, token: Size, held: Memory, scale_row: Size | None) -> None:
        """Writes a token whose rows are all equal, so each piece is computed once."""
        k, is_wanted = self.k, self.k.local(bool)
        is_wanted[()] = False
        with self._rows_of(token):
            is_wanted[()] = True
        with k.when(is_wanted[()]):
            element, step = self._element(token, scale_row)
            with k.loop(0, self.hidden, self.plan.piece) as first:
                length = kit.minimum(self.plan.piece, self.hidden - first)
                with k.vector(length) as j:
                    held[j] = element(first + j)
                with self._rows_of(token) as (_, row), k.vector(length) as j:
                    self.expanded[row * self.hidden + first + j] = held[j]
            with self._rows_of(token) as (_, row):
                self.scales[row] = step

    def _element(
        self, token: Size, scale_row: Size | None
    ) -> tuple[Callable[[Size], Scalar], Scalar | float]:
        """An element of the token's row by its position, and the row's scale."""
        k, x, scale, mode = self.k, self.x, self.scale, self.call.quant_mode
        if mode == COPY:
            return lambda j: x[token, j], scale[token] if scale else 0.0

        def saturated(steps: Scalar) -> Scalar:
            return steps.apply("round").apply("max", -128).apply("min", 127).to(np.int8)

        def smoothed(j: Size) -> Scalar:
            real = x[token, j].to(np.float32)
            return real if scale_row is None else real * scale[scale_row, j]

        if mode == STATIC:
            offset = k.reads(self.call.offset)
            return lambda j: saturated(smoothed(j) * scale[0] + offset[0]), 0.0
        largest = k.reduce("max_number", self.hidden, lambda j: abs(smoothed(j)))
        step = k.keep(largest.apply("max", 0) / 127)
        divisor = k.keep((step > 0).choose(step, np.inf))
        return lambda j: saturated(smoothed(j) / divisor), step

    def pad(self) -> None:
        k, capacity, shares = self.k, self.call.expert_capacity, self.plan.padded_experts
        with (
            k.tasks(shares.cores, kit.floordiv(kit.product(self.expanded.shape), 8)) as core,
            k.loop(shares.start(core), shares.stop(core)) as e,
        ):
            filled = kit.minimum(k.size(self.totals[e]), capacity)
            self._clear_rows(e * capacity + filled, capacity - filled)
