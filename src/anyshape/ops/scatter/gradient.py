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
from anyshape.ops.scatter import device, gradient_npu
from anyshape.ops.scatter.gradient_plan import (
    LINE,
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
        wide = widened(call.grad_out.dtype)
        return plan_gradient(_layout(call), target, wide.itemsize, call.index.dtype.itemsize)

    def stages(self, call: kit.Call, plan: GradientPlan) -> Sequence[kit.Stage]:
        return gradient_stages(_layout(call), plan)

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: GradientPlan) -> None:
        gather = _Gather(k, call)
        if plan.mode != LINE:
            gather.by_heads(plan.heads)
        gather.by_lines(plan.lines)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        if k.device.is_gpu:
            device.write_gradient(k, call, _layout(call))
        else:
            gradient_npu.write_gradient(k, call, _layout(call), self.plan(call, k.target))

    def reference(self, grad_out: Array, index: Array, count: Array, dim: int) -> Array:
        wide, where = widened(grad_out.dtype), positions(index, dim)
        divisors = (
            count[where].astype(wide).reshape(index.shape + (1,) * (grad_out.ndim - index.ndim))
        )
        return np.asarray(grad_out[where].astype(wide) / divisors, grad_out.dtype)

    def gradient(self, output_gradients: Sequence[Any], *inputs: Any, **attributes: Any) -> Any:
        from anyshape.ops import scatter_count, scatter_mean  # which import this

        (gradient,), (grad_out, index, count), dim = output_gradients, inputs, attributes["dim"]
        means = scatter_mean(gradient, index, None, dim, count.shape[dim])
        sources = scatter_count(means.detach(), index, dim)
        # The count of a target without sources is never read, and may be 0.
        divisors = count.where(sources > 0, 1).to(
            means.dtype if means.itemsize > 4 else sources.dtype
        )
        tail = (..., *[None] * (means.ndim - index.ndim))
        of_rows = means * (sources / divisors)[tail]
        of_count = (of_rows * grad_out / -divisors[tail]).sum_to_size(divisors[tail].shape)
        return of_rows, None, of_count.reshape(count.shape)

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
        """Small mode: divides each gradient once, and gathers the quotients. No head is strided."""
        k, (_, length, _, _, targets), dtype = self.k, self.layout, self.result.dtype
        with k.tasks(plan.shares.cores, plan.shares.units * plan.unit_indices) as core:
            resident = k.local(self.wide, plan.task_groups, targets)
            indices = k.local(np.int32, plan.task_indices)
            first, end = (
                k.size(edge(core) * plan.unit_indices)
                for edge in (plan.shares.start, plan.shares.stop)
            )
            last_head = k.size(kit.ceildiv(end, length))
            with (
                k.loop(floordiv(first, length), last_head, plan.task_groups) as block,
                k.loop(block, minimum(block + plan.task_groups, last_head)) as head,
            ):
                with k.vector(targets) as j:
                    resident[head - block, j] = self._quotient(head * targets + j)
                stop = k.size(minimum(end, (head + 1) * length))
                with k.loop(kit.maximum(first, head * length), stop, plan.task_indices) as start:
                    count = minimum(plan.task_indices, stop - start)
                    with k.vector(count) as j:
                        indices[j] = self._target(start + j).to(np.int32)
                    with k.vector(count) as j:
                        quotient = resident[head - block, k.offset(indices[j])]
                        self.result[start + j] = quotient.to(dtype)

    def by_lines(self, plan: LinePlan) -> None:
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
