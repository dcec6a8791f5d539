"""The tiling plan of scatter mean's gradient. Sizes may be numbers or symbolic.

With rows of one element, a *head* is one combination of the index's other axes: `length` indices
into `targets` gradients. Its gradients are resident in the buffer, whole (small mode) or in slices
(large mode). With longer rows, the unit is one index and its row (line mode).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from anyshape.dims import Size
from anyshape.kit import (
    Shares,
    Stage,
    Target,
    ceildiv,
    floordiv,
    if_nonnegative,
    if_zero,
    maximum,
    minimum,
    mod,
)
from anyshape.ops.scatter.layout import Layout

SMALL, LARGE, LINE = range(3)
MODE_NAMES = ("small", "large", "line")

_STREAMED_INDICES = 2048
_BATCHED_ROWS_BELOW = 512
_LINES_ON_ONE_CORE, _SMALLEST_LINE_SHARE = 8, 4
_EVEN_ENOUGH = 10  # with this many units each, no core has over 1.1 times the mean


@dataclass(frozen=True)
class HeadPlan:
    """A *group* is one slice of a head's gradients, with all the head's indices.

    A unit is `unit_indices` consecutive indices: a whole group, or one index where whole groups
    would load the cores unevenly. A task holds the gradients of `task_groups` groups, and takes
    at most `task_indices` of their indices.
    """

    shares: Shares
    unit_indices: Size
    slices: Size
    slice_length: Size
    task_groups: Size
    task_indices: Size
    element_bytes: int

    @property
    def buffers(self) -> dict[str, Size]:
        resident = self.task_groups * self.slice_length * self.element_bytes
        streamed = self.task_indices * self.element_bytes
        return {
            "gradients": resident,
            "counts": resident,
            "indices": self.task_indices * 4,
            "results": streamed,
        }


@dataclass(frozen=True)
class LinePlan:
    """Line mode: a task takes `task_lines` indices, and batches their rows or streams each."""

    shares: Shares
    task_lines: Size
    batches_rows: Size  # 1 or 0
    piece: Size  # the elements of each of the row buffers
    element_bytes: int

    @property
    def buffers(self) -> dict[str, Size]:
        rows = self.piece * self.element_bytes
        return {
            "indices": self.task_lines * 4,
            "rows": rows,
            "other rows": rows * (1 - self.batches_rows),
        }


@dataclass(frozen=True)
class GradientPlan:
    """The plans of all modes. Only the one for `mode` launches any core."""

    mode: Size
    heads: HeadPlan
    lines: LinePlan
    target: Target


def gradient_stages(layout: Any, plan: Any) -> list[Stage]:
    """The stages for the plan checker. `layout` and `plan` must hold numbers, not symbols."""
    results = layout.indices if layout.tail else 0
    if plan.mode == LINE:
        lines = plan.lines
        return [
            Stage("line mode, by lines", results, lines.shares, lines.task_lines, lines.buffers)
        ]
    heads, mode = plan.heads, MODE_NAMES[plan.mode]
    scanned = results * heads.slices  # each slice scans all the indices of its head
    if heads.unit_indices > 1 or heads.task_groups > 1:
        name = f"{mode} mode, by {'slices' if plan.mode == LARGE else 'heads'}"
        units = scanned // max(heads.unit_indices, 1)
        return [Stage(name, units, heads.shares, heads.task_groups, heads.buffers)]
    name = f"{mode} mode, by indices"
    return [Stage(name, scanned, heads.shares, heads.task_indices, heads.buffers, layout.length)]


def plan_gradient(layout: Layout, target: Target, element_bytes: int = 4) -> GradientPlan:
    """Chooses the mode and its tiling. `element_bytes` is of the type that the division runs in."""
    # Four buffers are each rounded up.
    room = target.budget - 4 * target.alignment
    per_index, per_gradient = 4 + element_bytes, 2 * element_bytes
    streamed = minimum(maximum(layout.length, 1), min(_STREAMED_INDICES, room // 2 // per_index))
    most_resident = floordiv(room - streamed * per_index, per_gradient)
    mode = if_zero(
        layout.tail - 1, if_nonnegative(most_resident - layout.targets, SMALL, LARGE), LINE
    )
    if target.buffer_is_cache:
        # A cache needs nothing resident. Gathering in memory order beats slices and strided heads.
        mode = if_zero(mode, if_zero(layout.after - 1, SMALL, LINE), LINE)
    has_results = minimum(layout.tail, 1)
    heads = layout.before * layout.after * if_zero(mode - LINE, 0, minimum(layout.length, 1))

    slices = maximum(ceildiv(layout.targets, most_resident), 1)
    whole = floordiv(room, maximum(layout.length * per_index + layout.targets * per_gradient, 1))
    groups = heads * slices
    is_even = if_nonnegative(
        groups - _EVEN_ENOUGH * target.cores, 1, if_zero(mod(groups, target.cores), 1, 0)
    )
    task_groups = if_zero(is_even, 1, maximum(minimum(whole, ceildiv(groups, target.cores)), 1))
    head_plan = HeadPlan(
        Shares.of(if_zero(is_even, groups * layout.length, groups), target.cores),
        if_zero(is_even, 1, layout.length),
        slices,
        ceildiv(layout.targets, slices),
        task_groups,
        if_zero(whole, streamed, maximum(task_groups * layout.length, 1)),
        element_bytes,
    )
    lines = if_zero(mode - LINE, layout.indices * has_results, 0)
    return GradientPlan(
        mode, head_plan, _plan_lines(lines, layout.tail, target, room, element_bytes), target
    )


def _plan_lines(lines: Size, tail: Size, target: Target, room: int, element_bytes: int) -> LinePlan:
    share = maximum(ceildiv(lines, target.cores), _SMALLEST_LINE_SHARE)
    cores = if_nonnegative(_LINES_ON_ONE_CORE - lines, 1, ceildiv(lines, share))
    share = maximum(ceildiv(lines, cores), 1)
    fitting = floordiv(room, tail * element_bytes + 4)
    batches = if_zero(
        mod(tail, 8), if_nonnegative(_BATCHED_ROWS_BELOW - 1 - tail, minimum(fitting, 1), 0), 0
    )
    streamed = min(_STREAMED_INDICES, room // 8)
    task_lines = minimum(share, if_zero(batches, streamed, fitting))
    longest_piece = (room - 4 * streamed) // 2 // element_bytes
    piece = if_zero(batches, minimum(tail, longest_piece), task_lines * tail)
    return LinePlan(Shares.of(lines, cores), task_lines, batches, piece, element_bytes)
