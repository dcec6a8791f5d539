"""The operator behind `MoELayer`: its body for a CPU and for a device, and its reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.kit import Attribute, Input, TensorType, eq
from anyshape.kit.operator import attribute_values
from anyshape.ops.gating.definition import moe_gating_top_k
from anyshape.ops.grouped_gemm.definition import grouped_matmul
from anyshape.ops.grouped_gemm.row_blocks import cut_into_blocks, map_blocks, member
from anyshape.ops.routing.definition import moe_init_routing
from anyshape.ops.routing.modes import COPY, SIZES
from anyshape.ops.unpermute.definition import moe_unpermute
from anyshape.primitives import GraphBuilder

_FLOATS = ("float16", "bfloat16", "float32")
_SHARED = ("shared_gate", "shared_up", "shared_down", "shared_router")


class MoeBlock(kit.Operator):
    """What the SwiGLU experts in `active_expert_range`, and a shared one, add for each token.

    Weights are laid out as in transformers: outputs first, and `gate_up` has the gate first.
    """

    name = "moe_block"
    inputs = (
        *(Input(name, _FLOATS) for name in ("x", "router", "gate_up", "down")),
        *(Input(name, _FLOATS, optional=True) for name in _SHARED),
    )
    attributes = (
        Attribute("expert_num", int),
        Attribute("k", int),
        Attribute("renorm", bool),
        Attribute("active_expert_range", list),
    )

    def validate(self, call: kit.Call) -> None:
        need, shared = call.require, [getattr(call, name) is not None for name in _SHARED]
        need(len(call.active_expert_range) == 2, "active_expert_range must be a start and an end")
        need(all(shared) or not any(shared), f"a shared expert needs all of {', '.join(_SHARED)}")
        for name, rank in ("x", 2), ("down", 3), ("shared_up", 2):
            tensor = getattr(call, name)
            need(tensor is None or tensor.rank == rank, f"{name} must have rank {rank}")
        (start, end), hidden, width = call.active_expert_range, call.x.shape[1], call.down.shape[2]
        shapes = {
            "router": (call.expert_num, hidden),
            "gate_up": (end - start, 2 * width, hidden),
            "down": (end - start, hidden, width),
        }
        if any(shared):
            width = call.shared_up.shape[0]
            own = (width, hidden), (width, hidden), (hidden, width), (1, hidden)
            shapes.update(zip(_SHARED, own, strict=True))
        for name, shape in shapes.items():
            message, given = f"{name} must have the shape {list(shape)}", getattr(call, name).shape
            need(len(given) == len(shape), message)
            for size, wanted in zip(given, shape, strict=True):
                need(eq(size, wanted), message)

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        return (call.x.type,)

    def body(self, call: kit.Call) -> Sequence[Value]:
        return _run_experts(call, *_choose_experts(call))

    def _device_body(self, call: kit.Call) -> Sequence[Value]:
        """Grouped matmuls in the weights' dtype, which never make the host wait."""
        b, width = call.builder, call.down.shape[2]
        router, gate_up, down = (
            b.moveaxis(w, -1, -2) for w in (call.router, call.gate_up, call.down)
        )
        shares, chosen = _top_k(call, b.matmul(b.cast(call.x, router.dtype), router))
        rows, row_of, counts = _routed(call, b.cast(call.x, gate_up.dtype), chosen)
        (both,) = kit.apply(b, grouped_matmul, rows, gate_up, counts, group_list_type=SIZES)
        gate, up = (b.cast(b.slice(both, 1, first, width), FLOAT32) for first in (0, width))
        rows = b.cast(_gated(b, gate, up), down.dtype)
        (rows,) = kit.apply(b, grouped_matmul, rows, down, counts, group_list_type=SIZES)
        return _with_shared(call, *kit.apply(b, moe_unpermute, rows, row_of, shares))

    def _in_steps(self, *inputs: Any, **attributes: Any) -> Any:
        from anyshape.ops.experts.steps import choose_experts, run_experts  # which imports torch

        x, router, *weights = (w for w in inputs if w is not None)
        routed = choose_experts(x, router, attributes["k"], attributes["renorm"])
        span = attributes["active_expert_range"]
        return run_experts(x, *routed, weights, attributes["expert_num"], span)

    def reference(self, *inputs: Any, **attributes: Any) -> Array:
        x, router, gate_up, down, *shared = (
            np.asarray(w, FLOAT32) for w in inputs if w is not None
        )
        logits = (x @ router.T).astype(inputs[1].dtype).astype(FLOAT32)
        gating = {"k": attributes["k"], "renorm": int(attributes["renorm"])}
        arguments = moe_gating_top_k.arguments(logits, **gating)
        named = attribute_values(moe_gating_top_k.definition, arguments)
        shares, chosen = moe_gating_top_k.definition.reference(logits, None, **named)

        def sigmoid(y: Array) -> Any:
            return np.exp(-np.logaddexp(0, -y))

        def swiglu(rows: Array, gate: Array, up: Array, down: Array) -> Any:
            gates = rows @ gate.T
            return (gates * sigmoid(gates) * (rows @ up.T)) @ down.T

        result = np.zeros_like(x)
        for number, expert in enumerate(range(*attributes["active_expert_range"])):
            tokens, ranks = np.nonzero(chosen == expert)
            gate, up = np.split(gate_up[number], 2)
            own = swiglu(x[tokens], gate, up, down[number])
            result[tokens] += shares[tokens, ranks, None] * own
        if shared:
            result += sigmoid(x @ shared[3].T) * swiglu(x, *shared[:3])
        return result.astype(inputs[0].dtype)

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        def numbers(*shape: int) -> Array:
            return random.standard_normal(shape, FLOAT32) / 4

        shared = numbers(7, 6), numbers(7, 6), numbers(6, 7), numbers(1, 6)
        call = {"x": numbers(size, 6), "router": numbers(5, 6), "expert_num": 5, "k": 2}
        for start, end, renorm, more in (0, 5, True, ()), (1, 4, False, shared):
            experts = {"gate_up": numbers(end - start, 8, 6), "down": numbers(end - start, 6, 4)}
            options = {"renorm": renorm, "active_expert_range": [start, end]}
            yield {**call, **experts, **dict(zip(_SHARED, more, strict=False)), **options}


class ChooseExperts(kit.Operator):
    """The first half of `moe_block`, for a CPU. Expert parallelism sends tokens between the two."""

    name, outputs = "choose_experts", ("shares", "chosen")
    inputs, attributes = MoeBlock.inputs[:2], MoeBlock.attributes

    def body(self, call: kit.Call) -> Sequence[Value]:
        return _choose_experts(call)


class RunExperts(kit.Operator):
    """The second half of `moe_block`."""

    name, attributes = "run_experts", MoeBlock.attributes
    inputs = (Input("x"), Input("shares"), Input("chosen"), *MoeBlock.inputs[2:])

    def body(self, call: kit.Call) -> Sequence[Value]:
        return _run_experts(call, call.shares, call.chosen)


def _choose_experts(call: kit.Call) -> Sequence[Value]:
    b = call.builder
    logits = b.matmul(b.cast(call.x, FLOAT32), _matrices(b, call.router))
    # Rounded as a block of this dtype rounds them, so that the same experts are chosen.
    return _top_k(call, b.cast(logits, call.router.dtype))


def _run_experts(call: kit.Call, shares: Value, chosen: Value) -> Sequence[Value]:
    """A loop over the experts that have rows. All arithmetic is float32."""
    b, width = call.builder, call.down.shape[2]

    def expert(b: GraphBuilder, rows: Value, number: Size) -> Value:
        both = _matrices(b, call.gate_up)
        stacks = b.slice(both, 2, 0, width), b.slice(both, 2, width, width)
        gate, up = (b.matmul(rows, member(b, stack, number)) for stack in stacks)
        return b.matmul(_gated(b, gate, up), member(b, _matrices(b, call.down), number))

    rows, row_of, counts = _routed(call, b.cast(call.x, FLOAT32), chosen)
    cut = cut_into_blocks(b, counts, SIZES, rows.shape[0], call.down.shape[0])
    stack = map_blocks(b, cut, rows, expert)
    places = b.where(b.apply("lt", row_of, 0), -1, b.gather(cut.places, row_of))
    return _with_shared(call, *kit.apply(b, moe_unpermute, stack, places, shares))


def _matrices(b: GraphBuilder, weights: Value) -> Value:
    return b.moveaxis(b.cast(weights, FLOAT32), -1, -2)


def _logistic(b: GraphBuilder, x: Value, gate: Value) -> Value:
    """`x * sigmoid(gate)`."""
    return b.div(x, b.add(1, b.apply("exp", b.apply("neg", gate))))


def _gated(b: GraphBuilder, gate: Value, up: Value) -> Value:
    return b.mul(_logistic(b, gate, gate), up)


def _top_k(call: kit.Call, logits: Value) -> Sequence[Value]:
    b, gating = call.builder, {"k": call.k, "renorm": int(call.renorm)}
    return kit.apply(b, moe_gating_top_k, b.cast(logits, FLOAT32), **gating)


def _routed(call: kit.Call, x: Value, chosen: Value) -> tuple[Value, ...]:
    """Returns the rows by expert, each assignment's row, and the counts."""
    rows, row_of, counts, _ = kit.apply(
        call.builder,
        moe_init_routing,
        x,
        chosen,
        expert_num=call.expert_num,
        active_expert_range=call.active_expert_range,
        expert_tokens_num_flag=True,
        expert_tokens_num_type=SIZES,
        quant_mode=COPY,
    )
    return rows, row_of, counts


def _with_shared(call: kit.Call, routed: Value) -> Sequence[Value]:
    """Returns the operator's result: the `routed` experts' sum, plus the shared expert's part."""
    b = call.builder
    if call.shared_up is not None:
        x = b.cast(call.x, FLOAT32)
        gate, up, down, router = (_matrices(b, getattr(call, name)) for name in _SHARED)
        own = b.matmul(_gated(b, b.matmul(x, gate), b.matmul(x, up)), down)
        routed = b.add(b.cast(routed, FLOAT32), _logistic(b, own, b.matmul(x, router)))
    return (b.cast(routed, call.x.dtype),)


moe_block = kit.register(MoeBlock)
