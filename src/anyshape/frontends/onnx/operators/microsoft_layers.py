"""Converters for the fused norms, activations and matmuls that onnxruntime's optimisers write."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape.dims import le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.functions import logistic
from anyshape.frontends.layers.norms import normalize_rows
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.operators.convolution import conv
from anyshape.frontends.onnx.operators.matmul import gemm
from anyshape.frontends.onnx.registry import MICROSOFT, Results, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, INT32, widened

# The activations of FusedConv and FusedGemm, and the attributes that their parameters fill.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Identity", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _normalized(
    n: NodeContext, x: Value, axes: Sequence[int], scale: Value, shift: Value | None, epsilon: float
) -> tuple[Value, Value, Value]:
    """Returns the result, the mean and the inverse deviation. A simplified norm's mean is 0."""
    b, centres = n.b, "Simplified" not in n.op_type
    y, mean, inverse = normalize_rows(b, x, axes, n.real("epsilon", epsilon), centres)
    y = b.mul(y, b.cast(scale, y.dtype))
    y = b.add(y, b.cast(shift, y.dtype)) if shift else y
    mean = mean or b.full(inverse.shape, 0, FLOAT32)
    return b.cast(y, scale.dtype), b.cast(mean, FLOAT32), b.cast(inverse, FLOAT32)


@converter("SimplifiedLayerNormalization")  # onnxruntime puts it in the standard domain
def simplified_layer_normalization(n: NodeContext) -> Results:
    axes = range(n.b.axis(n.integer("axis", -1), n[0].rank), n[0].rank)
    y, _, inverse = _normalized(n, n[0], axes, n[1], None, 1e-5)
    return y, inverse


@converter("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(n: NodeContext) -> Results:
    b = n.b
    shift, bias = (None, n.optional(3)) if "Simplified" in n.op_type else map(n.optional, (3, 4))
    x = b.add(_with_bias(n, n[0], bias), b.broadcast_to(n[1], n[0].shape))
    return *_normalized(n, x, [-1], n[2], shift, 1e-12), x


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(n: NodeContext) -> Results:
    b, ids, segments, mask, places = n.b, n[0], n.optional(1), n.optional(7), n.optional(8)
    n.expect(ids.rank == 2, f"input_ids must have rank 2, not {ids.rank}")
    batch, length = ids.shape
    if places is None:
        n.facts.require(le(length, n[3].shape[0]), "each position needs an embedding")
    x = b.add(b.gather(n[2], ids), b.gather(n[3], places or b.iota(length)))
    if segments is not None:
        x = b.add(x, b.gather(n[4], segments))
    lengths = b.full([batch], 0, INT32)
    if mask is not None:
        lengths = b.reduce("sum", b.cast(b.apply("eq", mask, 1), INT32), [1], keepdims=False)
    return _normalized(n, x, [-1], n[5], n[6], 1e-12)[0], lengths, x


def _with_bias(n: NodeContext, x: Value, bias: Value | None) -> Value:
    if bias is None:
        return x
    b, sums = n.b, n.unrounded(x)
    n.expect(bias.dtype == x.dtype, f"the bias must be {x.dtype}, not {bias.dtype}")
    return n.rounded(b.add(sums, b.broadcast_to(b.cast(bias, sums.dtype), x.shape)), x.dtype)


@converter("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def gelu(n: NodeContext) -> Value:
    approximate = "tanh" if n.op_type == "FastGelu" else "none"
    return n.call("Gelu", _with_bias(n, n[0], n.optional(1)), approximate=approximate)


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(n: NodeContext) -> Value:
    x = Formula(n.b, n[0]).to(widened(n[0].dtype))
    return (x * logistic(n.b, (x * n.real("alpha", 1.702)).value)).to(n[0].dtype).value


@converter("FusedMatMul", domain=MICROSOFT)
def fused_matmul(n: NodeContext) -> Value:
    b, operands = n.b, []
    for x, side in ((n[0], "A"), (n[1], "B")):
        x = b.moveaxis(x, 0, -2) if n.flag(f"transBatch{side}") else x
        operands.append(b.moveaxis(x, -1, -2) if n.flag(f"trans{side}") and x.rank > 1 else x)
    y, alpha = b.matmul(operands[0], operands[1], widens=True), n.real("alpha", 1.0)
    return n.rounded(y if alpha == 1 else b.mul(y, alpha), n[0].dtype)


def _activated(n: NodeContext, x: Value, parameters: Sequence[float]) -> Value:
    name = n.text("activation", "Identity")
    if name == "Clip":
        n.expect(len(parameters) == 2, "Clip needs two parameters")
        return Formula(n.b, x).clip(parameters[0], parameters[1]).value
    if name not in _ACTIVATIONS:
        n.unsupported(f"the activation '{name}'")
    return n.call(name, x, **dict(zip(_ACTIVATIONS[name], parameters, strict=False)))


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(n: NodeContext) -> Value:
    return _activated(n, _with_bias(n, conv(n), n.optional(3)), n.reals("activation_params", []))


@converter("FusedGemm", domain=MICROSOFT)
def fused_gemm(n: NodeContext) -> Value:
    names = [f"activation_{name}" for name in ("alpha", "beta", "gamma")]
    return _activated(n, gemm(n), [n.real(name) for name in names if n.has(name)])
