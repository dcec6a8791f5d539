"""The operators of ai.onnx.ml: forests, linear models, support vectors and feature transforms."""

import numpy as np
from onnx import helper, numpy_helper

from fuzz.sketch import require
from fuzz.steps import step
from fuzz.tensors import FLOAT32, FLOAT64, INT32, INT64, count, is_fixed

_MODES = "LEQ LT GTE GT EQ NEQ MEMBER".split()
_SPECIAL = [np.nan, np.inf, -np.inf, -0.0]


def ml(g, op_type, *operands, results=1, **attributes):
    listed = {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    names = [x.name for x in operands], [g.name("t") for _ in range(results)]
    return g.evaluate(helper.make_node(op_type, *names, domain="ai.onnx.ml", **listed))


def eighths(g, *shape):
    """Their sums are exact, so ties between classes fall alike in every engine."""
    return g.draw(shape, FLOAT32)


def table(g, x, dtypes=(FLOAT32,), specials=False):
    """Exact rows of a fixed number of features: `x` if it is such, or else a new input."""
    is_table = x.rank == 2 and is_fixed(x.shape[1]) and 0 < x.shape[1][0] <= 200
    if is_table and x.exact and x.is_ordinary and x.dtype in dtypes and count(x.shape).all():
        return x, x.shape[1][0]
    width = g.fixed_dim(options=(1, 2, 3, 5, 17, 40))
    rows = tuple(max(size, 1) for size in g.free_dim((width, (8,) * len(width))))
    dtype = g.pick(*dtypes)
    values = [g.draw((size, width[0]), dtype) for size in rows]
    for value in values if specials and dtype.kind == "f" else ():
        np.putmask(
            value, g.numbers.random(value.shape) < 0.2, g.numbers.choice(_SPECIAL, 7).tolist()
        )
    return g.fed(values), width[0]


def labels(g, classes, name):
    return {name: g.pick(np.arange(classes), g.numbers.permutation(50)[:classes] - 9)}


def grown(g, width, modes):
    """Branches as (tree, feature, mode, threshold, missing, child, child), and each leaf's tree.

    A child is a branch's number, or the complement of a leaf's. Roots come first in their trees.
    """
    branches, leaves, roots = [], [], []
    features = g.pick(range(width), range(width), [width - 1])
    depth, modes = g.pick(1, 3, 6, 14), g.pick(modes, modes, modes[:1], [g.pick(*modes)])

    def grow(tree, level):
        if level and (level >= depth or g.chance(0.1 + level / 20)):
            leaves.append(tree)
            return -len(leaves)
        branches.append(None)
        own, threshold = len(branches) - 1, float(eighths(g))
        threshold = g.pick(*_SPECIAL) if g.chance(0.05) else threshold
        test = g.pick(*features), g.pick(*modes), threshold, g.pick(0, 1)
        branches[own] = (tree, *test, grow(tree, level + 1), grow(tree, level + 1))
        return own

    for tree in range(g.pick(1, 2, 3, 7, 12, 13, 29)):
        roots.append(grow(tree, 0))
    return list(zip(*branches, strict=True)), leaves, roots


def listed_trees(g, width, stem, voted):
    """The attributes of the ensembles before opset 5. `voted()` gives the targets of a leaf."""
    (trees, features, modes, splits, missing, *sides), leaves, _ = grown(g, width, _MODES[:-1])
    blank, owners = [0] * len(leaves), np.array([*trees, *leaves])
    order = np.argsort(owners, kind="stable")
    ids = np.empty_like(order)
    ids[order] = np.arange(len(order)) - owners[order].searchsorted(owners[order])
    true, false = ([ids[x if x >= 0 else len(trees) + ~x] for x in side] for side in sides)
    nodes = {
        "treeids": owners,
        "nodeids": ids,
        "featureids": [*features, *blank],
        "modes": [*(f"BRANCH_{mode}" for mode in modes), *["LEAF"] * len(leaves)],
        "values": [*splits, *blank],
        "missing_value_tracks_true": [*missing, *blank],
        "truenodeids": [*true, *blank],
        "falsenodeids": [*false, *blank],
    }
    votes = [(tree, ids[len(trees) + n], k) for n, tree in enumerate(leaves) for k in voted()]
    columns = zip(["treeids", "nodeids", "ids"], np.array(votes).T, strict=True)
    return {
        **{f"nodes_{name}": np.array(column)[order] for name, column in nodes.items()},
        **{f"{stem}_{name}": column for name, column in columns},
        f"{stem}_weights": eighths(g, len(votes)),
    }


def transform(g):
    return g.pick("NONE", "NONE", "LOGISTIC", "SOFTMAX")


def scaled(results, scale):
    for y in results:
        y.scale = np.maximum(y.scale, scale)
    return results


@step(2)
def tree_regressor(g, x):
    require(g.opset < 21)
    x, width = table(g, x, (FLOAT32, FLOAT32, FLOAT64), specials=True)
    targets, aggregate = g.pick(1, 1, 2, 5, 16, 35), g.pick("SUM", "SUM", "AVERAGE", "MIN", "MAX")
    each = g.pick(1, min(2, targets), targets)
    trees = listed_trees(g, width, "target", lambda: g.random.sample(range(targets), each))
    if each == targets and g.chance(0.5):
        trees["base_values"] = eighths(g, targets)
    options = {"aggregate_function": aggregate, "post_transform": transform(g)}
    return ml(g, "TreeEnsembleRegressor", x, n_targets=targets, **options, **trees)


@step(2)
def tree_classifier(g, x):
    require(g.opset < 21)
    x, width = table(g, x, (FLOAT32, FLOAT32, FLOAT64, INT64, INT32), specials=True)
    classes, post = g.pick(2, 2, 3, 7, 20), transform(g)
    is_single = g.chance(0.5)

    def voted():
        return (
            [0] if classes == 2 else [g.random.randrange(classes)] if is_single else range(classes)
        )

    trees = listed_trees(g, width, "class", voted)
    if post != "LOGISTIC" and g.chance(0.4):
        trees["class_weights"] = (abs(trees["class_weights"]) * 8 + 1) // 4 / 8
    require(post != "LOGISTIC" or trees["class_weights"].min() < 0)
    if is_single or g.chance(0.5):
        trees["base_values"] = eighths(g, classes if classes > 2 else 1)
    trees |= labels(g, classes, "classlabels_int64s")
    return ml(g, "TreeEnsembleClassifier", x, results=2, post_transform=post, **trees)


@step(3)
def tree_ensemble(g, x):
    require(g.opset >= 21)
    x, width = table(g, x, (FLOAT32, FLOAT64), specials=True)
    (_, features, modes, splits, missing, *sides), leaves, roots = grown(g, width, _MODES)
    targets, sides = g.pick(1, 3, 20), np.array(sides)
    sets = [[*np.unique(eighths(g, g.pick(1, 2, 9))), np.nan] for mode in modes if mode == "MEMBER"]
    tensors = {"nodes_splits": splits, "leaf_weights": eighths(g, len(leaves))}
    tensors |= {"membership_values": np.concatenate(sets)} if sets else {}
    children = {
        f"nodes_{side}{kind}": column
        for side, own in zip(("true", "false"), sides, strict=True)
        for kind, column in (("nodeids", np.where(own < 0, ~own, own)), ("leafs", (own < 0) * 1))
    }
    return ml(
        g,
        "TreeEnsemble",
        x,
        n_targets=targets,
        tree_roots=roots,
        aggregate_function=g.pick(0, 1, 2, 3),
        nodes_featureids=features,
        nodes_missing_value_tracks_true=missing,
        nodes_modes=numpy_helper.from_array(np.array([*map(_MODES.index, modes)], np.uint8)),
        leaf_targetids=g.numbers.integers(targets, size=len(leaves)),
        **{name: numpy_helper.from_array(np.array(v, x.dtype)) for name, v in tensors.items()},
        **children,
    )


def small_table(g, x, dtypes=(FLOAT32,)):
    """One whose products with eighths are exact."""
    x, width = table(g, x, dtypes)
    require(all((abs(value) <= 16).all() and (value * 8 % 1 == 0).all() for value in x.values))
    return x, width


@step()
def linear_model(g, x):
    x, width = small_table(g, x, (FLOAT32, FLOAT32, FLOAT64, INT64))
    rows, post = g.pick(1, 2, 3, 17), g.pick(transform(g), "SOFTMAX_ZERO")
    model = {"coefficients": eighths(g, rows * width) / 8, "intercepts": eighths(g, rows)}
    if g.chance(0.5):
        return ml(g, "LinearRegressor", x, targets=rows, post_transform=post, **model)
    model |= labels(g, max(rows, 2), "classlabels_ints")
    return ml(g, "LinearClassifier", x, results=2, post_transform=post, **model)


@step(1.5)
def support_vectors(g, x):
    """Only the linear kernel is exact, so only its labels must agree."""
    x, width = small_table(g, x)
    classes, kernel = g.pick(2, 3, 6), g.pick("LINEAR", "LINEAR", "POLY", "RBF", "SIGMOID")
    counts = g.numbers.integers(1, 8, classes)
    total, pairs = int(counts.sum()), classes * (classes - 1) // 2
    model = {
        "support_vectors": eighths(g, total * width) / 4,
        "kernel_type": kernel,
        "kernel_params": [0.25 / width, 0.5, g.pick(2.0, 3.0)],
    }
    if g.chance(0.3):
        model |= {"coefficients": eighths(g, total), "rho": eighths(g, 1), "n_supports": total}
        is_one_class = kernel == "LINEAR" and g.pick(0, 1)
        return scaled(ml(g, "SVMRegressor", x, one_class=int(is_one_class), **model), total)
    model |= {"coefficients": eighths(g, total * (classes - 1)), "rho": eighths(g, pairs)}
    model |= labels(g, classes, "classlabels_ints") | {"post_transform": transform(g)}
    if g.chance(0.5):
        model |= {"prob_a": eighths(g, pairs) / 4, "prob_b": eighths(g, pairs)}
    label, scores = ml(g, "SVMClassifier", x, results=2, vectors_per_class=counts, **model)
    # A row may stop its search for probabilities one sweep apart, which is within libsvm's 0.005.
    scaled([scores], 500 if "prob_a" in model else total)
    return [scores, label] if kernel == "LINEAR" else [scores]


@step(2)
def feature_transform(g, x):
    name = g.pick("Scaler", "Imputer", "Normalizer", "Binarizer", "Extractor", "Vectorizer")
    x, width = table(g, x, (FLOAT32, FLOAT32, FLOAT64, INT64), specials=name == "Imputer")
    size = g.pick(1, width)
    if name == "Scaler":
        return ml(g, name, x, offset=eighths(g, size), scale=eighths(g, size))
    if name == "Imputer" and x.is_float:
        fills, missing = eighths(g, size), g.pick(np.nan, 0.0, 0.5)
        return ml(g, name, x, imputed_value_floats=fills, replaced_value_float=missing)
    if name == "Imputer":
        return ml(g, name, x, imputed_value_int64s=g.draw(size, INT64), replaced_value_int64=1)
    if name == "Normalizer":
        return ml(g, name, x, norm=g.pick("MAX", "L1", "L2"))
    if name == "Binarizer":
        return ml(g, name, x, threshold=float(eighths(g)))
    if name == "Extractor":
        return ml(g, "ArrayFeatureExtractor", x, g.constant(g.numbers.integers(width, size=3)))
    widths = [g.pick(1, width, width + 2) for _ in range(2)]
    return ml(g, "FeatureVectorizer", x, g.operand(x.shape, x.dtype), inputdimensions=widths)


@step()
def encoder(g, x):
    require(x.exact and x.dtype in (FLOAT32, INT64) and x.rank < 5)
    seen = np.concatenate([value.ravel()[:20] for value in x.values])
    far = np.array(g.pick([], [-(2**40), 2**62], [np.nan] if x.is_float else [1000]), x.dtype)
    keys = np.unique(np.concatenate([seen[::2], g.draw(g.pick(1, 30), x.dtype), far]))
    keys = g.numbers.permutation(keys)
    if not x.is_float and g.chance(0.3):
        return ml(g, "OneHotEncoder", x, cats_int64s=keys[:9])
    kinds, dtype = {FLOAT32: "floats", INT64: "int64s"}, g.pick(FLOAT32, INT64)
    lists = {f"keys_{kinds[x.dtype]}": keys, f"values_{kinds[dtype]}": g.draw(len(keys), dtype)}
    return ml(g, "LabelEncoder", x, **lists)
