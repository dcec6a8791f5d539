"""Converters for the linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anyshape.dims import Size, eq
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx import scores as scoring
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import ML, Entry, converter
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.regions import Turn

# libsvm's numbers for probabilities: the least of a pair, and when its iteration stops.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


def _matrix(n: NodeContext, name: str, rows: int) -> Array:
    numbers = np.array(n.reals(name), FLOAT32)
    n.expect(rows > 0 and numbers.size % rows == 0, f"{name} cannot be cut into {rows} rows")
    return numbers.reshape(rows, numbers.size // rows)


def _features(n: NodeContext, count: int) -> Formula:
    x = scoring.rows_of(n, n[0], FLOAT32)
    n.facts.require(eq(x.shape[1], count), f"the input must have {count} features")
    return Formula(n.b, x)


def _times(x: Formula, matrix: Array) -> Formula:
    return Formula(x.b, x.b.matmul(x.value, x.b.constant(np.ascontiguousarray(matrix), FLOAT32)))


def _vector(n: NodeContext, name: str, count: int) -> Value:
    numbers = n.reals(name)
    n.expect(len(numbers) == count, f"{name} must have {count} numbers, not {len(numbers)}")
    return n.b.constant(numbers, FLOAT32)


def _products(n: NodeContext, count: int) -> Formula:
    weights = _matrix(n, "coefficients", count)
    return _times(_features(n, weights.shape[1]), weights.T)


def _linear(n: NodeContext, count: int) -> Formula:
    products = _products(n, count)
    return products + _vector(n, "intercepts", count) if n.reals("intercepts", []) else products


@converter("LinearRegressor", domain=ML, limits=scoring.ONE_TARGET)
def linear_regressor(n: NodeContext) -> Value:
    return scoring.regressed(n, _linear(n, n.integer("targets", 1))).value


@converter("LinearClassifier", domain=ML)
def linear_classifier(n: NodeContext) -> Sequence[Entry]:
    labels, transform = scoring.class_labels(n), scoring.transform_of(n)
    count = len(n.reals("intercepts", [])) or len(labels)
    scores = _linear(n, count)
    if (count, len(labels)) == (1, 2):
        both = scoring.both_classes(scores, transform, is_probability=True)
        return scoring.labelled(n, labels, scores > 0), both.value
    n.expect(count == len(labels), "each class needs a label and an intercept")
    best = scoring.labelled(n, labels, scoring.best_class(scores))
    return best, scoring.transformed(scores, transform).value


def _kernel(n: NodeContext, count: int) -> Formula:
    """The kernel of each row with each of `count` support vectors."""
    vectors = _matrix(n, "support_vectors", count).T
    x, kind = (
        _features(n, len(vectors)),
        n.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
    )
    parameters = n.reals("kernel_params", []) or [0, 0, 0]
    n.expect(len(parameters) == 3, "kernel_params must be gamma, coef0 and the degree")
    gamma, shift, degree = parameters
    if kind == "RBF":  # through a product, the distance of near points would be lost in rounding
        gaps = x.reshape(*x.value.shape, 1) - n.b.constant(np.ascontiguousarray(vectors))
        return ((gaps * gaps).reduce("sum", 1, keepdims=False) * -gamma).apply("exp")
    if kind == "LINEAR":
        return _times(x, vectors)
    inner = _times(x, vectors) * gamma + shift
    if kind == "SIGMOID":
        return inner.apply("tanh")
    return Formula(n.b, n.call("Pow", inner.value, n.b.constant(degree, FLOAT32)))


@converter("SVMRegressor", domain=ML, limits="as in onnxruntime, it takes no `post_transform`")
def svm_regressor(n: NodeContext) -> Value:
    if count := n.integer("n_supports", 0):
        y = _times(_kernel(n, count), _matrix(n, "coefficients", count))
    else:
        y = _products(n, 1)
    y += n.reals("rho")[0]
    return ((y > 0).to(FLOAT32) * 2 - 1 if n.flag("one_class") else y).value


@converter("SVMClassifier", domain=ML)
def svm_classifier(n: NodeContext) -> Sequence[Entry]:
    """Each pair of classes has a decision, and the class that wins the most pairs is the label."""
    labels, transform = scoring.class_labels(n), scoring.transform_of(n)
    classes, counts = len(labels), n.integers("vectors_per_class", [])
    if not any(counts):
        scores = _products(n, classes) + n.reals("rho")[0]
        best = scoring.labelled(n, labels, scoring.best_class(scores))
        return best, scoring.transformed(scores, transform).value
    n.expect(len(counts) == classes > 1, "there must be classes, and a count of vectors for each")
    n.expect(min(counts) >= 0, "a count of vectors cannot be negative")
    first, second = np.triu_indices(classes, 1)
    owners, given = np.repeat(np.arange(classes), counts), _matrix(n, "coefficients", classes - 1)
    n.expect(given.shape[1] == len(owners), "each vector needs a coefficient for each other class")
    weights = (owners == first[:, None]) * given[second - 1]
    weights += (owners == second[:, None]) * given[first]
    decisions = _times(_kernel(n, len(owners)), weights.T) + _vector(n, "rho", len(first))
    gains = np.eye(classes)[first] - np.eye(classes)[second]
    wins = _times((decisions > 0).to(FLOAT32), gains) + n.b.cast(n.b.iota(classes), FLOAT32)
    best = scoring.labelled(n, labels, scoring.best_class(wins))
    if n.reals("prob_a", []):
        slope, shift = (_vector(n, name, len(first)) for name in ("prob_a", "prob_b"))
        decisions = _coupled(scoring.logistic(-(decisions * slope + shift)), classes)
    elif classes == 2:
        return best, scoring.both_classes(decisions, transform, transform != "NONE").value
    return best, scoring.transformed(decisions, transform).value


def _coupled(pairs: Formula, classes: int) -> Formula:
    """The probability of each class from that of the first of each pair, as libsvm estimates it.

    It descends on `p Q p` one class at a time, and stops each row so early that the steps matter.
    """
    b, rows = pairs.b, pairs.value.shape[0]
    first, second = np.triu_indices(classes, 1)
    places, is_own = np.zeros((classes, classes), np.int64), b.constant(np.eye(classes, dtype=bool))
    places[first, second] = places[second, first] = np.arange(len(first))
    pairs = pairs.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    spread = Formula(b, b.gather(pairs.value, b.constant(places), 1))
    is_first = Formula(b, b.constant(np.tri(classes, dtype=bool).T))
    losing = Formula(b, is_own).choose(0, is_first.choose(1 - spread, spread))
    q = Formula(b, is_own).choose((losing * losing).reduce("sum", 2), (spread - 1) * spread).value

    def sweep(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        p = Formula(r, states[0])
        qp = (p.reshape(rows, 1, classes) * q).reduce("sum", 2, keepdims=False)
        pqp = (p * qp).reduce("sum", 1)
        is_active = abs(qp - pqp).reduce("max", 1) >= _TOLERANCE / classes
        moved = build_loop(r, classes, [p.value, qp.value, pqp.value], step)[0]
        return is_active.reduce("max", 0).value, [is_active.choose(moved, p).value], []

    def step(r: GraphBuilder, i: Size, states: list[Value]) -> Turn:
        p, qp, pqp = (Formula(r, state) for state in states)
        row = Formula(r, q).slice(1, i).reshape(rows, classes)
        change = (pqp - qp.slice(1, i)) / row.slice(1, i)
        total = 1 + change
        p = Formula(r, r.iota(classes)).apply("eq", i).choose(p + change, p) / total
        pqp = (pqp + change * (change * row.slice(1, i) + 2 * qp.slice(1, i))) / total / total
        return r.constant(True), [p.value, ((qp + change * row) / total).value, pqp.value], []

    even = b.full((rows, classes), 1 / classes, FLOAT32)
    return Formula(b, build_loop(b, _MOST_SWEEPS, [even], sweep)[0])
