"""Converters for Fourier transforms and the mel filter bank."""

from __future__ import annotations

from anyshape import dims
from anyshape.dims import eq, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.fourier import transform
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64


@converter("DFT")
def dft(n: NodeContext) -> Value:
    b, x, length, given = n.b, n[0], n.optional(1), n.optional(2)
    default = n.integer("axis", 1) if n.opset < 20 else -2
    axis = b.axis(default if given is None else n.known_ints(given, "the axis")[0], x.rank)
    n.expect(axis < x.rank - 1, "the last axis holds the parts of complex numbers")
    inverse, onesided = n.flag("inverse"), n.flag("onesided")
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    period = usual if length is None else b.item(length)
    return b.moveaxis(transform(b, b.moveaxis(x, axis, -2), period, inverse, onesided), -2, axis)


@converter("STFT")
def stft(n: NodeContext) -> Value:
    b, x, step, window, length = n.b, n[0], n.b.item(n[1]), n.optional(2), n.optional(3)
    x = b.unsqueeze(x, [2]) if x.rank == 2 else x
    n.expect(x.rank == 3, f"the signal must have rank 3, not {x.rank}")
    size = b.item(length) if length else window.count if window else x.shape[1]
    n.facts.require(le(1, step), "frame_step must be positive")
    n.facts.require(le(1, size), "frame_length must be positive")
    frames = b.moveaxis(b.window(x, 1, size, step), -1, -2)
    if window is not None:
        n.facts.require(eq(window.count, size), "the window must be as long as a frame")
        frames = b.mul(frames, b.reshape(window, (size, 1)))
    return transform(b, frames, size, inverse=False, onesided=n.flag("onesided", True))


@converter("MelWeightMatrix")
def mel_weight_matrix(n: NodeContext) -> Value:
    b, bands, length = n.b, n.b.item(n[0]), n.b.item(n[1])
    for size in (bands, length):
        n.facts.require(le(0, size), "a size cannot be negative")
    rate, lowest, highest = (Formula(b, n[i]).reshape().to(FLOAT64) for i in (2, 3, 4))
    low, high = ((hertz / 700).apply("log1p") for hertz in (lowest, highest))
    mels = Formula(b, b.iota(bands + 2)).to(FLOAT64) * ((high - low) / (bands + 2)) + low
    edges = (700 * mels.apply("expm1") * (length + 1) / rate).apply("floor")
    left, peak, right = (edges.slice(0, start, bands) for start in range(3))
    bins = Formula(b, b.iota(dims.floordiv(length, 2) + 1, 0, 2)).to(FLOAT64)
    slope = (bins < peak).choose((bins - left) / (peak - left), (right - bins) / (right - peak))
    weights = bins.apply("eq", peak).choose(1, slope.max(0))
    return weights.to(n.dtype("output_datatype", FLOAT32)).value
