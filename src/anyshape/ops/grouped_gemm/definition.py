"""Grouped GEMM: multiplies each group of rows by a matrix of its own.

A loop gives each group to the matmul template. Where the matrices are inputs and the groups are
short, a kernel streams each matrix once instead, as it lies in memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, widened
from anyshape.kit import Attribute, Input, Shares, TensorType, eq, le
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.ops.grouped_gemm import device, gradient  # noqa: F401
from anyshape.ops.grouped_gemm.row_blocks import cut_into_blocks, groups_of, map_blocks, member
from anyshape.ops.routing.modes import ENDS, PAIRS, SIZES
from anyshape.ops.unpermute.definition import moe_unpermute
from anyshape.primitives import GraphBuilder
from anyshape.primitives.regions import build_if
from anyshape.primitives.views import Transpose

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_FEW_ROWS = 10  # up to this mean number of rows per block, packing costs more than it saves
_TERMS_AT_ONCE = 8
_SHORTEST_PIECE, _LONGEST_PIECE = 256, 2048


class GroupedMatmul(kit.Operator):
    """Consecutive groups of the rows of `x`, each times `weight[group]`, plus `bias[group]`."""

    name = "grouped_matmul"
    _transposable = (1,)
    inputs = (
        Input("x", _FLOATS),
        Input("weight", _FLOATS),
        Input("group_list", ("int32", "int64")),
        Input("bias", _FLOATS, optional=True),
    )
    attributes = (
        Attribute("group_list_type", int, 0),
        Attribute("expert_start", int, 0, varies=True),
    )

    def validate(self, call: kit.Call) -> None:
        need, x, weight, bias = call.require, call.x, call.weight, call.bias
        entries, kind = call.group_list, call.group_list_type
        need(x.rank == 2, f"x must have rank 2, not {x.rank}")
        need(weight.rank == 3, f"weight must have rank 3, not {weight.rank}")
        need(weight.dtype == x.dtype, f"weight must have the dtype of x, not {weight.dtype}")
        need(eq(weight.shape[1], x.shape[1]), "weight must have a row for each column of x")
        need(kind in (ENDS, SIZES, PAIRS), f"group_list_type must be 0, 1 or 2, not {kind}")
        need(le(0, call.expert_start), "expert_start cannot be negative")
        what = "a (group, size) pair in each row" if kind == PAIRS else "an entry for each group"
        need(entries.rank == (2 if kind == PAIRS else 1), f"group_list must have {what}")
        length = 2 if kind == PAIRS else weight.shape[0]
        need(eq(entries.shape[-1], length), f"group_list must have {what}")
        if bias is not None:
            message = "bias must have a row for each group, as long as a row of the result"
            need(bias.rank == 2, message)
            need(eq(bias.shape[0], weight.shape[0]), message)
            need(eq(bias.shape[1], weight.shape[2]), message)

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        return (TensorType(call.x.dtype, (call.x.shape[0], call.weight.shape[2])),)

    def body(self, call: kit.Call) -> Sequence[Value]:
        x, weight, bias, rows = call.x, call.weight, call.bias, call.x.shape[0]
        listed, wide = (call.group_list, call.group_list_type), widened(x.dtype)
        cut = cut_into_blocks(call.builder, *listed, rows, weight.shape[0], call.expert_start)

        def block_matmul(b: GraphBuilder, block: Value, group: Size) -> Value:
            # A view that is made outside the loop would be stored before it.
            stack = (
                b.emit(weight.op, *weight.operands) if isinstance(weight.op, Transpose) else weight
            )
            result = b.matmul(b.cast(block, wide), member(b, b.cast(stack, wide), group))
            if bias is not None:
                result = b.add(result, b.cast(member(b, bias, group), wide))
            return b.cast(result, x.dtype)

        def packed(b: GraphBuilder) -> Sequence[Value]:
            stack, ones = map_blocks(b, cut, x, block_matmul), b.full((rows, 1), 1, FLOAT32)
            return kit.apply(b, moe_unpermute, stack, cut.places, ones)

        def streamed(b: GraphBuilder) -> Sequence[Value]:
            return kit.apply(b, _Streamed, x, weight, bias, cut.table, cut.blocks, cut.rows)

        if weight.is_weight or isinstance(weight.op, Transpose) or wide != FLOAT32:
            return packed(call.builder)
        are_few = le(cut.rows, _FEW_ROWS * cut.blocks)
        return build_if(call.builder, are_few.truth, streamed, packed)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        call.require(call.x.dtype != FLOAT64, "the dtype of x can be float64 only on a CPU")
        device.write_grouped_matmul(k, call)

    def reference(self, *inputs: Any, **attributes: Any) -> Array:
        x, weight, group_list, bias = inputs
        kind, start = attributes["group_list_type"], attributes["expert_start"]
        return _multiply(x, weight, bias, groups_of(group_list, kind, len(x), len(weight), start))

    def saved_for_gradient(self, results: Sequence[Any], *inputs: Any, **_: Any) -> Sequence[Any]:
        """Each factor serves only the gradient of the other."""
        x, weight, group_list, bias = inputs
        factors = x if weight.requires_grad else None, weight if x.requires_grad else None
        needs_bias = bias is not None and bias.requires_grad
        return *factors, group_list, weight.shape[0], weight.stride(2) != 1, needs_bias

    def gradient(self, output_gradients: Sequence[Any], *saved: Any, **attributes: Any) -> Any:
        from anyshape.ops.grouped_gemm.backward import sums_by_group  # which imports torch

        (grad,), (x, weight, group_list, groups, is_transposed, needs_bias) = (
            output_gradients,
            saved,
        )
        listed = group_list, attributes["group_list_type"], groups, attributes["expert_start"]
        grad_x = grad_weight = grad_bias = None
        if weight is not None:
            grad_x = grouped_matmul(grad, weight.mT, group_list, **attributes)
        if x is not None and is_transposed:  # so that it lies in memory as the weight does
            grad_weight = sums_by_group(grad, x, *listed).mT
        elif x is not None:
            grad_weight = sums_by_group(x, grad, *listed)
        if needs_bias:
            grad_bias = sums_by_group(grad.new_ones(grad.shape[0], 1), grad, *listed)[:, 0]
        return grad_x, grad_weight, None, grad_bias

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        def numbers(*shape: int) -> Array:  # small integers: any order of summing is exact
            return random.integers(-3, 4, shape).astype(np.float32)

        for rows, inner, columns in ((size, 9, 5), (7, size, 3), (90, 3, size)):
            sizes = random.multinomial(rows, [0.1, 0, 0.7, 0.1, 0.1])[:-1]
            call = {"x": numbers(rows, inner), "weight": numbers(4, inner, columns)}
            pairs = [(group + 2, count) for group, count in enumerate(sizes) if count]
            yield {**call, "group_list": sizes.cumsum(), "bias": numbers(4, columns)}
            yield {
                **call,
                "group_list": np.array([*pairs, (0, 0), (-7, 99)]),
                "group_list_type": PAIRS,
                "expert_start": 2,
            }


def _multiply(x: Array, weight: Array, bias: Array | None, groups: Any) -> Array:
    wide = widened(x.dtype)
    result = np.zeros((len(x), weight.shape[2]), wide)
    for group, first, count in groups:
        rows = slice(first, first + count)
        result[rows] = x[rows].astype(wide) @ weight[group].astype(wide)
        if bias is not None:
            result[rows] += bias[group].astype(wide)
    return result.astype(x.dtype)


class _StreamPlan(NamedTuple):
    units: Shares  # a unit is one block times one piece of the columns
    pieces: Size
    piece: Size


class _Streamed(kit.Operator):
    """Grouped GEMM without packing: streams each matrix into a few rows of sums at a time."""

    name = "streamed_matmul"
    writes_everything = True
    inputs = (Input("x"), Input("weight"), Input("bias", optional=True), Input("table"))
    attributes = (Attribute("blocks", int, varies=True), Attribute("rows", int, varies=True))

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        return (TensorType(call.x.dtype, (call.x.shape[0], call.weight.shape[2])),)

    def plan(self, call: kit.Call, target: kit.Target) -> _StreamPlan:
        columns = call.weight.shape[2]
        longest = kit.minimum(target.fitting(target.budget // _FEW_ROWS, 4), _LONGEST_PIECE)
        even = target.aligned(kit.ceildiv(columns, target.cores))
        piece = kit.minimum(kit.maximum(even, _SHORTEST_PIECE), longest)
        pieces = kit.ceildiv(columns, piece)
        return _StreamPlan(Shares.of(call.blocks * pieces, target.cores), pieces, piece)

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: _StreamPlan) -> None:
        x, weight, table = map(k.reads, (call.x, call.weight, call.table))
        (result,), (_, inner, columns), shares = k.results, weight.shape, plan.units
        unrolled = kit.floordiv(inner, _TERMS_AT_ONCE) * _TERMS_AT_ONCE
        work = (call.rows + call.blocks) * inner * kit.ceildiv(columns, 8)
        with k.tasks(shares.cores, work) as core:
            sums = k.local(FLOAT32, _FEW_ROWS, plan.piece)
            with k.loop(shares.start(core), shares.stop(core)) as unit:
                # Units are ordered piece by piece, so cores have equal work however blocks differ.
                block = k.size(kit.mod(unit, kit.maximum(call.blocks, 1)))
                left = k.size(kit.floordiv(unit, kit.maximum(call.blocks, 1)) * plan.piece)
                length = k.size(kit.minimum(plan.piece, columns - left))
                group, first, count = (k.size(table[block, i]) for i in range(3))
                with k.loop(first, first + count, _FEW_ROWS) as top:
                    rows = k.size(kit.minimum(_FEW_ROWS, first + count - top))
                    with k.loop(0, rows) as r, k.vector(length) as j:
                        bias = call.bias and k.reads(call.bias)[group, left + j].to(FLOAT32)
                        sums[r, j] = 0 if bias is None else bias
                    for start, stop, step in (0, unrolled, _TERMS_AT_ONCE), (unrolled, inner, 1):
                        with k.loop(start, stop, step) as h, k.loop(0, rows) as r:
                            factors = [k.keep(x[top + r, h + i].to(FLOAT32)) for i in range(step)]
                            with k.vector(length) as j:
                                total = sums[r, j]
                                for i, factor in enumerate(factors):
                                    total += factor * weight[group, h + i, left + j].to(FLOAT32)
                                sums[r, j] = total
                    with k.loop(0, rows) as r, k.vector(length) as j:
                        result[top + r, left + j] = sums[r, j].to(result.dtype)
        with k.tasks(1), k.vector((x.shape[0] - call.rows) * columns) as j:
            result[call.rows * columns + j] = 0

    def reference(self, *inputs: Any, **attributes: Any) -> Array:
        x, weight, bias, table = inputs
        return _multiply(x, weight, bias, table[: attributes["blocks"]])


grouped_matmul = kit.register(GroupedMatmul)
