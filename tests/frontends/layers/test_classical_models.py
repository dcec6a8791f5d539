"""The compiled operators of ai.onnx.ml."""

import numpy as np
import pytest
from frontends.layers.single_node import (
    between,
    calls,
    check,
    compare,
    fed,
    feed_of,
    floats,
    model_of,
)
from fuzz import oracle
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator

import anyshape

ML = "ai.onnx.ml"
ROWS = calls("n", [1], [37], [0])
MODES = "LEQ LT GTE GT EQ NEQ".split()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("count", [1, 3])
def test_scaler(dtype, count):
    options = {"offset": [0.5, -1.0, 3.0][:count], "scale": [2.0, 0.25, -1.0][:count]}
    check("Scaler", [fed("n", 3, dtype=dtype, make=between(-9, 9))], ROWS, domain=ML, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_one_hot_encoder(dtype):
    operands, options = [fed("n", 2, dtype=dtype, make=between(-3, 9))], {"cats_int64s": [4, 0, -2]}
    check("OneHotEncoder", operands, ROWS, domain=ML, **options)
    strict = anyshape.compile(model_of("OneHotEncoder", operands, domain=ML, zeros=0, **options))
    assert strict(np.array([[4, -2]], dtype))["y0"].tolist() == [[[1, 0, 0], [0, 0, 1]]]
    with pytest.raises(anyshape.InputError, match="one of the categories"):
        strict(np.array([[4, 5]], dtype))


def test_nan_is_no_category():
    model = model_of("OneHotEncoder", [fed("n")], domain=ML, cats_int64s=[0, 1])
    compare(model, [{"x0": floats(np.nan, np.inf, 0.5, 1)}])
    strict = model_of("OneHotEncoder", [fed("n")], domain=ML, cats_int64s=[0, 1], zeros=0)
    with pytest.raises(anyshape.InputError, match="one of the categories"):
        anyshape.compile(strict)(floats(np.nan))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Scaler", {"offset": [0.0, 10.0], "scale": [1.0, 2.0]}),
        ("Imputer", {"imputed_value_floats": [1.0, 2.0]}),
    ],
)
def test_features_are_on_the_last_axis(name, options):
    model = model_of(name, [fed("n", 2, 2)], domain=ML, **options)
    compare(model, [{"x0": np.zeros((3, 2, 2), np.float32)}])


def test_doubles_are_normalized_as_doubles():
    model = model_of("Normalizer", [fed("n", 2, dtype=np.float64)], domain=ML, norm="L2")
    np.testing.assert_allclose(anyshape.compile(model)([[3e30, 4e30]])["y0"], [[0.6, 0.8]], 1e-6)


def one_split(stem, target):
    """Feature 0 gives `target` a vote of 1 up to the threshold, and of 2 above it."""
    nodes = {"tree": [0, 0, 0], "node": [0, 1, 2], "feature": [0, 0, 0]}
    nodes |= {"truenode": [1, 0, 0], "falsenode": [2, 0, 0]}
    votes = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [target] * 2, "weights": [1.0, 2.0]}
    return {
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        **{f"nodes_{name}ids": column for name, column in nodes.items()},
        **{f"{stem}_{name}": column for name, column in votes.items()},
    }


def test_a_double_threshold_is_not_rounded_to_the_input():
    """As a float32, 0.1 is above 0.1."""
    split = one_split("target", 0) | {"nodes_values_as_tensor": from_array(np.array([0.1, 0, 0]))}
    model = anyshape.compile(regressor([fed("n", 1)], n_targets=1, **split))
    assert model(floats([0.1], [0.09]))["y0"].tolist() == [[2], [1]]


def test_a_first_class_without_votes_keeps_its_base_value():
    options = {"nodes_values": [0.5] * 3, "base_values": [1.5, 0.25], "classlabels_int64s": [3, 7]}
    options |= one_split("class", 1)
    model = model_of("TreeEnsembleClassifier", [fed("n", 1)], 2, 20, ML, **options)
    labels, scores = anyshape.compile(model)(floats([0], [1])).values()
    assert (labels.tolist(), scores.tolist()) == ([3, 7], [[1.5, 1.25], [1.5, 2.25]])


def forest(rng, trees, targets):
    """Ragged trees, whose thresholds are values that the features take."""
    nodes, votes = [], []
    for tree in range(trees):
        last, number = 0, 0
        while number <= last:
            if last < 40 and rng.random() < 0.7:
                test = rng.integers(5), f"BRANCH_{rng.choice(MODES)}", float(rng.integers(4))
                nodes.append((tree, number, *test, last + 1, last + 2, rng.integers(2)))
                last += 2
            else:
                nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
                chosen = rng.permutation(targets)[: rng.integers(1, 3)]
                votes += [(tree, number, target, rng.normal()) for target in chosen]
            number += 1
    names = "treeids nodeids featureids modes values truenodeids falsenodeids"
    names += " missing_value_tracks_true"
    return {
        "n_targets": targets,
        **{f"nodes_{k}": np.array(v).tolist() for k, *v in zip(names.split(), *nodes, strict=True)},
        **{
            f"target_{k}": np.array(v).tolist()
            for k, *v in zip(["treeids", "nodeids", "ids", "weights"], *votes, strict=True)
        },
    }


def regressor(operands, **attributes):
    return model_of("TreeEnsembleRegressor", operands, opset=20, domain=ML, **attributes)


@pytest.mark.parametrize(
    ("aggregate", "trees", "targets", "dtype"),
    [
        ("SUM", 30, 1, np.float32),
        ("AVERAGE", 17, 3, np.float64),
        ("MIN", 2, 5, np.float32),
        ("MAX", 1, 2, np.float32),
    ],
)
def test_tree_regressor(aggregate, trees, targets, dtype):
    rng = np.random.default_rng(trees)
    operands = [
        fed("n", 5, dtype=dtype, make=lambda shape, _: rng.choice([0, 1, 2, 3, np.nan], shape))
    ]
    attributes = forest(rng, trees, targets) | {"base_values": rng.normal(size=targets).tolist()}
    model = regressor(operands, aggregate_function=aggregate, **attributes)
    compare(model, [feed_of(operands, sizes) for sizes in ROWS[:2]])


def test_a_sum_of_no_votes_is_the_base_value():
    """As specified. onnxruntime gives 0 there."""
    operands, attributes = [fed("n", 5)], forest(np.random.default_rng(1), 1, 4)
    model = regressor(operands, base_values=[1.0, 2.0, 3.0, 4.0], **attributes)
    feeds = [feed_of(operands, {"n": 9})]
    compare(model, feeds, peer=lambda *_: [ReferenceEvaluator(model).run(None, feeds[0])])


@pytest.mark.parametrize(
    ("name", "number", "message"),
    [
        ("nodes_truenodeids", 0, "a tree has a cycle"),
        ("nodes_falsenodeids", 99, "tree 0 has no node 99"),
        ("nodes_featureids", 5, "must have every feature"),
        ("target_ids", 1, "a target id is out of range"),
    ],
)
def test_a_malformed_tree_is_refused(name, number, message):
    attributes = forest(np.random.default_rng(0), 1, 1)
    attributes[name][0] = number
    with pytest.raises(anyshape.ModelError, match=message):
        anyshape.compile(regressor([fed("n", 5)], **attributes))


def stump(**attributes):
    """Opset 5's ensemble: -1 for a feature in {1, 3}, and 2 for any other."""
    lists = {"nodes_featureids": [0], "nodes_truenodeids": [0], "nodes_falsenodeids": [1]}
    lists |= {"nodes_trueleafs": [1], "nodes_falseleafs": [1], "leaf_targetids": [0, 0]}
    tensors = {
        "nodes_modes": np.array([6], np.uint8),
        "nodes_splits": floats(0),
        "membership_values": floats(3, 1, np.nan),
        "leaf_weights": floats(-1, 2),
    }
    given = lists | {name: from_array(array) for name, array in tensors.items()} | attributes
    return anyshape.compile(model_of("TreeEnsemble", [fed("n", 1)], domain=ML, **given))


def test_opset_5_numbers_its_transforms_as_specified():
    """onnxruntime swaps these two."""
    x, scores = floats([1], [2], [3]), np.array([-1, 2, -1])
    softmax = stump(tree_roots=[0], n_targets=3, post_transform=1)(x)["y0"]
    np.testing.assert_allclose(softmax[:, 0], 1 / (1 + 2 * np.exp(-scores)), 1e-6)
    logistic = stump(tree_roots=[0], n_targets=1, post_transform=2)(x)["y0"]
    np.testing.assert_allclose(logistic[:, 0], 1 / (1 + np.exp(-scores)), 1e-6)


def test_a_root_or_a_child_outside_the_lists_is_refused():
    with pytest.raises(anyshape.ModelError, match="a root is missing"):
        stump(tree_roots=[1], n_targets=1)
    with pytest.raises(anyshape.ModelError, match="a child is out of range"):
        stump(tree_roots=[0], n_targets=1, nodes_falsenodeids=[2])


def test_probit():
    model = {"coefficients": [0.5, 0.25], "intercepts": [0.125], "post_transform": "PROBIT"}
    check(
        "LinearRegressor",
        [fed("n", 2, make=between(0, 1))],
        ROWS,
        domain=ML,
        tolerance=2e-4,
        **model,
    )


@pytest.mark.parametrize("threads", [1, 3])
def test_a_forest_shares_out_any_number_of_rows(threads):
    operands, attributes = [fed("n", 5, make=between(0, 4))], forest(np.random.default_rng(3), 5, 2)
    model = regressor(operands, **attributes)
    compiled = anyshape.compile(model, threads=threads)
    assert compiled(np.empty((0, 5), np.float32))["y0"].shape == (0, 2)
    feeds = [feed_of(operands, {"n": rows}) for rows in (2, 1001, 4097, 13_000)]
    for feed, (want,) in zip(feeds, oracle.answers(model, feeds), strict=True):
        np.testing.assert_allclose(compiled(feed)["y0"], want, 0, 1e-5)


def test_a_forest_of_one_leaf():
    names = "treeids nodeids featureids truenodeids falsenodeids"
    lists = {f"nodes_{name}": [0] for name in names.split()} | {"nodes_values": [0.0]}
    lists |= {f"target_{name}ids": [0] for name in ("tree", "node", "")} | {"target_weights": [2.0]}
    model = regressor([fed("n", 5)], n_targets=1, nodes_modes=["LEAF"], **lists)
    assert anyshape.compile(model)(np.ones((2, 5), np.float32))["y0"].tolist() == [[2], [2]]
