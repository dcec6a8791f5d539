"""The gradients of MoE unpermute, as one operator, whose own gradients need no other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import INT64, widened
from anyshape.kit import Input, Shares, TensorType, eq, le, lt
from anyshape.ops.unpermute.definition import MoeUnpermute, moe_unpermute, wide_rows


class MoeUnpermuteGrad(kit.Operator):
    """The gradients of `moe_unpermute`'s `y` and `weights`, given that of its result."""

    name = "moe_unpermute_grad"
    writes_everything = True
    inputs = (*MoeUnpermute.inputs, Input("grad"))
    outputs = ("grad_y", "grad_weights")

    def validate(self, call: kit.Call) -> None:
        moe_unpermute.definition.validate(call)
        grad, message = call.grad, "grad must have the dtype of y, and a row for each token"
        call.require(grad.rank == 2 and grad.dtype == call.y.dtype, message)
        call.require(eq(grad.shape[0], call.weights.shape[0]), message)
        call.require(eq(grad.shape[1], call.y.shape[-1]), "grad must have rows as long as y's")

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        return call.y.type, call.weights.type

    def plan(self, call: kit.Call, target: kit.Target) -> tuple[Shares, Size]:
        piece = moe_unpermute.definition.plan(call, target).piece
        return Shares.of(kit.product(call.y.shape[:-1]), target.cores), piece

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: tuple[Shares, Size]) -> None:
        """Links the assignments of each row in a list, so that one task owns the row's sum."""
        y, index, weights = map(k.reads, (call.y, call.expanded_row_idx, call.weights))
        grad, (grad_y, grad_weights), wide = k.reads(call.grad), k.results, widened(y.dtype)
        shares, piece = plan
        rows, hidden, count = shares.units, y.shape[-1], call.weights.count
        heads, lengths = (k.workspace(INT64, rows) for _ in range(2))
        links = k.workspace(INT64, count)
        with k.tasks(1):
            with k.vector(rows) as r:
                heads[r] = lengths[r] = 0
            with k.loop(0, count) as p:
                grad_weights[p], row = 0, k.size(index[p])
                with k.when(le(0, row), lt(row, rows)):
                    links[p] = heads[row]
                    heads[row] = p
                    lengths[row] += 1
        with k.tasks(shares.cores, (rows + 2 * count) * (kit.floordiv(hidden, 4) + 8)) as core:
            sums, following = k.local(wide, piece), k.local(INT64)
            with (
                k.loop(shares.start(core), shares.stop(core)) as row,
                k.loop(0, hidden, piece) as first,
            ):
                length, following[()] = kit.minimum(piece, hidden - first), heads[row]
                with k.vector(length) as j:
                    sums[j] = 0
                with k.loop(0, k.size(lengths[row])):
                    p = k.size(following[()])
                    token = k.size(kit.floordiv(p, kit.maximum(weights.shape[1], 1)))
                    weight = k.keep(weights[p].to(wide))
                    with k.vector(length) as j:
                        sums[j] += weight * grad[token, first + j].to(wide)
                    with k.when(eq(first, 0)):
                        grad_weights[p] = k.reduce(
                            "sum",
                            hidden,
                            lambda j: grad[token, j].to(wide) * y[row * hidden + j].to(wide),
                        ).to(weights.dtype)
                    following[()] = links[p]
                with k.vector(length) as j:
                    grad_y[row * hidden + first + j] = sums[j].to(y.dtype)

    def _device_body(self, call: kit.Call) -> Sequence[Value]:
        """An index that names no row is sent to a spare one."""
        b, y, wide = call.builder, call.y, widened(call.y.dtype)
        rows, hidden = kit.product(y.shape[:-1]), y.shape[-1]
        index = b.reshape(b.cast(call.expanded_row_idx, INT64), call.weights.shape)
        is_named = b.apply("and", b.apply("le", 0, index), b.apply("lt", index, rows))
        index, grad = b.where(is_named, index, rows), b.unsqueeze(b.cast(call.grad, wide), [1])
        places = [b.unsqueeze(index, [2]), b.iota(hidden, 2, 3)]
        terms = b.mul(b.unsqueeze(b.cast(call.weights, wide), [2]), grad)
        sums = b.scatter(b.full((rows + 1, hidden), 0, wide), places, terms, "add")
        taken = b.gather(b.pad(b.reshape(b.cast(y, wide), (rows, hidden)), 0, 0, 1), index)
        dots = b.where(is_named, b.reduce("sum", b.mul(taken, grad), [2], keepdims=False), 0)
        grad_y = b.reshape(b.cast(b.slice(sums, 0, 0, rows), y.dtype), y.shape)
        return grad_y, b.cast(dots, call.weights.dtype)

    def reference(self, y: Array, expanded_row_idx: Array, weights: Array, grad: Array) -> Any:
        rows, index = wide_rows(y), expanded_row_idx.reshape(weights.shape)
        named = tokens, _ = np.nonzero((index >= 0) & (index < len(rows)))
        grad_y, grad_weights = np.zeros_like(rows), np.zeros_like(weights)
        given = wide_rows(grad)[tokens]
        np.add.at(grad_y, index[named], weights[named].astype(rows.dtype)[:, None] * given)
        grad_weights[named] = (rows[index[named]] * given).sum(1)
        return grad_y.reshape(y.shape).astype(y.dtype), grad_weights

    def gradient(self, output_gradients: Sequence[Any], *inputs: Any) -> Sequence[Any]:
        (of_rows, of_weights), (y, index, weights, grad) = output_gradients, inputs
        grad_y, grad_weights = moe_unpermute_grad(of_rows, index, of_weights, grad)
        of_grad = moe_unpermute(of_rows, index, weights) + moe_unpermute(y, index, of_weights)
        return grad_y, None, grad_weights, of_grad

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        for call in moe_unpermute.definition.examples(random, size):
            shape = len(call["weights"]), call["y"].shape[-1]
            yield {**call, "grad": random.standard_normal(shape, np.float32) / 32}


moe_unpermute_grad = kit.register(MoeUnpermuteGrad)
