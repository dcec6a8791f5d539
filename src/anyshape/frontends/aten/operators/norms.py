"""Lowerings of layer, RMS, group and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anyshape import dims
from anyshape.dims import Size, eq, product
from anyshape.frontends.aten.calls import Call, Operand, lowers
from anyshape.frontends.layers import norms
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import widened


def _affine(c: Call, y: Value, scale: Value | None, bias: Value | None) -> Value:
    y = c.b.mul(y, c.wide(scale)) if scale else y
    return c.b.add(y, c.wide(bias)) if bias else y


def _last_axes(c: Call, x: Value, shape: Sequence[Size]) -> range:
    for size, wanted in zip(x.shape[-len(shape) :], shape, strict=True):
        c.facts.require(eq(size, wanted), "the input must end in the normalised shape")
    return range(x.rank - len(shape), x.rank)


@lowers("layer_norm native_layer_norm")
def layer_norm(
    c: Call,
    x: Value,
    shape: Sequence[Size],
    scale: Value | None,
    bias: Value | None,
    epsilon: float,
    *_: Any,
) -> Any:
    y, mean, inverse = norms.normalize_rows(c.b, x, _last_axes(c, x, shape), epsilon, True)
    y = _affine(c, y, scale, bias)
    return [y, mean, inverse] if c.op.startswith("native") else y


@lowers("rms_norm")
def rms_norm(
    c: Call, x: Value, shape: Sequence[Size], scale: Value | None, epsilon: float | None
) -> Value:
    epsilon = float(np.finfo(widened(x.dtype)).eps) if epsilon is None else epsilon
    y = norms.normalize_rows(c.b, x, _last_axes(c, x, shape), epsilon, False)[0]
    return _affine(c, y, scale, None)


@lowers("group_norm")
def group_norm(
    c: Call, x: Value, groups: int, scale: Value | None, bias: Value | None, epsilon: float, *_: Any
) -> Value:
    c.facts.require(eq(dims.mod(x.shape[1], groups), 0), "the groups must be of one size")
    return norms.normalize_groups(c.b, x, groups, (c.wide(scale or 1), c.wide(bias or 0)), epsilon)


@lowers("native_group_norm")
def group_norm_with_sizes(
    c: Call, x: Value, scale: Value | None, bias: Value | None, *options: Any
) -> list[Value]:
    groups, epsilon = options[-2:]
    rows = c.b.reshape(x, (x.shape[0], groups, dims.floordiv(product(x.shape[1:]), groups)))
    statistics = norms.normalize_rows(c.b, rows, [2], epsilon, True)[1:]
    y = group_norm(c, x, groups, scale, bias, epsilon)
    return [y, *(c.b.squeeze(statistic, [2]) for statistic in statistics if statistic)]


def _per_channel(c: Call, x: Value, parameter: Operand) -> Formula:
    value = c.wide(parameter)
    return Formula(c.b, value).reshape(value.count, *[1] * (x.rank - 2))


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    c: Call,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _momentum: float,
    epsilon: float,
) -> list[Value]:
    factor, shift, centre, spread = (
        _per_channel(c, x, parameter) for parameter in (scale or 1, bias or 0, mean, variance)
    )
    y = norms.normalize_by_statistics(
        Formula(c.b, c.wide(x)), factor, shift, centre, spread, epsilon
    )
    nothing = c.b.full([0], 0, c.dtype)
    return [y.value, nothing, nothing]
