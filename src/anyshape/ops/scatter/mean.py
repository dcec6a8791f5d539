"""Scatter mean: the mean of the rows that point at each target, with its plan and CPU kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array
from anyshape.graph.dtypes import FLOAT64, widened
from anyshape.kit import Attribute, Input, Shares, TensorType, eq, le
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.loops.functions import LONGEST_PLAIN_SUM
from anyshape.ops.scatter import device
from anyshape.ops.scatter.counts import scatter_count
from anyshape.ops.scatter.gradient import scatter_mean_grad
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

_SHORTEST_SHARED_ROW = 8
_BATCH, _AHEAD = 1024, 10


class ForwardPlan(NamedTuple):
    """Each core owns a run of targets and reads all their indices, so sums keep their order."""

    shares: Shares
    unit_targets: Size
    prefetches: Size  # 1 or 0


class ScatterMean(kit.Operator):
    """Averages the rows of `src` by `index` along `dim`. `out` joins the sums, not the counts."""

    name = "scatter_mean"
    writes_everything = True
    inputs = (Input("src", FLOATS), Input("index", INDICES), Input("out", FLOATS, optional=True))
    attributes = (Attribute("dim", int, 0), Attribute("dim_size", int, None, varies=True))

    def validate(self, call: kit.Call) -> None:
        src, out, dim = call.src, call.out, resolve_dim(call, call.src, "src")
        call.require(
            eq(call.index.shape[dim], src.shape[dim]), "index must match the leading axes of src"
        )
        if out is not None:
            message = "out must match src in dtype, in rank and on every axis but dim"
            call.require(out.rank == src.rank and out.dtype == src.dtype, message)
            for axis in set(range(src.rank)) - {dim}:
                call.require(eq(out.shape[axis], src.shape[axis]), message)
        elif call.dim_size is not None:
            call.require(le(0, call.dim_size), "dim_size cannot be negative")
        if out is not None or call.dim_size is not None:
            require_targets(call, _targets(call))

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        shape = replaced(call.src.shape, call.dim % call.index.rank, _targets(call))
        return (TensorType(call.src.dtype, shape),)

    def plan(self, call: kit.Call, target: kit.Target) -> ForwardPlan:
        layout = _layout(call)
        elements = (layout.indices + layout.before * layout.targets * layout.after) * layout.tail
        exceeds_buffer = kit.lt(target.buffer_bytes, elements * call.src.dtype.itemsize).truth
        if layout.tail == 1:
            heads = layout.before * kit.minimum(layout.targets, 1)
            return ForwardPlan(Shares.of(heads, target.cores), layout.targets, 0)
        # With short rows, reading the index is all the work, so no head is shared.
        shares_heads = kit.le(_SHORTEST_SHARED_ROW, layout.tail).truth * exceeds_buffer
        cores = kit.if_zero(shares_heads, kit.minimum(layout.before, target.cores), target.cores)
        return ForwardPlan(Shares.of(layout.before * layout.targets, cores), 1, exceeds_buffer)

    def stages(self, call: kit.Call, plan: ForwardPlan) -> Iterator[kit.Stage]:
        layout = _layout(call)
        units = kit.floordiv(layout.before * layout.targets, plan.unit_targets)
        batch = 0 if layout.tail == 1 else 8 * _BATCH
        name = "by heads" if layout.tail == 1 else "by targets"
        yield kit.Stage(name, units, plan.shares, units, {"sources": batch, "rows": batch})

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: ForwardPlan) -> None:
        layout = _layout(call)
        after, tail = layout.after, layout.tail
        src, index, (result,) = k.reads(call.src), k.reads(call.index), k.results
        # Single numbers are summed one by one, which costs no more in float64.
        wide = FLOAT64 if tail == 1 else widened(result.dtype)
        sums = result if wide == result.dtype else k.workspace(wide, *result.shape)
        rows = layout.before * layout.targets * after
        counts = k.workspace(np.int64, rows)
        blocks = None if wide == FLOAT64 else _Blocks(k, layout, sums, counts)
        work = (layout.indices + rows) * (kit.floordiv(tail, 4) + 4)
        with k.tasks(plan.shares.cores, work) as core:
            first, end = (
                k.size(plan.shares.start(n) * plan.unit_targets) for n in (core, core + 1)
            )
            with k.vector((end - first) * after * tail) as j:
                place = first * after * tail + j
                sums[place] = 0 if call.out is None else k.reads(call.out)[place].to(wide)
            with k.vector((end - first) * after) as j:
                counts[first * after + j] = 0
            for source, row in _owned_rows(
                k, index, layout, first, end, (src, sums), plan.prefetches
            ):
                counts[row] += 1
                with k.vector(tail) as j:
                    sums[row * tail + j] += src[source * tail + j].to(wide)
                if blocks:
                    blocks.end_if_full(row)
            if blocks:
                blocks.join(first * after, end * after)

            def divide(row: Size, place: Size) -> None:
                result[place] = (sums[place] / counts[row].apply("max", 1).to(wide)).to(
                    result.dtype
                )

            if tail == 1:
                with k.vector((end - first) * after) as j:
                    divide(first * after + j, first * after + j)
            else:
                with k.loop(first * after, end * after) as row, k.vector(tail) as j:
                    divide(row, row * tail + j)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        device.write_mean(k, call, _layout(call))

    def reference(
        self, src: Array, index: Array, out: Array | None, dim: int, dim_size: int | None
    ) -> Array:
        dim %= index.ndim
        if out is None:
            targets = int(index.max(initial=-1)) + 1 if dim_size is None else dim_size
            out = np.zeros(numbers(replaced(src.shape, dim, targets)), src.dtype)
        sums = out.astype(np.float64)
        counts = np.zeros(out.shape[: index.ndim] + (1,) * (src.ndim - index.ndim), sums.dtype)
        np.add.at(sums, positions(index, dim), src.astype(sums.dtype))
        np.add.at(counts, positions(index, dim), 1)
        return np.asarray(sums / np.maximum(counts, 1), src.dtype)

    def saved_for_gradient(self, results: Sequence[Any], *inputs: Any, **_: Any) -> Sequence[Any]:
        return (inputs[1],)

    def gradient(self, output_gradients: Sequence[Any], *saved: Any, **attributes: Any) -> Any:
        (gradient,), (index,), dim = output_gradients, saved, attributes["dim"]
        count = scatter_count(gradient.detach(), index, dim)
        return scatter_mean_grad(gradient, index, count, dim), None, None

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        for index_shape, tail, dim in (
            ((size,), (), 0),
            ((7,), (size,), -1),
            ((2, size, 3), (2,), 1),
        ):
            src = random.standard_normal(index_shape + tail, np.float32)
            yield {"src": src, "index": random.integers(0, 5, index_shape, np.int32), "dim": dim}


class _Blocks:
    """Keeps float32 `sums` from drifting: each full block of a long one moves to a float64 total.

    Only a target with that many sources touches its row of the totals.
    """

    def __init__(self, k: kit.Kernel, layout: Layout, sums: kit.Memory, counts: kit.Memory) -> None:
        self._k, self._tail, self._sums, self._counts = k, layout.tail, sums, counts
        self._may_fill = le(LONGEST_PLAIN_SUM, layout.length)
        self._totals = k.workspace(FLOAT64, counts.shape[0] * layout.tail * self._may_fill.truth)

    def end_if_full(self, row: Size) -> None:
        k, first, count = self._k, row * self._tail, self._k.size(self._counts[row])
        with k.when(le(kit.mod(count, LONGEST_PLAIN_SUM), 0)):
            with k.when(le(count, LONGEST_PLAIN_SUM)), k.vector(self._tail) as j:
                self._totals[first + j] = 0
            with k.vector(self._tail) as j:
                self._totals[first + j] += self._sums[first + j].to(FLOAT64)
                self._sums[first + j] = 0

    def join(self, first: Size, end: Size) -> None:
        k, sums = self._k, self._sums
        with (
            k.when(self._may_fill),
            k.loop(first, end) as row,
            k.when(self._counts[row] >= LONGEST_PLAIN_SUM),
            k.vector(self._tail) as j,
        ):
            place = row * self._tail + j
            sums[place] = (self._totals[place] + sums[place].to(FLOAT64)).to(sums.dtype)


def _owned_rows(
    k: kit.Kernel,
    index: kit.Memory,
    layout: Layout,
    first: Size,
    end: Size,
    fetched: Sequence[kit.Memory],
    prefetches: Size,
) -> Iterator[tuple[Size, Size]]:
    """A loop over the entries of the index that point at targets `first` to `end`, with their rows.

    They are picked out in batches and without branches, so that the rows ahead can be prefetched.
    """
    _, length, after, tail, targets = layout
    sources, rows = k.local(np.int64, _BATCH), k.local(np.int64, _BATCH)
    picked, per_head = k.local(np.int64), length * after
    with k.loop(kit.floordiv(first, targets), kit.ceildiv(end, targets)) as a:
        if tail == 1:  # a core has whole heads
            with k.loop(a * length, (a + 1) * length) as line, k.loop(0, after) as b:
                target = k.size(in_range(k, index[line * after + b], targets))
                yield line * after + b, (a * targets + target) * after + b
            return
        with k.loop(a * per_head, (a + 1) * per_head, _BATCH) as start:
            picked[()] = 0
            with k.loop(start, kit.minimum(start + _BATCH, (a + 1) * per_head)) as source:
                flat = k.keep(in_range(k, index[source], targets) + a * targets)
                place = k.size(picked[()])
                sources[place], rows[place] = source, flat * after + kit.mod(source, after)
                picked[()] += ((flat >= first) & (flat < end)).to(np.int64)
            count = k.size(picked[()])
            with k.loop(0, count) as n:
                ahead = kit.minimum(n + _AHEAD, count - 1)
                with k.when(le(1, prefetches)):
                    for memory, places in zip(fetched, (sources, rows), strict=True):
                        k.prefetch(memory, k.size(places[ahead]) * tail, tail)
                yield k.size(sources[n]), k.size(rows[n])


def _targets(call: kit.Call) -> Size:
    if call.out is not None:
        return call.out.shape[call.dim % call.index.rank]  # type: ignore[no-any-return]
    if call.dim_size is not None:
        return kit.maximum(call.dim_size, 0)
    b, index = call.builder, call.index
    largest = b.item(b.reduce("max", b.reshape(index, (index.count,)), [0]))
    # At least one target for any index at all, so that the kernel sees a negative one.
    return kit.maximum(largest + 1, kit.minimum(index.count, 1))


def _layout(call: kit.Call) -> Layout:
    return Layout.of(call.src.shape, call.index.shape, call.dim, _targets(call))


scatter_mean = kit.register(ScatterMean)
