"""The definition of MoE routing: a stable counting sort of tokens by expert, and a copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.errors import UnsupportedError
from anyshape.kit import Attribute, Input, TensorType, eq, le
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.ops.routing import device
from anyshape.ops.routing.cpu import RoutingPlan, plan_routing, write_routing
from anyshape.ops.routing.device_plan import NpuPlan, npu_stages, plan_for_npu
from anyshape.ops.routing.modes import COPY, DYNAMIC, ENDS, PAIRS, SIZES, STATIC, Modes
from anyshape.ops.routing.reference import route

_MOST_EXPERTS, _MOST_KEY_VALUE_EXPERTS = 10240, 5120
_INT8, _INT32, _INT64, _FLOAT32 = map(np.dtype, (np.int8, np.int32, np.int64, np.float32))


class MoeInitRouting(kit.Operator):
    """Sorts the assignments of tokens to experts, and copies or quantises tokens to their rows."""

    name = "moe_init_routing"
    writes_everything = True
    inputs = (
        Input("x", ("float16", "bfloat16", "float32", "int8")),
        Input("expert_idx", ("int32", "int64")),
        Input("scale", ("float32",), optional=True),
        Input("offset", optional=True),
    )
    attributes = (
        Attribute("active_num", int, -1, varies=True),
        Attribute("expert_capacity", int, -1, varies=True),
        Attribute("expert_num", int, -1),
        Attribute("drop_pad_mode", int, 0),
        Attribute("expert_tokens_num_type", int, 0),
        Attribute("expert_tokens_num_flag", bool, False),
        Attribute("quant_mode", int, 0),
        Attribute("active_expert_range", list, ()),
        Attribute("row_idx_type", int, 0),
    )
    outputs = ("expanded_x", "expanded_row_idx", "expert_tokens_count_or_cumsum", "expanded_scale")

    def validate(self, call: kit.Call) -> None:
        need, x, ids, experts = call.require, call.x, call.expert_idx, call.expert_num
        need(x.rank == 2, f"x must have rank 2, not {x.rank}")
        need(ids.rank == 2, f"expert_idx must have rank 2, not {ids.rank}")
        need(eq(ids.shape[0], x.shape[0]), "expert_idx must have a row for each token")
        need(le(ids.count, 2**31 - 1), "expert_idx has more assignments than int32 can count")
        need(
            1 <= experts <= _MOST_EXPERTS, f"expert_num must be 1 to {_MOST_EXPERTS}, not {experts}"
        )
        choices = {
            "drop_pad_mode": (0, 1),
            "expert_tokens_num_type": (ENDS, SIZES, PAIRS),
            "quant_mode": (COPY, STATIC, DYNAMIC),
            "row_idx_type": (0, 1),
        }
        for name, allowed in choices.items():
            given = getattr(call, name)
            need(given in allowed, f"{name} must be one of {allowed}, not {given}")
        need(x.dtype != _INT8 or call.quant_mode == COPY, "int8 x cannot be quantised again")
        need(
            len(call.active_expert_range) in (0, 2), "active_expert_range must have 0 or 2 entries"
        )
        start, end = call.active_expert_range or (0, experts)
        need(0 <= start < end <= experts, f"active_expert_range must be a part of [0, {experts})")
        few_enough = call.expert_tokens_num_type != PAIRS or end <= _MOST_KEY_VALUE_EXPERTS
        need(
            few_enough,
            f"active_expert_range must end by {_MOST_KEY_VALUE_EXPERTS} for key-value counts",
        )
        if call.drop_pad_mode:
            _validate_padding(call)
        else:
            need(le(-1, call.active_num), "active_num must be at least -1")
        _validate_scales(call, end - start)

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        hidden, assignments, experts = call.x.shape[1], call.expert_idx.count, call.expert_num
        rows: tuple[Any, ...] = (experts, call.expert_capacity)
        if not call.drop_pad_mode:
            limited = kit.minimum(kit.maximum(call.active_num, 0), assignments)
            rows = (kit.if_nonnegative(call.active_num - 1, limited, assignments),)
        counts = (experts, 2) if call.expert_tokens_num_type == PAIRS else (Modes.of(call).experts,)
        return (
            TensorType(call.x.dtype if call.quant_mode == COPY else _INT8, (*rows, hidden)),
            TensorType(_INT32, (assignments,)),
            TensorType(_INT64, counts if call.expert_tokens_num_flag else (0,)),
            TensorType(_FLOAT32, (kit.product(rows),)),
        )

    def plan(self, call: kit.Call, target: kit.Target) -> RoutingPlan | NpuPlan:
        return (plan_routing if target.buffer_is_cache else plan_for_npu)(call, target)

    def stages(self, call: kit.Call, plan: RoutingPlan | NpuPlan) -> Iterator[kit.Stage]:
        if isinstance(plan, NpuPlan):
            yield from npu_stages(call, plan)
            return
        count, counters = call.expert_idx.count, {"counts": plan.count_buffer_bytes}
        yield kit.Stage("count and place, by assignments", count, plan.assignments, count, counters)
        tokens = call.x.shape[0] if count else 0
        yield kit.Stage("copy, by tokens", tokens, plan.tokens, 1, {"row": plan.row_buffer_bytes})
        if call.drop_pad_mode:
            yield kit.Stage("pad, by experts", call.expert_num, plan.padded_experts, 1, {})

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: RoutingPlan) -> None:
        write_routing(k, call, plan)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        device.write_routing(k, call)

    def reference(self, *inputs: Any, **attributes: Any) -> Any:
        return route(*inputs, **attributes)

    def saved_for_gradient(self, results: Sequence[Any], *inputs: Any, **_: Any) -> Sequence[Any]:
        x, expert_idx, scale, _offset = inputs
        needs = x.requires_grad, scale is not None and scale.requires_grad
        return results[1], tuple(expert_idx.shape), needs

    def gradient(self, output_gradients: Sequence[Any], *saved: Any, **attributes: Any) -> Any:
        from anyshape.ops.routing.gradient import sum_by_token  # which imports torch

        if attributes["quant_mode"] != COPY:
            raise UnsupportedError(
                f"{self.name} has no gradient where it quantises: train with quant_mode=-1"
            )
        (rows, _, _, scales), (*routed, (needs_x, needs_scale)) = output_gradients, saved
        routed.append(attributes["row_idx_type"])
        grad_scale = sum_by_token(scales[:, None], *routed)[:, 0] if needs_scale else None
        return sum_by_token(rows, *routed) if needs_x else None, None, grad_scale, None

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        for tokens, hidden in ((size, 5), (3, size)):
            call = {
                "x": random.standard_normal((tokens, hidden), np.float32),
                "expert_idx": random.integers(-1, 9, (tokens, 2), np.int32),
                "expert_num": 8,
                "expert_tokens_num_flag": True,
            }
            yield {**call, "quant_mode": -1, "active_expert_range": [2, 7]}
            yield {**call, "quant_mode": 1, "scale": random.random((8, hidden), np.float32)}
            if tokens:
                yield {
                    **call,
                    "quant_mode": 1,
                    "drop_pad_mode": 1,
                    "expert_capacity": 1,
                    "expert_tokens_num_type": 1,
                }


def _validate_padding(call: kit.Call) -> None:
    need, modes, capacity = call.require, Modes.of(call), call.expert_capacity
    takes_all, rows = modes.experts == call.expert_num, call.expert_num * capacity
    need(takes_all, "active_expert_range must be all experts under drop/pad")
    need(le(1, capacity), "expert_capacity must be at least 1")
    need(le(capacity, call.x.shape[0]), "expert_capacity must be at most the tokens")
    need(le(rows, 2**31 - 1), "expert_capacity gives more rows than int32 can count")
    need(modes.counts in (SIZES, None), "expert_tokens_num_type must be 1 under drop/pad")
    need(call.row_idx_type == 0, "row_idx_type must be 0 under drop/pad")


def _validate_scales(call: kit.Call, selected: int) -> None:
    need, scale, (tokens, hidden) = call.require, call.scale, call.x.shape
    if call.quant_mode == STATIC:
        for name, given in (("scale", scale), ("offset", call.offset)):
            message = f"static quantisation needs a float32 {name} of shape [1]"
            need(given is not None and given.rank == 1 and given.dtype == _FLOAT32, message)
            need(eq(given.shape[0], 1), message)
    elif scale is not None and call.quant_mode == COPY:
        message = "scale must have one entry for each token"
        need(scale.rank == 1, message)
        need(eq(scale.shape[0], tokens), message)
    elif scale is not None:
        message = f"scale must have 1 or {selected} rows, each as long as a token"
        need(scale.rank == 2, message)
        need(eq(scale.shape[1], hidden), message)
        need(eq(kit.if_zero(scale.shape[0] - 1, selected, scale.shape[0]), selected), message)


moe_init_routing = kit.register(MoeInitRouting)
