"""Converters for the feature transforms of `ai.onnx.ml`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anyshape import dims
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import ML, converter
from anyshape.frontends.onnx.scores import rows_of, working_type
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, is_float


def _per_feature(n: NodeContext, name: str, given: Sequence[float], dtype: DType) -> Formula:
    n.expect(n[0].rank > 0, "the input cannot be a scalar")
    if len(given) != 1:
        reason = f"{name} must have one number, or one for each feature"
        n.facts.require(dims.eq(n[0].shape[-1], len(given)), reason)
    return Formula(n.b, n.b.constant(given, dtype))


@converter("Scaler", domain=ML)
def scaler(n: NodeContext) -> Value:
    dtype = working_type(n[0].dtype)
    offset, scale = (_per_feature(n, name, n.reals(name), dtype) for name in ("offset", "scale"))
    return ((Formula(n.b, n[0]).to(dtype) - offset) * scale).to(FLOAT32).value


@converter("Imputer", domain=ML)
def imputer(n: NodeContext) -> Value:
    x = Formula(n.b, n[0])
    fills: Sequence[float]
    if is_float(n[0].dtype):
        fills, missing = n.reals("imputed_value_floats"), n.real("replaced_value_float", 0)
    else:
        fills, missing = n.integers("imputed_value_int64s"), n.integer("replaced_value_int64", 0)
    is_missing = x.apply("ne", x) if math.isnan(missing) else x.apply("eq", missing)
    return is_missing.choose(_per_feature(n, "imputed_value", fills, n[0].dtype), x).value


@converter("Normalizer", domain=ML)
def normalizer(n: NodeContext) -> Value:
    x, norm = Formula(n.b, n[0]).to(working_type(n[0].dtype)), n.choice("norm", "MAX", "L1", "L2")
    n.expect(n[0].rank in (1, 2), f"the input must have rank 1 or 2, not {n[0].rank}")
    if norm == "MAX":
        divisor = x.reduce("max_number", -1)
    else:
        divisor = abs(x).reduce("sum", -1) if norm == "L1" else (x * x).reduce("sum", -1)
        divisor = divisor.apply("sqrt") if norm == "L2" else divisor
    return (x / divisor.apply("eq", 0).choose(1, divisor)).to(FLOAT32).value


@converter("Binarizer", domain=ML, limits="a NaN gives 0; onnxruntime refuses it")
def binarizer(n: NodeContext) -> Value:
    x = Formula(n.b, n[0]).to(n[0].dtype if is_float(n[0].dtype) else FLOAT64)
    return (x > n.real("threshold", 0)).to(n[0].dtype).value


@converter(
    "ArrayFeatureExtractor",
    domain=ML,
    limits="a negative index counts from the end, as in onnx's reference; onnxruntime refuses it",
)
def extractor(n: NodeContext) -> Value:
    n.expect(n[0].rank > 0, "the input cannot be a scalar")
    x = n.b.unsqueeze(n[0], [0]) if n[0].rank == 1 else n[0]
    return n.b.gather(x, n.b.reshape(n[1], (n[1].count,)), -1)


@converter("FeatureVectorizer", domain=ML)
def vectorizer(n: NodeContext) -> Value:
    """Each input is cut, or filled with zeros, to its width."""
    b, widths, pieces = n.b, n.integers("inputdimensions"), []
    n.expect(len(widths) == len(n.inputs), "inputdimensions must have a width for each input")
    n.expect(min(widths, default=0) >= 0, "a width cannot be negative")
    for x, width in zip(n.operands, widths, strict=True):
        x = b.reshape(x, (x.shape[0], dims.product(x.shape[1:]))) if x.rank > 2 else x
        rows = rows_of(n, x, FLOAT32)
        kept = n.facts.simplify(dims.minimum(rows.shape[1], width))
        pieces.append(b.pad(b.slice(rows, 1, 0, kept), 1, 0, width - kept))
    return b.concat(pieces, 1)
