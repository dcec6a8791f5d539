"""The NPU's kernels of scatter mean's gradient. The plan picks a routine, and gives it its work."""

from __future__ import annotations

from anyshape import kit
from anyshape.backends.triton.scalars import apply, memory_type
from anyshape.backends.triton.values import I32, Value
from anyshape.dims import Size
from anyshape.kit.device_kernel import DeviceKernel, Program
from anyshape.ops.scatter.device import Gradient
from anyshape.ops.scatter.gradient_plan import (
    LARGE,
    LINE,
    MODE_NAMES,
    SEGMENTS,
    SMALL,
    GradientPlan,
    head_blocks,
    row_block,
)
from anyshape.ops.scatter.layout import Layout


def write_gradient(k: DeviceKernel, call: kit.Call, layout: Layout, plan: GradientPlan) -> None:
    gradient = _Planned(k, call, layout, plan)
    gradient.clear()
    for mode in (SMALL, LARGE):
        for is_strided in (False, True):
            gradient.by_heads(mode, is_strided)
    for segment in SEGMENTS:
        gradient.by_batches(segment)
    gradient.by_lines()


def _equal(size: Size, number: int) -> list[Size]:
    return [size - number, number - size]


class _Planned(Gradient):
    def __init__(self, k: DeviceKernel, call: kit.Call, layout: Layout, plan: GradientPlan) -> None:
        super().__init__(k, call, layout)
        self.plan, self.block = k.passed(plan), row_block(plan.target)

    def clear(self) -> None:
        """Large mode starts from -0.0, the one number that leaves every addend as it is."""
        with (
            self.k.routine("gradient_clear", 1, _equal(self.plan.mode, LARGE)) as p,
            p.tasks(self.plan.cleared, self.block) as (first, count),
        ):
            lane = p.line(self.block)
            p.store(self.result, lane + first, p.fn.constant(-0.0, self.wide), lane < count)

    def by_heads(self, mode: int, is_strided: bool) -> None:
        plan, after = self.plan.heads, self.layout.after
        blocks = head_blocks(self.plan.target, is_strided)
        when = [*_equal(self.plan.mode, mode), after - 2 if is_strided else 1 - after]
        with self.k.routine(f"gradient_{MODE_NAMES[mode]}", 1, when) as p:
            fn, length, targets = p.fn, p.long(self.layout.length), p.long(self.layout.targets)
            stride = p.long(after if is_strided else 1)
            slices = p.long(plan.slices if mode == LARGE else 1)
            slice_length, task_groups, task_indices = map(
                p.long, (plan.slice_length, plan.task_groups, plan.task_indices)
            )

            def along(head: Value, extent: Value, position: Value) -> Value:
                return (position + head // stride * extent) * stride + head % stride

            first, end = (edge * p.long(plan.unit_indices) for edge in p.share(plan.shares))
            last_group = (end + length - 1) // length
            with fn.loop(first // length, last_group, task_groups) as group:
                groups = fn.map("tl.minimum", last_group - group, task_groups)
                head, lowest = group // slices, group % slices * slice_length
                held = fn.map("tl.minimum", targets - lowest, slice_length) * groups
                lane = p.line(blocks.gradients)
                gradients, counts = (
                    p.load(buffer, along(head, targets, lane + lowest), lane < held).to(self.wide)
                    for buffer in (self.gradient, self.count)
                )
                quotients = apply("div", gradients, counts)
                begin = fn.map("tl.maximum", first - group * length, 0)
                stop = fn.map("tl.minimum", end - group * length, groups * length)
                with fn.loop(begin, stop, task_indices) as start:
                    lane = p.line(blocks.indices)
                    entry = along(head, length, lane + start)
                    is_there = lane < fn.map("tl.minimum", stop - start, task_indices)
                    place = self._targets(p, entry, is_there) - lowest.to(I32)
                    if mode == SMALL and not is_strided:  # a block may hold several heads
                        per_head = fn.map("tl.minimum", length, blocks.indices).to(I32)
                        place += fn.lanes(blocks.indices, 0, 1) // per_head * targets.to(I32)
                    is_held = (place >= 0) & (place < held.to(I32))
                    found = p.gather(quotients, fn.where(is_held, place, 0))
                    if mode == SMALL:
                        p.store(self.result, entry, found, is_there)
                    else:  # a mask can only cut off a block's end, so each slice adds its own
                        addend = fn.where(is_held, found, -0.0).to(memory_type(self.result.dtype))
                        p.add_to(self.result, entry, addend, is_there)

    def _targets(self, p: Program, entry: Value, is_there: Value) -> Value:
        """A block of the index, checked. Its masked lanes are 0, which is a target."""
        target, count = p.load(self.index, entry, is_there), self.layout.targets
        is_bad = (target < 0) | (target > p.size(count - 1, target.type))
        p.report(self.failure, is_bad, target, count)
        return target.to(I32)

    def _when_lines(self, segment: int) -> list[Size]:
        return [*_equal(self.plan.mode, LINE), *_equal(self.plan.lines.segment, segment)]

    def by_batches(self, segment: int) -> None:
        """An NPU gathers every lane whatever the mask, so no segment passes a row's end."""
        plan = self.plan.lines
        with (
            self.k.routine("gradient_batch", 2, self._when_lines(segment)) as p,
            p.tasks(plan.shares, plan.task_lines) as (first, lines),
        ):
            lane, column = p.line(self.block // segment, 0), p.line(segment)
            per_row = p.long(self.layout.tail) // segment
            is_there = lane < lines * per_row
            entry = p.fn.where(is_there, lane // per_row, 0) + first
            row, count = self.rows(p, entry, is_there)
            source, place = row * per_row + lane % per_row, lane + first * per_row
            self.divide(p, source * segment + column, count, place * segment + column, is_there)

    def by_lines(self) -> None:
        with (
            self.k.routine("gradient_line", 1, self._when_lines(0)) as p,
            p.tasks(self.plan.lines.shares) as (entry, lines),
        ):
            (row, count), tail = self.rows(p, entry, lines > 0), p.long(self.layout.tail)
            with p.steps(tail, self.block) as (column, is_inside):
                self.divide(p, row * tail + column, count, entry * tail + column, is_inside)
