"""The gradient of scatter mean: a gather, divided by the counts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array
from anyshape.graph.dtypes import widened
from anyshape.kit import Attribute, Input, TensorType, eq, floordiv, minimum, mod
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.ops.scatter import device
from anyshape.ops.scatter.gradient_plan import (
    GradientPlan,
    HeadPlan,
    LinePlan,
    gradient_stages,
    plan_gradient,
)
from anyshape.ops.scatter.layout import (
    FLOATS,
    INDICES,
    Layout,
    in_range,
    positions,
    require_targets,
    resolve_dim,
)
from anyshape.primitives.base import numbers, replaced


class ScatterMeanGrad(kit.Operator):
    """For each entry of `index`, the row of `grad_out` that it points at, over that row's count."""

    name = "scatter_mean_grad"
    writes_everything = True
    inputs = (Input("grad_out", FLOATS), Input("index", INDICES), Input("count", FLOATS))
    attributes = (Attribute("dim", int),)

    def validate(self, call: kit.Call) -> None:
        dim, count = resolve_dim(call, call.grad_out, "grad_out"), call.count
        message = "count must have the shape of the leading axes of grad_out"
        call.require(count.rank == call.index.rank, message)
        for size, expected in zip(count.shape, call.grad_out.shape, strict=False):
            call.require(eq(size, expected), message)
        require_targets(call, call.grad_out.shape[dim])
        call.require(
            kit.le(call.grad_out.shape[dim], 2**31), "an index cannot have over 2**31 targets"
        )

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        shape = replaced(call.grad_out.shape, call.dim % call.index.rank, _layout(call).length)
        return (TensorType(call.grad_out.dtype, shape),)

    def plan(self, call: kit.Call, target: kit.Target) -> GradientPlan:
        return plan_gradient(_layout(call), target, widened(call.grad_out.dtype).itemsize)

    def stages(self, call: kit.Call, plan: GradientPlan) -> Sequence[kit.Stage]:
        return gradient_stages(_layout(call), plan)

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: GradientPlan) -> None:
        gather = _Gather(k, call)
        gather.by_heads(plan.heads)
        if plan.target.buffer_is_cache:
            gather.by_lines_in_memory(plan.lines)
        else:
            gather.by_lines(plan.lines)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        device.write_gradient(k, call, _layout(call))

    def reference(self, grad_out: Array, index: Array, count: Array, dim: int) -> Array:
        wide, where = widened(grad_out.dtype), positions(index, dim)
        divisors = (
            count[where].astype(wide).reshape(index.shape + (1,) * (grad_out.ndim - index.ndim))
        )
        return np.asarray(grad_out[where].astype(wide) / divisors, grad_out.dtype)

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        for index_shape, tail, dim in (
            ((size,), (), 0),
            ((9,), (size,), -1),
            ((2, size, 3), (), 1),
            ((size, 2), (8,), 1),
        ):
            counts = numbers(replaced(index_shape, dim % len(index_shape), 5))
            yield {
                "grad_out": random.standard_normal(counts + tail, np.float32),
                "index": random.integers(0, 5, index_shape, np.int32),
                "count": random.integers(1, 4, counts).astype(np.float32),
                "dim": dim,
            }


def _layout(call: kit.Call) -> Layout:
    shape = call.grad_out.shape
    return Layout.of(shape, call.index.shape, call.dim, shape[call.dim % call.index.rank])


class _Gather:
    def __init__(self, k: kit.Kernel, call: kit.Call) -> None:
        self.k, self.layout, (self.result,) = k, _layout(call), k.results
        self.gradient, self.index, self.count = map(
            k.reads, (call.grad_out, call.index, call.count)
        )
        self.wide = widened(self.result.dtype)

    def _target(self, line: Size) -> kit.Scalar:
        return in_range(self.k, self.index[line], self.layout.targets)

    def _quotient(self, row: Size, element: Size = 0) -> kit.Scalar:
        gradient = self.gradient[row * self.layout.tail + element].to(self.wide)
        return gradient / self.count[row].to(self.wide)

    def _row_of(self, line: Size, target: Size) -> Size:
        before, length, after, _, targets = self.layout
        head = 0 if before == 1 else floordiv(line, length * after)
        return (head * targets + target) * after + mod(line, after)

    def by_heads(self, plan: HeadPlan) -> None:
        k, (_, length, after, _, targets) = self.k, self.layout

        def origin(group: Size) -> tuple[Size, Size, Size]:
            """The group's place along `before` and `after`, and its first target."""
            head = k.size(floordiv(group, plan.slices))
            return (
                k.size(floordiv(head, after)),
                k.size(mod(head, after)),
                k.size(mod(group, plan.slices) * plan.slice_length),
            )

        with k.tasks(plan.shares.cores, plan.shares.units * plan.unit_indices) as core:
            resident = k.local(self.wide, plan.task_groups, plan.slice_length)
            indices = k.local(np.int32, plan.task_indices)
            first, end = (
                k.size(edge(core) * plan.unit_indices)
                for edge in (plan.shares.start, plan.shares.stop)
            )
            last_group = k.size(kit.ceildiv(end, length))
            with (
                k.loop(floordiv(first, length), last_group, plan.task_groups) as block,
                k.loop(block, minimum(block + plan.task_groups, last_group)) as group,
            ):
                a, b, lowest = origin(group)
                held = k.size(minimum(plan.slice_length, targets - lowest))
                with k.vector(held) as j:
                    resident[group - block, j] = self._quotient(
                        (a * targets + lowest + j) * after + b
                    )
                stop = k.size(minimum(end - group * length, length))
                begin = kit.maximum(first - group * length, 0)
                with k.loop(begin, stop, plan.task_indices) as start:
                    count, line = minimum(plan.task_indices, stop - start), a * length + start
                    with k.vector(count) as j:
                        indices[j] = self._target((line + j) * after + b).to(np.int32)
                    # Of all the slices, the one that holds a target writes.
                    with k.vector(count) as j:
                        place = indices[j].to(np.int64) - lowest
                        is_held = (place >= 0) & (place < held)
                        value = resident[group - block, k.offset(is_held.choose(place, 0))]
                        self.result.store(
                            (line + j) * after + b, value.to(self.result.dtype), is_held
                        )

    def by_lines(self, plan: LinePlan) -> None:
        k, tail, dtype = self.k, self.layout.tail, self.result.dtype
        with k.tasks(plan.shares.cores) as core:
            indices = k.local(np.int32, plan.task_lines)
            rows = k.local(self.wide, (2 - plan.batches_rows) * plan.piece)
            end = plan.shares.stop(core)
            with k.loop(plan.shares.start(core), end, plan.task_lines) as first:
                count = minimum(plan.task_lines, end - first)
                with k.vector(count) as j:
                    indices[j] = self._target(first + j).to(np.int32)
                with k.loop(0, count) as n:
                    row = k.size(self._row_of(first + n, k.size(indices[n])))
                    with k.when(eq(plan.batches_rows, 1)), k.vector(tail) as j:
                        rows[n * tail + j] = self._quotient(row, j)
                    with k.when(eq(plan.batches_rows, 0)), k.loop(0, tail, plan.piece) as start:
                        length = minimum(plan.piece, tail - start)
                        side = k.size(mod(n + floordiv(start, plan.piece), 2) * plan.piece)
                        with k.vector(length) as j:
                            rows[side + j] = self._quotient(row, start + j)
                        with k.vector(length) as j:
                            self.result[(first + n) * tail + start + j] = rows[side + j].to(dtype)
                with k.when(eq(plan.batches_rows, 1)), k.vector(count * tail) as j:
                    self.result[first * tail + j] = rows[j].to(dtype)

    def by_lines_in_memory(self, plan: LinePlan) -> None:
        """Line mode for a target whose buffer is a cache, so rows need no staging copy."""
        k, (_, length, after, tail, _), dtype = self.k, self.layout, self.result.dtype
        with k.tasks(plan.shares.cores, plan.shares.units * (floordiv(tail, 4) + 2)) as core:
            first, end = plan.shares.start(core), plan.shares.stop(core)
            if tail != 1:
                with k.loop(first, end) as line:
                    row = k.size(self._row_of(line, k.size(self._target(line))))
                    with k.vector(tail) as j:
                        self.result[line * tail + j] = self._quotient(row, j).to(dtype)
                return
            run = length if after == 1 else after  # the lines that lie along one axis
            with k.loop(floordiv(first, run), kit.ceildiv(end, run)) as number:
                start = k.size(kit.maximum(number * run, first))
                origin = k.size(self._row_of(start, 0))
                with k.vector(minimum((number + 1) * run, end) - start) as j:
                    target = k.offset(self._target(start + j))
                    row = origin + (target if after == 1 else target * after + j)
                    self.result[start + j] = self._quotient(row).to(dtype)


scatter_mean_grad = kit.register(ScatterMeanGrad)
