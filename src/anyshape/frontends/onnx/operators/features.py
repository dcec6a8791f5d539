"""Converters for the feature transforms of `ai.onnx.ml`."""

from __future__ import annotations

from anyshape.dims import eq, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import ML, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64


@converter("Scaler", domain=ML)
def scaler(n: NodeContext) -> Value:
    x = Formula(n.b, n[0]).to(FLOAT64 if n[0].dtype == FLOAT64 else FLOAT32)
    n.expect(n[0].rank > 0, "the input cannot be a scalar")
    axis = min(n[0].rank - 1, 1)

    def per_feature(name: str) -> Formula:
        numbers = Formula(n.b, n.b.constant(n.reals(name), x.value.dtype))
        if numbers.value.count != 1:
            reason = f"{name} must have one number, or one for each feature"
            n.facts.require(eq(n[0].shape[axis], numbers.value.count), reason)
        return numbers.reshape(numbers.value.count, *[1] * (n[0].rank - 1 - axis))

    return ((x - per_feature("offset")) * per_feature("scale")).to(FLOAT32).value


@converter("OneHotEncoder", domain=ML, limits="categories cannot be strings")
def one_hot_encoder(n: NodeContext) -> Value:
    if n.has("cats_strings"):
        n.unsupported("a category that is a string")
    b, categories = n.b, n.integers("cats_int64s")
    x = Formula(b, b.unsqueeze(n[0], [-1])).to(INT64)
    if (beyond := max(map(abs, categories), default=0) + 1) < 2**31:  # twice the lanes
        x = x.clip(-beyond, beyond).to(INT32)
    matches = x.apply("eq", b.constant(categories, x.value.dtype))
    if not n.flag("zeros", True):
        are_known = matches.reduce("max", -1).reduce("min", *range(n[0].rank))
        n.facts.require(
            le(1, b.item(are_known.value)), "each element must be one of the categories"
        )
    return matches.to(FLOAT32).value
