"""The gradient of a grouped GEMM's matrices: a matmul for each group, summed over its rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import INT64, widened
from anyshape.kit import Input, TensorType, eq, le
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import SegmentMatMul
from anyshape.primitives.regions import Turn, build_loop

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class GroupedMatmulGrad(kit.Operator):
    """`x[rows].T @ grad[rows]` for each group of consecutive rows, which stops at its `ends`."""

    name = "grouped_matmul_grad"
    inputs = (Input("x", _FLOATS), Input("grad", _FLOATS), Input("ends", ("int32", "int64")))

    def validate(self, call: kit.Call) -> None:
        need, x, grad = call.require, call.x, call.grad
        need((x.rank, grad.rank, call.ends.rank) == (2, 2, 1), "the ranks must be 2, 2 and 1")
        need(grad.dtype == x.dtype, f"grad must have the dtype of x, not {grad.dtype}")
        need(eq(x.shape[0], grad.shape[0]), "grad must have a row for each row of x")

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        shape = call.ends.shape[0], call.x.shape[1], call.grad.shape[1]
        return (TensorType(call.x.dtype, shape),)

    def body(self, call: kit.Call) -> Sequence[Value]:
        b, groups = call.builder, call.ends.shape[0]
        x, grad = (b.cast(y, widened(y.dtype)) for y in (call.x, call.grad))
        left, right = (b.broadcast_to(y, (groups, *y.shape)) for y in (b.moveaxis(x, 0, 1), grad))
        return (b.cast(b.emit(SegmentMatMul(), left, right, _bounds(call)), call.x.dtype),)

    def _device_body(self, call: kit.Call) -> Sequence[Value]:
        """The host reads each group's bounds, and so waits for the device."""
        bounds = _bounds(call)

        def group(b: GraphBuilder, number: Size, _: list[Value]) -> Turn:
            own = b.slice(bounds, 0, number, 1)
            first, end = (b.item(b.slice(own, 2, n, 1), 0, call.x.shape[0]) for n in range(2))
            b.facts.require(le(first, end), "a group ends after its start")
            x, grad = (b.slice(y, 0, first, end - first) for y in (call.x, call.grad))
            return b.constant(True), [], [b.matmul(b.moveaxis(x, 0, 1), grad)]

        return build_loop(call.builder, call.ends.shape[0], [], group)

    def reference(self, *inputs: Any, **attributes: Any) -> Array:
        x, grad, ends = inputs
        wide, stops = widened(x.dtype), np.maximum(ends, 0).tolist()
        result = np.zeros((len(ends), x.shape[1], grad.shape[1]), x.dtype)
        for group, rows in enumerate(map(slice, [0, *stops], stops)):
            result[group] = x[rows].T.astype(wide) @ grad[rows].astype(wide)
        return result

    def gradient(self, output_gradients: Sequence[Any], *inputs: Any) -> Sequence[Any]:
        from anyshape.ops.grouped_gemm.definition import grouped_matmul  # which imports this

        (matrices,), (x, grad, ends) = output_gradients, inputs
        return grouped_matmul(grad, matrices.mT, ends), grouped_matmul(x, matrices, ends), None

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        def numbers(*shape: int) -> Array:  # small integers: any order of summing is exact
            return random.integers(-3, 4, shape).astype(np.float32)

        for rows, inner, columns in ((size, 9, 5), (7, size, 3), (90, 3, size)):
            ends = random.multinomial(rows, [0.1, 0, 0.7, 0.1, 0.1])[:-1].cumsum()
            yield {"x": numbers(rows, inner), "grad": numbers(rows, columns), "ends": ends}


def _bounds(call: kit.Call) -> Value:
    """Each group's first and end row, as `[groups, 1, 2]`. None is outside the rows."""
    b, groups = call.builder, call.ends.shape[0]
    ends = b.apply("min", b.apply("max", b.cast(call.ends, INT64), 0), call.x.shape[0])
    starts = b.slice(b.pad(ends, 0, 1, 0), 0, 0, groups)
    pair = starts, b.apply("max", ends, starts)
    return b.concat([b.reshape(side, (groups, 1, 1)) for side in pair], 2)


grouped_matmul_grad = kit.register(GroupedMatmulGrad)
