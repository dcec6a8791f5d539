"""The Triton kernel of top-k gating: each program holds the scores of one token."""

from __future__ import annotations

import math

import numpy as np

from anyshape import kit
from anyshape.backends.triton.routines import fitted
from anyshape.backends.triton.scalars import apply, fold
from anyshape.backends.triton.values import F32, I32, I64, Value, Variable
from anyshape.kit.device_kernel import DeviceKernel, Program
from anyshape.tiling.blocks import fitting_elements

_LOWEST = float(np.finfo(np.float32).min)
_GPU_LANES = (64, 256, 2048, 16384)


def write_gating(k: DeviceKernel, call: kit.Call) -> None:
    logits, bias = k.reads(call.logits), call.bias and k.reads(call.bias)
    (tokens, experts), (weights, ids) = call.logits.shape, k.results
    limits = _GPU_LANES if k.device.is_gpu else (fitting_elements(k.device.buffer_bytes, 128),)
    call.require(kit.le(experts, limits[-1]), f"{k.device.name} gates at most {limits[-1]} experts")
    for fewer, limit in zip((0, *limits), limits, strict=False):
        lanes = fitted(k.scene.interval(experts).high, limit, 2)
        with (
            k.routine(
                "gate", 1, [experts - fewer - 1, limit - experts], warps=fitted(lanes / 512, 16)
            ) as p,
            p.grid(tokens) as (token,),
        ):
            fn, expert = p.fn, p.line(lanes)
            is_there = expert < p.long(experts)
            given = p.load(logits, token * p.long(experts) + expert, is_there).to(F32)
            scores = _scores(given, is_there, call.norm_type)
            rated = scores + p.load(bias, expert, is_there).to(F32) if bias else scores
            keys = Variable(fn.where(is_there, _key(rated), -math.inf))
            if call.k_group < call.group_count:
                _drop_groups(p, call, keys, expert.to(I32))
            place = p.line(fitted(call.k, _GPU_LANES[-1], 2))
            chosen, chosen_scores = (Variable(fn.constant(0, t, place.shape)) for t in (I32, F32))
            total = Variable(fn.constant(0, F32))
            with fn.loop(0, p.long(call.k)) as turn:
                best = _take_best(keys, expert.to(I32))
                score = fold("sum", fn.where(expert.to(I32).eq(best), scores, 0))
                chosen.set(fn.where(place.eq(turn), best, chosen.get()))
                chosen_scores.set(fn.where(place.eq(turn), score, chosen_scores.get()))
                total.set(total.get() + score)
            weight = chosen_scores.get()
            if call.renorm or call.norm_type:
                weight = apply("div", weight, total.get() + call.eps)
            entry, is_wanted = token * call.k + place, place < call.k
            p.store(weights, entry, weight * call.routed_scaling_factor, is_wanted)
            p.store(ids, entry, chosen.get(), is_wanted)


def _scores(logits: Value, is_there: Value, by_sigmoid: bool) -> Value:
    fn = logits.fn
    if by_sigmoid:
        return apply("div", fn.constant(1, F32), apply("exp", -logits) + 1)
    logits = fn.where(is_there, logits, -math.inf)
    exponentials = apply("exp", logits - fold("max", logits))
    return apply("div", exponentials, fold("sum", exponentials))


def _key(rating: Value) -> Value:
    """The sort key of a score. NaN ranks first, so that it shows; -inf marks excluded experts."""
    return rating.fn.where(
        rating.eq(rating), rating.fn.map("tl.maximum", rating, _LOWEST), math.inf
    )


def _first_largest(keys: Value, positions: Value) -> Value:
    return fold("min", keys.fn.where(keys.eq(fold("max_number", keys)), positions, 2**31 - 1))


def _take_best(keys: Variable, positions: Value) -> Value:
    best = _first_largest(keys.get(), positions)
    keys.set(best.fn.where(positions.eq(best), -math.inf, keys.get()))
    return best


def _drop_groups(p: Program, call: kit.Call, keys: Variable, expert: Value) -> None:
    fn, groups = p.fn, call.group_count
    group_of = expert // (p.long(call.logits.shape[1]) // groups).to(I32)
    ratings = Variable(fn.constant(-math.inf, F32, expert.shape))  # per expert: its group's rating
    with fn.loop(0, fn.constant(groups, I32)) as group:
        own = fn.where(group_of.eq(group), keys.get(), -math.inf)
        rating = fold("max_number", own)
        if call.group_select_mode:
            others = fn.where(expert.eq(_first_largest(own, expert)), -math.inf, own)
            rating = _key(rating + fold("max_number", others))
        ratings.set(fn.where(group_of.eq(group), rating, ratings.get()))
    with fn.loop(0, fn.constant(call.k_group, I64)):
        _take_best(ratings, group_of)
    keys.set(fn.where(ratings.get() >= _LOWEST, -math.inf, keys.get()))
