"""The tiling plan of scatter mean's gradient. Sizes may be numbers or symbolic.

With rows of one element, a *head* is one combination of the index's other axes: `length` indices
into `targets` gradients. Its gradients are resident in the buffer, whole (small mode) or in slices
(large mode). With longer rows, the unit is one index and its row (line mode).

An NPU's buffers are blocks, whose sizes depend on the chip and never on the call.
"""

from __future__ import annotations

from typing import Any, NamedTuple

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
from anyshape.tiling.blocks import fitting_elements

SMALL, LARGE, LINE = range(3)
MODE_NAMES = ("small", "large", "line")

SEGMENTS = (8, 64)  # rows are batched in segments of the longest of these that divides them
_BATCHED_ROWS_BELOW = 512
_STREAMED_INDICES = 2048
_LINES_ON_ONE_CORE, _SMALLEST_LINE_SHARE = 8, 4
_EVEN_ENOUGH = 10  # with this many units each, no core has over 1.1 times the mean


class HeadBlocks(NamedTuple):
    gradients: int
    indices: int


def head_blocks(target: Target, is_strided: bool) -> HeadBlocks:
    """Half the budget is for each. Blocks are double-buffered, and have temporaries beside them."""
    spread = 8 if is_strided else 1  # a strided element takes a whole line of the buffer
    return HeadBlocks(*(fitting_elements(target.budget // 2, n * spread) for n in (20, 40)))


def row_block(target: Target) -> int:
    """The elements of a piece of one row, or of a batch of rows."""
    return fitting_elements(target.budget, 64)


class HeadPlan(NamedTuple):
    """A *group* is one slice of a head's gradients, with all the head's indices.

    A unit is `unit_indices` consecutive indices: a whole group, or one index where whole groups
    would load the cores unevenly. A task holds the gradients of `task_groups` groups, and takes
    at most `task_indices` of their indices at a time.
    """

    shares: Shares
    unit_indices: Size
    slices: Size
    slice_length: Size
    task_groups: Size
    task_indices: Size


class LinePlan(NamedTuple):
    """A task batches `task_lines` rows, or streams one in pieces if `segment` is 0."""

    shares: Shares
    task_lines: Size
    segment: Size


class GradientPlan(NamedTuple):
    """The plans of all modes. Only the one for `mode` launches any core."""

    mode: Size
    heads: HeadPlan
    cleared: Shares  # the results that large mode adds to
    lines: LinePlan
    target: Target
    element_bytes: int  # of the type that the division runs in
    index_bytes: int


def plan_gradient(
    layout: Layout, target: Target, element_bytes: int = 4, index_bytes: int = 4
) -> GradientPlan:
    """Chooses the mode and its tiling."""
    length, targets = maximum(layout.length, 1), layout.targets
    resident: Size
    if target.buffer_is_cache:
        room = target.budget - 4 * target.alignment  # each buffer is rounded up
        per_index, per_gradient = 4 + element_bytes, 2 * element_bytes
        streamed = minimum(length, min(_STREAMED_INDICES, room // 2 // per_index))
        resident = floordiv(room - streamed * per_index, per_gradient)
        whole = floordiv(room, maximum(layout.length * per_index + targets * per_gradient, 1))
        # In a cache, gathering in memory order beats slices and strided heads.
        of_heads = if_nonnegative(resident - targets, if_zero(layout.after - 1, SMALL, LINE), LINE)
        slices: Size = 1
    else:
        both = zip(head_blocks(target, False), head_blocks(target, True), strict=True)
        resident, streamed = (if_zero(layout.after - 1, *sizes) for sizes in both)
        fitting = minimum(floordiv(resident, maximum(targets, 1)), floordiv(streamed, length))
        whole = if_zero(layout.after - 1, fitting, 0)  # only neighbours in memory share a block
        of_heads = if_nonnegative(resident - targets, SMALL, LARGE)
        slices = maximum(ceildiv(targets, resident), 1)
    mode = if_zero(layout.tail - 1, of_heads, LINE)
    heads = layout.before * layout.after * if_zero(mode - LINE, 0, minimum(layout.length, 1))
    cleared = if_zero(mode - LARGE, layout.indices, 0)
    lines = if_zero(mode - LINE, layout.indices * minimum(layout.tail, 1), 0)
    return GradientPlan(
        mode,
        _plan_heads(layout, heads * slices, slices, whole, streamed, target.cores),
        Shares.of(cleared, minimum(ceildiv(cleared, row_block(target)), target.cores)),
        _plan_lines(lines, layout.tail, target),
        target,
        element_bytes,
        index_bytes,
    )


def _plan_heads(
    layout: Layout, groups: Size, slices: Size, whole: Size, streamed: Size, cores: Size
) -> HeadPlan:
    """A task has room for `whole` heads with all their indices, or else for `streamed` indices."""
    is_even = if_nonnegative(groups - _EVEN_ENOUGH * cores, 1, if_zero(mod(groups, cores), 1, 0))
    task_groups = if_zero(is_even, 1, maximum(minimum(whole, ceildiv(groups, cores)), 1))
    return HeadPlan(
        Shares.of(if_zero(is_even, groups * layout.length, groups), cores),
        if_zero(is_even, 1, layout.length),
        slices,
        ceildiv(layout.targets, slices),
        task_groups,
        if_zero(whole, streamed, maximum(task_groups * layout.length, 1)),
    )


def _plan_lines(lines: Size, tail: Size, target: Target) -> LinePlan:
    share = maximum(ceildiv(lines, target.cores), _SMALLEST_LINE_SHARE)
    shares = Shares.of(lines, if_nonnegative(_LINES_ON_ONE_CORE - lines, 1, ceildiv(lines, share)))
    if target.buffer_is_cache:  # rows need no staging copy
        return LinePlan(shares, 1, 0)
    segment: Size = 0
    for length in SEGMENTS:
        segment = if_zero(mod(tail, length), length, segment)
    segment = if_nonnegative(tail - _BATCHED_ROWS_BELOW, 0, segment)
    rows = floordiv(row_block(target), maximum(tail, 1))
    return LinePlan(shares, if_zero(segment, 1, rows), segment)


def gradient_stages(layout: Any, plan: Any) -> list[Stage]:
    """The stages for the plan checker. `layout` and `plan` must hold numbers, not symbols."""
    results = layout.indices if layout.tail else 0
    if plan.mode == LINE:
        lines, buffers = plan.lines, _line_buffers(plan)
        return [Stage("line mode, by lines", results, lines.shares, lines.task_lines, buffers)]
    heads, mode, buffers = plan.heads, MODE_NAMES[plan.mode], _head_buffers(layout, plan)
    scanned = results * heads.slices  # each slice scans all the indices of its head
    if heads.unit_indices > 1 or heads.task_groups > 1:
        name = f"{mode} mode, by {'slices' if plan.mode == LARGE else 'heads'}"
        units = scanned // max(heads.unit_indices, 1)
        stage = Stage(name, units, heads.shares, heads.task_groups, buffers)
    else:
        name = f"{mode} mode, by indices"
        stage = Stage(name, scanned, heads.shares, heads.task_indices, buffers, layout.length)
    if plan.mode == SMALL:
        return [stage]
    block = row_block(plan.target)
    zeros = {"results": block * plan.element_bytes}
    return [Stage("clear, by results", results, plan.cleared, block, zeros), stage]


def _head_buffers(layout: Any, plan: Any) -> dict[str, int]:
    heads, width = plan.heads, plan.element_bytes
    if plan.target.buffer_is_cache:
        quotients = heads.task_groups * layout.targets
        return {"gradients": quotients * width, "indices": heads.task_indices * 4}
    gradients, indices = head_blocks(plan.target, layout.after != 1)
    return {
        "gradients": gradients * width,
        "counts": gradients * width,
        "indices": indices * plan.index_bytes,
        "results": indices * width,
    }


def _line_buffers(plan: Any) -> dict[str, int]:
    if plan.target.buffer_is_cache:
        return {}
    batched = plan.lines.segment and row_block(plan.target) // plan.lines.segment
    return {
        "gradients": row_block(plan.target) * plan.element_bytes,
        "counts": batched * plan.element_bytes,
        "indices": batched * plan.index_bytes,
        "results": row_block(plan.target) * plan.element_bytes,
    }
