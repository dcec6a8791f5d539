"""What the models of `ai.onnx.ml` share: rows of features, transforms of scores, and labels."""

from __future__ import annotations

import math

import numpy as np

from anyshape.frontends.layers import functions
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.indexing import position_of_extreme
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Strings
from anyshape.graph import Array, DType, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT64

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # as opset 5 numbers them
ONE_TARGET = "as in onnxruntime, a single target takes no `post_transform` but PROBIT"

_ZERO = 1e-7  # SOFTMAX_ZERO leaves out the scores that are no larger
_WINITZKI = 0.147


def working_type(*dtypes: DType) -> DType:
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def rows_of(n: NodeContext, x: Value, dtype: DType) -> Value:
    n.expect(x.rank in (1, 2), f"the input must have rank 1 or 2, not {x.rank}")
    return n.b.cast(x if x.rank == 2 else n.b.unsqueeze(x, [0]), dtype)


def transform_of(n: NodeContext) -> str:
    return n.choice("post_transform", *TRANSFORMS)


def transformed(scores: Formula, transform: str) -> Formula:
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE":
        return scores
    if transform == "LOGISTIC":
        return logistic(scores)
    if transform == "SOFTMAX":
        return Formula(scores.b, scores.b.softmax(scores.value, [1]))
    peak, counts = scores.reduce("max_number", 1), abs(scores) > _ZERO
    weights = counts.choose((scores - peak).apply("exp"), 0)
    return weights / weights.reduce("sum", 1)


def regressed(n: NodeContext, y: Formula) -> Formula:
    transform = transform_of(n)
    return y if y.value.shape[1] == 1 and transform != "PROBIT" else transformed(y, transform)


def logistic(x: Formula) -> Formula:
    return Formula(x.b, functions.logistic(x.b, x.value))


def _probit(p: Formula) -> Formula:
    """Through Winitzki's approximation of erf's inverse, as in onnxruntime and onnx's reference."""
    x = 2 * p - 1
    log = ((1 - x) * (1 + x)).apply("log")
    middle = 2 / (math.pi * _WINITZKI) + log / 2
    size = (2 * ((middle * middle - log / _WINITZKI).apply("sqrt") - middle)).apply("sqrt")
    return (x < 0).choose(-size, size)


def both_classes(score: Formula, transform: str, is_probability: bool) -> Formula:
    """The scores of two classes from that of the second. ONNX leaves this to onnxruntime."""
    is_margin = transform == "LOGISTIC" or not (is_probability or transform == "PROBIT")
    is_second = Formula(score.b, score.b.constant([False, True]))
    scores = is_second.choose(score, -score if is_margin else 1 - score)
    return scores if transform.startswith("SOFTMAX") else transformed(scores, transform)


def class_labels(n: NodeContext) -> Array:
    if strings := n.texts("classlabels_strings", []):
        return np.array(strings, object)
    numbers = n.integers("classlabels_ints", []) or n.integers("classlabels_int64s", [])
    n.expect(bool(numbers), "it has no class labels")
    return np.array(numbers, INT64)


def best_class(scores: Formula) -> Formula:
    return Formula(scores.b, position_of_extreme(scores.b, "max", scores.value, 1))


def labelled(n: NodeContext, labels: Array, classes: Formula) -> Value | Strings:
    """`classes` has the position of a label in each row."""
    positions = classes.to(INT64).reshape(classes.value.shape[0]).value
    if np.array_equal(labels, np.arange(len(labels))):
        return positions
    return picked(n, labels, positions)


def picked(n: NodeContext, table: Array, positions: Value) -> Value | Strings:
    constant = n.constant(table)
    if isinstance(constant, Strings):
        return Strings(n.b.gather(constant.codes, positions))
    return n.b.gather(constant, positions)
