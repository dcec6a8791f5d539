"""Converters for batch, instance, group, local response and Lp normalisation."""

from __future__ import annotations

import math

from anyshape import dims
from anyshape.dims import Size, eq
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.norms import (
    inverse_deviation,
    normalize_by_statistics,
    normalize_groups,
)
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder
from anyshape.primitives.views import Reshape


def _input(n: NodeContext) -> Formula:
    n.expect(n[0].rank >= 2, f"the input needs batch and channel axes, not rank {n[0].rank}")
    return Formula(n.b, n.unrounded(n[0])).to(widened(n[0].dtype))


def _per_channel(n: NodeContext, position: int, x: Formula) -> Formula:
    """An input whose axes match those of `x` from the channels on."""
    parameter, shape = n[position], x.value.shape
    n.expect(0 < parameter.rank < len(shape), f"input {position} cannot have rank {parameter.rank}")
    for size, wanted in zip(parameter.shape, shape[1:], strict=False):
        n.facts.require(eq(size, wanted), f"input {position} must have a value for each channel")
    trailing = [1] * (len(shape) - 1 - parameter.rank)
    return Formula(n.b, parameter).to(x.value.dtype).reshape(*parameter.shape, *trailing)


def _moments(b: GraphBuilder, x: Formula, *axes: int) -> tuple[Formula, Formula]:
    mean = Formula(b, b.mean(x.value, axes))
    return mean, Formula(b, b.mean(((x - mean) * (x - mean)).value, axes))


@converter("MeanVarianceNormalization")
def mean_variance_normalization(n: NodeContext) -> Value:
    """ONNX's own body takes the variance as a difference of squares, which cancels."""
    x = Formula(n.b, n[0]).to(widened(n[0].dtype))
    mean, variance = _moments(n.b, x, *(n.integers("axes", [0, 2, 3]) or range(n[0].rank)))
    deviation = variance.apply("sqrt") + n.real("epsilon", 1e-9)
    return ((x - mean) / deviation).to(n[0].dtype).value


@converter("BatchNormalization", since=7, limits="training mode only from opset 14")
def batch_normalization(n: NodeContext) -> list[Value]:
    if n[0].rank == 1:  # a batch with one channel
        as_matrix = n.with_inputs([n.b.unsqueeze(n[0], [1]), *n.operands[1:]])
        column, *statistics = batch_normalization(as_matrix)
        return [n.b.squeeze(column, [1]), *statistics]
    x, epsilon = _input(n), n.real("epsilon", 1e-5)
    scale, bias, mean, variance = (_per_channel(n, position, x) for position in range(1, 5))
    if not n.flag("training_mode"):
        if n.wants(1):
            n.unsupported("a statistic as output without training_mode")
        y = normalize_by_statistics(x, scale, bias, mean, variance, epsilon)
        return [y.to(n[0].dtype).value]
    seen_mean, seen_variance = _moments(n.b, x, 0, *range(2, n[0].rank))
    y = (x - seen_mean) * (scale * inverse_deviation(seen_variance, epsilon)) + bias
    momentum = n.real("momentum", 0.9)
    running = [
        (old * momentum + new * (1 - momentum)).to(n[3].dtype).reshape(*n[3].shape).value
        for old, new in ((mean, seen_mean), (variance, seen_variance))
    ]
    return [y.to(n[0].dtype).value, *running]


@converter("InstanceNormalization")
def instance_normalization(n: NodeContext) -> Value:
    """Exporters write a group norm as this operator, on a reshape to `[n, groups, rest]`."""
    x, groups = n[0], _input(n).value.shape[1]
    if isinstance(x.op, Reshape) and _holds_groups(n, x.operands[0], x):
        x = x.operands[0]
    return n.b.reshape(_normalize_groups(n, x, groups, groups), n[0].shape)


def _holds_groups(n: NodeContext, source: Value, grouped: Value) -> bool:
    batch, groups = grouped.shape[:2]
    same_batch = source.rank > 2 and n.facts.same(source.shape[0], batch)
    return same_batch and dims.exact_quotient(source.shape[1], groups) is not None


@converter("GroupNormalization", since=18)
def group_normalization(n: NodeContext) -> Value:
    channels, groups = _input(n).value.shape[1], n.integer("num_groups")
    n.expect(groups > 0, f"num_groups must be positive, not {groups}")
    n.facts.require(eq(dims.mod(channels, groups), 0), "the groups must be of one size")
    return _normalize_groups(n, n[0], groups, channels if n.opset >= 21 else groups)


def _normalize_groups(n: NodeContext, x: Value, groups: Size, scales: Size) -> Value:
    for position in (1, 2):
        n.facts.require(
            eq(n[position].count, scales), f"input {position} must have {scales} values"
        )
    return normalize_groups(n.b, x, groups, (n[1], n[2]), n.real("epsilon", 1e-5))


@converter("LRN")
def local_response_normalization(n: NodeContext) -> Value:
    b, x, size = n.b, _input(n), n.integer("size")
    n.expect(size > 0, f"size must be positive, not {size}")
    neighbours = Formula(b, b.window(b.pad(x.value, 1, (size - 1) // 2, size // 2), 1, size))
    energy = (neighbours * neighbours).reduce("sum", -1, keepdims=False)
    base = energy * (n.real("alpha", 1e-4) / size) + n.real("bias", 1.0)
    return (x * base.apply("pow", -n.real("beta", 0.75))).to(n[0].dtype).value


@converter("LpNormalization")
def lp_normalization(n: NodeContext) -> Value:
    axis, p = n.integer("axis", -1), n.integer("p", 2)
    n.expect(p in (1, 2), f"p must be 1 or 2, not {p}")
    x = Formula(n.b, n[0]).to(widened(n[0].dtype))
    largest = abs(x).reduce("max", axis)  # scaled by it, the sum neither overflows nor vanishes
    x = x / ((largest > 0) & (largest < math.inf)).choose(largest, 1)
    norm = abs(x).reduce("sum", axis) if p == 1 else (x * x).reduce("sum", axis).apply("sqrt")
    return (x / (norm > 0).choose(norm, 1)).to(n[0].dtype).value
