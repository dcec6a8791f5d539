"""Layer, RMS, batch and group normalisation. Half precision is computed in float32."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Size
from anyshape.frontends.layers.formula import Formula
from anyshape.graph import Value
from anyshape.graph.dtypes import widened
from anyshape.primitives import GraphBuilder


def normalize_rows(
    b: GraphBuilder, x: Value, axes: Sequence[int], epsilon: float, centres: bool
) -> tuple[Value, Value | None, Value]:
    """A layer norm if it `centres`, else an RMS norm.

    Returns the result, the mean and the inverse deviation.
    """
    centred, mean = b.cast(x, widened(x.dtype)), None
    if centres:
        mean = b.mean(centred, axes)
        centred = b.sub(centred, mean)
    variance = b.mean(b.mul(centred, centred), axes)
    inverse = b.div(1, b.apply("sqrt", b.add(variance, epsilon)))
    return b.mul(centred, inverse), mean, inverse


def inverse_deviation(variance: Formula, epsilon: float) -> Formula:
    return 1 / (variance + epsilon).apply("sqrt")


def normalize_by_statistics(
    x: Formula, scale: Formula, bias: Formula, mean: Formula, variance: Formula, epsilon: float
) -> Formula:
    """A batch norm in inference: one multiplication and one addition for each element."""
    factor = scale * inverse_deviation(variance, epsilon)
    return x * factor + (bias - mean * factor)


def normalize_groups(
    b: GraphBuilder, tensor: Value, groups: Size, affine: Sequence[Value], epsilon: float
) -> Value:
    """Reduces each channel, then each group. The tensor keeps its shape, so any layout is fast.

    `affine` is a scale and a bias, for each channel or for each group.
    """
    x = Formula(b, tensor).to(widened(tensor.dtype))
    batch, channels, *lengths = tensor.shape
    ones = [1] * len(lengths)

    def spread(values: Value) -> Formula:
        """Expands `[rows, count, 1]` to `[rows, channels, 1...]`."""
        rows, count, _ = values.shape
        copies = b.broadcast_to(values, (rows, count, dims.floordiv(channels, count)))
        return Formula(b, copies).reshape(rows, channels, *ones)

    def group_mean(per_channel: Formula) -> Formula:
        grouped = per_channel.reshape(batch, groups, dims.floordiv(channels, groups))
        return spread(b.mean(grouped.value, [2]))

    # One kernel finds both moments of a channel, so its second pass is in the cache.
    rows, shape = x.reshape(batch, channels, dims.product(lengths)), (batch, channels, *ones)
    centres = Formula(b, b.mean(rows.value, [2]))
    variances = Formula(b, b.mean(((rows - centres) * (rows - centres)).value, [2])).stored()
    means, variances = centres.reshape(*shape), variances.reshape(*shape)
    mean = group_mean(means).stored()
    variance = group_mean(variances + (means - mean) * (means - mean))
    scale, bias = (spread(b.reshape(b.cast(p, x.value.dtype), (1, p.count, 1))) for p in affine)
    factor = scale * inverse_deviation(variance, epsilon)
    return ((x - mean) * factor.stored() + bias.stored()).to(tensor.dtype).value
