"""MoE unpermute: sums each token's weighted expert rows. The definition and the CPU kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array
from anyshape.graph.dtypes import FLOAT64, widened
from anyshape.kit import Input, Shares, TensorType, eq, le, lt
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.ops.unpermute import device

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_LONGEST_PIECE = 2048  # a piece's sums stay in the L1 cache


class UnpermutePlan(NamedTuple):
    tokens: Shares
    piece: Size  # the elements of a token that a core sums at once


class MoeUnpermute(kit.Operator):
    """Each token's weighted sum of its rows of `y`. An index that names no row is skipped."""

    name = "moe_unpermute"
    writes_everything = True
    inputs = (
        Input("y", _FLOATS),
        Input("expanded_row_idx", ("int32", "int64")),
        Input("weights", _FLOATS),
    )

    def validate(self, call: kit.Call) -> None:
        need, index, weights = call.require, call.expanded_row_idx, call.weights
        need(call.y.rank in (2, 3), f"y must have rank 2, or 3 after drop/pad, not {call.y.rank}")
        need(weights.rank == 2, f"weights must have rank 2, not {weights.rank}")
        need(index.rank == 1, f"expanded_row_idx must have rank 1, not {index.rank}")
        need(eq(index.count, weights.count), "expanded_row_idx must have an entry for each weight")

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        return (TensorType(call.y.dtype, (call.weights.shape[0], call.y.shape[-1])),)

    def plan(self, call: kit.Call, target: kit.Target) -> UnpermutePlan:
        element_bytes = widened(call.y.dtype).itemsize
        longest = kit.minimum(target.fitting(target.budget, element_bytes), _LONGEST_PIECE)
        return UnpermutePlan(
            Shares.of(call.weights.shape[0], target.cores),
            kit.minimum(kit.maximum(call.y.shape[-1], 1), longest),
        )

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: UnpermutePlan) -> None:
        y, index, weights = map(k.reads, (call.y, call.expanded_row_idx, call.weights))
        (result,), shares, wide = k.results, plan.tokens, widened(y.dtype)
        rows, hidden, width = kit.product(y.shape[:-1]), y.shape[-1], weights.shape[1]
        work = shares.units * (width + 2) * (kit.floordiv(hidden, 4) + 8)
        with k.tasks(shares.cores, work) as core:
            sums = k.local(wide, plan.piece)
            with (
                k.loop(shares.start(core), shares.stop(core)) as token,
                k.loop(0, hidden, plan.piece) as first,
            ):
                length = kit.minimum(plan.piece, hidden - first)
                with k.vector(length) as j:
                    sums[j] = 0
                with k.loop(token * width, (token + 1) * width) as p:
                    row, weight = k.size(index[p]), k.keep(weights[p].to(wide))
                    # This is a branch, not a zero weight, since an unused row may hold NaN.
                    with k.when(le(0, row), lt(row, rows)), k.vector(length) as j:
                        sums[j] += weight * y[row * hidden + first + j].to(wide)
                with k.vector(length) as j:
                    result[token, first + j] = sums[j].to(result.dtype)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        call.require(call.y.dtype != FLOAT64, "the dtype of y can be float64 only on a CPU")
        device.write_unpermute(k, call)

    def reference(self, y: Array, expanded_row_idx: Array, weights: Array) -> Array:
        rows = wide_rows(y)
        sums = np.zeros((len(weights), y.shape[-1]), rows.dtype)
        for index, weight in zip(expanded_row_idx.reshape(weights.shape).T, weights.T, strict=True):
            named = (index >= 0) & (index < len(rows))
            sums[named] += weight[named, None].astype(rows.dtype) * rows[index[named]]
        return sums.astype(y.dtype)

    def gradient(self, output_gradients: Sequence[Any], *inputs: Any) -> Sequence[Any]:
        from anyshape.ops.unpermute.gradient import moe_unpermute_grad  # which imports this

        grad_y, grad_weights = moe_unpermute_grad(*inputs, *output_gradients)
        return grad_y, None, grad_weights

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        for tokens, width, rows, hidden in ((size, 2, 9, 5), (3, 3, 4, size), (5, 1, size, 17)):
            yield {
                "y": random.standard_normal((rows, hidden), np.float32),
                "expanded_row_idx": random.integers(-1, rows + 2, tokens * width, np.int32),
                "weights": random.random((tokens, width), np.float32),
            }


def wide_rows(y: Array) -> Array:
    """`y` as a matrix, in the dtype of the arithmetic."""
    return y.reshape(np.prod(y.shape[:-1]), y.shape[-1]).astype(widened(y.dtype))


moe_unpermute = kit.register(MoeUnpermute)
