"""Top-k gating for a mixture of experts: the definition, the CPU kernel and the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.graph import Array
from anyshape.graph.dtypes import FLOAT64, widened
from anyshape.kit import Attribute, Input, Memory, Scalar, Shares, TensorType, eq, le
from anyshape.kit.device_kernel import DeviceKernel
from anyshape.ops.gating import device
from anyshape.ops.gating.gradient import logits_gradient

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MOST_EXPERTS = 10240
_LOWEST = float(np.finfo(np.float32).min)


class MoeGatingTopK(kit.Operator):
    """The `k` best experts of each token, best first, with their weights."""

    name = "moe_gating_top_k"
    writes_everything = True
    inputs = (Input("logits", _FLOATS), Input("bias", _FLOATS, optional=True))
    attributes = (
        Attribute("k", int),
        Attribute("k_group", int, 1),
        Attribute("group_count", int, 1),
        Attribute("group_select_mode", int, 0),
        Attribute("renorm", int, 0),
        Attribute("norm_type", int, 0),
        Attribute("routed_scaling_factor", float, 1.0),
        Attribute("eps", float, 1e-20),
    )
    outputs = ("weights", "expert_idx")

    def validate(self, call: kit.Call) -> None:
        need, groups = call.require, call.group_count
        need(call.logits.rank == 2, f"logits must have rank 2, not {call.logits.rank}")
        experts = call.logits.shape[1]
        need(le(experts, _MOST_EXPERTS), f"logits can score at most {_MOST_EXPERTS} experts")
        if call.bias is not None:
            need(call.bias.rank == 1, f"bias must have rank 1, not {call.bias.rank}")
            need(eq(call.bias.shape[0], experts), "bias must have one entry for each expert")
        for name in ("group_select_mode", "renorm", "norm_type"):
            need(getattr(call, name) in (0, 1), f"{name} must be 0 or 1, not {getattr(call, name)}")
        need(groups >= 1, f"group_count must be at least 1, not {groups}")
        need(eq(kit.mod(experts, groups), 0), "group_count must divide the number of experts")
        need(1 <= call.k_group <= groups, f"k_group must be 1 to {groups}, not {call.k_group}")
        need(call.k >= 1, f"k must be at least 1, not {call.k}")
        width = kit.floordiv(experts, groups)
        need(le(call.k, call.k_group * width), "k must be at most the experts that are kept")
        if groups > 1 and call.group_select_mode:
            need(le(2, width), "group_select_mode 1 needs two experts in each group")

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        shape = (call.logits.shape[0], call.k)
        return TensorType(call.logits.dtype, shape), TensorType(np.dtype(np.int32), shape)

    def plan(self, call: kit.Call, target: kit.Target) -> Shares:
        return Shares.of(call.logits.shape[0], target.cores)

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: Shares) -> None:
        (tokens, experts), (weights, ids) = call.logits.shape, k.results
        wide = widened(weights.dtype)
        work = tokens * (call.k + call.group_count + 3) * (kit.floordiv(experts, 4) + 32)
        with k.tasks(plan.cores, work) as core:
            scores, keys = k.local(wide, experts), k.local(wide, experts)
            with k.loop(plan.start(core), plan.stop(core)) as token:
                _score(k, call, token, scores)
                with k.vector(experts) as e:
                    bias = 0 if call.bias is None else k.reads(call.bias)[e].to(wide)
                    keys[e] = _key(scores[e] + bias)
                if call.k_group < call.group_count:
                    _drop_groups(k, call, keys)
                total = k.local(wide)
                total[()] = 0
                with k.loop(0, call.k) as place:
                    expert = _take_best(k, keys, experts)
                    ids[token, place] = expert
                    total[()] += scores[expert]
                with k.loop(0, call.k) as place:
                    weight = scores[k.size(ids[token, place])]
                    if call.renorm or call.norm_type:
                        weight /= total[()] + call.eps
                    weights[token, place] = (weight * call.routed_scaling_factor).to(weights.dtype)

    def _device_kernel(self, k: DeviceKernel, call: kit.Call) -> None:
        call.require(
            call.logits.dtype != FLOAT64, "the dtype of logits can be float64 only on a CPU"
        )
        device.write_gating(k, call)

    def reference(self, *inputs: Any, **attributes: Any) -> Any:
        with np.errstate(all="ignore"):
            return _gate(*inputs, **attributes)

    def saved_for_gradient(self, results: Sequence[Any], *inputs: Any, **_: Any) -> Sequence[Any]:
        return inputs[0], results[1]

    def gradient(self, output_gradients: Sequence[Any], *saved: Any, **attributes: Any) -> Any:
        """The bias only chooses, so it has none."""
        return logits_gradient(output_gradients[0], *saved, **attributes), None

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        def logits(*shape: int) -> Array:  # coarse, so that scores are tied or clearly apart
            return random.integers(-8, 8, shape).astype(np.float32) / 4

        yield {"logits": logits(size, 8), "k": 2, "renorm": 1}
        yield {"logits": logits(3, min(size + 1, _MOST_EXPERTS)), "k": 1}
        yield {
            "logits": logits(size, 24),
            "bias": random.random(24, np.float32),
            "k": 5,
            "k_group": 2,
            "group_count": 4,
            "group_select_mode": 1,
            "norm_type": 1,
            "routed_scaling_factor": 2.5,
        }


def _score(k: kit.Kernel, call: kit.Call, token: Size, scores: Memory) -> None:
    logits, (experts,), wide = k.reads(call.logits), scores.shape, scores.dtype
    if call.norm_type:
        with k.vector(experts) as e:
            scores[e] = 1 / (1 + (-logits[token, e].to(wide)).apply("exp"))
        return
    largest = k.reduce("max", experts, lambda e: logits[token, e].to(wide))
    with k.vector(experts) as e:
        scores[e] = (logits[token, e].to(wide) - largest).apply("exp")
    total = k.reduce("sum", experts, lambda e: scores[e])
    with k.vector(experts) as e:
        scores[e] /= total


def _key(rating: Scalar) -> Scalar:
    """The sort key of a score. NaN ranks first, so that it shows; -inf marks excluded experts."""
    return rating.apply("eq", rating).choose(rating.apply("max", _LOWEST), np.inf)


def _best(k: kit.Kernel, keys: Memory, first: Size, count: Size) -> tuple[Scalar, Size]:
    """The largest of `count` keys, and the first position that has it."""
    best = k.reduce("max_number", count, lambda i: keys[first + i])

    def position(i: Size) -> Scalar:
        return keys[first + i].apply("eq", best).choose(k.number(i, np.int32), count)

    return best, first + k.size(k.reduce("min", count, position))


def _take_best(k: kit.Kernel, keys: Memory, count: Size) -> Size:
    _, position = _best(k, keys, 0, count)
    keys[position] = -np.inf
    return position


def _drop_groups(k: kit.Kernel, call: kit.Call, keys: Memory) -> None:
    groups = call.group_count
    width, ratings = kit.floordiv(keys.shape[0], groups), k.local(keys.dtype, groups)
    with k.loop(0, groups) as group:
        best, position = _best(k, keys, group * width, width)
        ratings[group] = best
        if call.group_select_mode:
            keys[position] = -np.inf
            ratings[group] = _key(best + _best(k, keys, group * width, width)[0])
            keys[position] = best
    with k.loop(0, call.k_group):
        _take_best(k, ratings, groups)
    with k.loop(0, groups) as group, k.when(ratings[group] >= _LOWEST), k.vector(width) as i:
        keys[group * width + i] = -np.inf


def _gate(
    logits: Array,
    bias: Array | None,
    k: int,
    k_group: int,
    group_count: int,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    routed_scaling_factor: float,
    eps: float,
) -> tuple[Array, Array]:
    def as_keys(ratings: Array) -> Array:
        return np.nan_to_num(ratings, nan=np.inf, posinf=np.inf, neginf=_LOWEST)

    x, (tokens, experts) = logits.astype(widened(logits.dtype)), logits.shape
    if norm_type:
        scores = 1 / (1 + np.exp(-x))
    else:
        scores = np.exp(x - x.max(1, keepdims=True))
        scores /= scores.sum(1, keepdims=True)
    keys = as_keys(scores if bias is None else scores + bias.astype(x.dtype))
    grouped = keys.reshape(tokens, group_count, experts // group_count)
    ratings = as_keys(np.sort(grouped)[..., -1 - group_select_mode :].sum(-1))
    dropped = np.argsort(-ratings, kind="stable")[:, k_group:]
    grouped[np.arange(tokens)[:, None], dropped] = -np.inf
    ids = np.argsort(-grouped.reshape(tokens, experts), kind="stable")[:, :k]
    weights = np.take_along_axis(scores, ids, 1)
    if renorm or norm_type:
        weights /= weights.sum(1, keepdims=True) + eps
    return (weights * routed_scaling_factor).astype(logits.dtype), ids.astype(np.int32)


moe_gating_top_k = kit.register(MoeGatingTopK)
