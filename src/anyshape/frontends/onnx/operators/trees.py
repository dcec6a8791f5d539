"""Converters for the tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from anyshape.frontends.layers.forests import MEMBER, MODES, Trees, Votes, forest
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx import scores as scoring
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import ML, Entry, converter
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32, INT64
from anyshape.loops.functions import identity_of

_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # as opset 5 numbers them
_LEAF = -1
_MODE_NUMBERS = {"LEAF": _LEAF} | {f"BRANCH_{mode}": n for n, mode in enumerate(MODES[:MEMBER])}


@converter(
    "TreeEnsembleRegressor",
    domain=ML,
    limits=f"{scoring.ONE_TARGET}; a sum of no votes is the base value, as specified, where "
    "onnxruntime gives 0",
)
def regress(n: NodeContext) -> Value:
    trees, votes = _listed_trees(n, "target", n.integer("n_targets"))
    aggregate = n.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    y = _aggregated(n, trees, votes, aggregate, _base(n, votes.target_count))
    return scoring.regressed(n, y).to(FLOAT32).value


@converter(
    "TreeEnsembleClassifier",
    domain=ML,
    limits="if leaves vote for two or more classes, or for the only one, the label is that of the "
    "highest score, as specified; onnxruntime passes over classes that got no vote, and for two "
    "tests the sign of the second; if they vote only for the first of two, LOGISTIC, PROBIT and "
    "two base values work as in onnx's reference, and not as in onnxruntime",
)
def classify(n: NodeContext) -> Sequence[Entry]:
    labels, transform = scoring.class_labels(n), scoring.transform_of(n)
    trees, votes = _listed_trees(n, "class", len(labels))
    base, voted = _base(n, len(labels)), np.unique(votes.targets).tolist()
    if len(labels) != 2 or len(voted) != 1 or (voted == [1] and len(base) == 2):
        scores = _aggregated(n, trees, votes, "SUM", base)
        best, scores = scoring.best_class(scores), scoring.transformed(scores, transform)
        return scoring.labelled(n, labels, best), scores.to(FLOAT32).value
    # Whichever class the votes name, their sum is the score of the second.
    votes = votes._replace(targets=np.zeros_like(votes.targets), target_count=1)
    score = _aggregated(n, trees, votes, "SUM", base[:1])
    is_probability = transform != "LOGISTIC" and bool((votes.weights >= 0).all())
    if voted == [0]:
        scores = scoring.both_classes(score, transform, is_probability)
    else:
        scores = scoring.transformed(Formula(n.b, n.b.pad(score.value, 1, 1, 0)), transform)
    best = score > (0.5 if is_probability else 0)
    return scoring.labelled(n, labels, best), scores.to(FLOAT32).value


@converter(
    "TreeEnsemble",
    domain=ML,
    since=5,
    limits="`post_transform` is as specified; onnxruntime swaps SOFTMAX and LOGISTIC, "
    "and applies neither to a single target",
)
def ensemble(n: NodeContext) -> Value:
    names = "featureids truenodeids falsenodeids trueleafs falseleafs".split()
    features, *sides = _columns(n, *(f"nodes_{name}" for name in names))
    modes, splits = (n.tensor(f"nodes_{name}").ravel() for name in ("modes", "splits"))
    n.expect(len(modes) == len(splits) == len(features), "each node needs a mode and a split")
    n.expect(bool(np.isin(modes, range(len(MODES))).all()), "a mode is unknown")
    roots, targets = (
        np.array(n.integers(name), INT64) for name in ("tree_roots", "leaf_targetids")
    )
    positions, are_leaves = np.column_stack(sides[:2]), np.column_stack(sides[2:]) != 0
    n.expect(roots.size > 0 and _are_below(roots, len(features)), "a root is missing")
    for chosen, count in ((are_leaves, len(targets)), (~are_leaves, len(features))):
        n.expect(_are_below(positions[chosen], count), "a child is out of range")
    children, holds = np.where(are_leaves, ~positions, positions), _tracks(n, len(features))
    trees = Trees(roots, children, features, modes, splits, holds, _members(n, modes))
    weights = n.tensor("leaf_weights").ravel()
    votes = _votes(
        n, np.arange(len(targets)), targets, weights, len(targets), n.integer("n_targets")
    )
    aggregate = _numbered(n, "aggregate_function", _AGGREGATES, "SUM")
    y = _aggregated(n, trees, votes, aggregate, np.empty(0))
    transform = _numbered(n, "post_transform", scoring.TRANSFORMS, "NONE")
    return scoring.transformed(y, transform).to(n[0].dtype).value


def _numbered(n: NodeContext, name: str, options: Sequence[str], default: str) -> str:
    number = n.integer(name, options.index(default))
    n.expect(0 <= number < len(options), f"{name} cannot be {number}")
    return options[number]


def _members(n: NodeContext, modes: Array) -> dict[int, Array]:
    if not (branches := np.flatnonzero(modes == MEMBER).tolist()):
        return {}
    values = n.tensor("membership_values").ravel()
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)  # a NaN ends each
    n.expect(len(sets) >= len(branches), "each test of membership needs a set")
    return dict(zip(branches, sets, strict=False))


def _aggregated(n: NodeContext, trees: Trees, votes: Votes, aggregate: str, base: Array) -> Formula:
    dtype = scoring.working_type(n[0].dtype, trees.thresholds.dtype)
    kind = "sum" if aggregate in ("SUM", "AVERAGE") else aggregate.lower()
    y = Formula(n.b, forest(n.b, scoring.rows_of(n, n[0], dtype), trees, votes, kind))
    y = y / len(trees.roots) if aggregate == "AVERAGE" else y
    if base.size:
        y += n.b.constant(base, dtype)
    if kind != "sum":  # as in onnxruntime, a target that got no vote is 0
        y = y.apply("eq", identity_of(kind, dtype)).choose(0, y)
    return y


def _reals(n: NodeContext, name: str) -> Array:
    if n.has(f"{name}_as_tensor"):
        return n.tensor(f"{name}_as_tensor").ravel()
    return np.array(n.reals(name, []), FLOAT32)


def _base(n: NodeContext, count: int) -> Array:
    base = _reals(n, "base_values")
    n.expect(len(base) in (0, 1, count), f"there are {len(base)} base values for {count} scores")
    return base


def _columns(n: NodeContext, *names: str) -> list[Array]:
    columns = [np.array(n.integers(name), INT64) for name in names]
    n.expect(len(set(map(len, columns))) == 1, f"{', '.join(names)} must have one length")
    return columns


def _are_below(positions: Array, count: int) -> bool:
    return bool(((positions >= 0) & (positions < count)).all())


def _tracks(n: NodeContext, count: int) -> Array:
    tracks = np.array(n.integers("nodes_missing_value_tracks_true", []), bool)
    n.expect(len(tracks) in (0, count), "each node or none must say where missing values go")
    return tracks if len(tracks) else np.zeros(count, bool)


def _votes(
    n: NodeContext, leaves: Array, targets: Array, weights: Array, leaf_count: int, count: int
) -> Votes:
    n.expect(len(weights) == len(targets), "each target id needs a weight")
    n.expect(count > 0 and _are_below(targets, count), "a target id is out of range")
    is_cast = leaves >= 0  # a branch's vote never counts
    return Votes(leaves[is_cast], targets[is_cast], weights[is_cast], leaf_count, count)


def _listed_trees(n: NodeContext, stem: str, count: int) -> tuple[Trees, Votes]:
    """Before opset 5, branches and leaves are in one list, and known by their tree and their id."""
    names = (f"nodes_{name}ids" for name in ("tree", "node", "feature", "truenode", "falsenode"))
    trees, numbers, features, *sides = _columns(n, *names)
    spelled, thresholds = n.texts("nodes_modes"), _reals(n, "nodes_values")
    n.expect(len(spelled) == len(trees) > 0, "there must be nodes, and a mode for each")
    n.expect(len(thresholds) == len(trees), "each node needs a value")
    n.expect(_MODE_NUMBERS.keys() >= set(spelled), f"a mode must be one of {list(_MODE_NUMBERS)}")
    modes = np.array([_MODE_NUMBERS[mode] for mode in spelled])
    is_branch = modes != _LEAF
    references = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))
    find = _finder(n, trees, numbers)
    children = [references[find(trees[is_branch], side[is_branch])] for side in sides]
    roots = references[np.sort(np.unique(trees, return_index=True)[1])]
    holds = _tracks(n, len(trees))
    tests = features[is_branch], modes[is_branch], thresholds[is_branch], holds[is_branch]
    *voters, targets = _columns(n, *(f"{stem}_{name}ids" for name in ("tree", "node", "")))
    leaves, weights = ~references[find(*voters)], _reals(n, f"{stem}_weights")
    votes = _votes(n, leaves, targets, weights, int((~is_branch).sum()), count)
    return Trees(roots, np.column_stack(children), *tests, {}), votes


def _finder(n: NodeContext, trees: Array, numbers: Array) -> Callable[[Array, Array], Array]:
    """Returns a function from the trees and ids of nodes to their positions in the list."""
    known_trees, known_numbers = np.unique(trees), np.unique(numbers)

    def keys_of(tree: Array, number: Array) -> Array:
        return known_trees.searchsorted(tree) * len(known_numbers) + known_numbers.searchsorted(
            number
        )

    keys, positions = np.unique(keys_of(trees, numbers), return_index=True)
    n.expect(len(keys) == len(trees), "two nodes of a tree have one id")

    def find(tree: Array, number: Array) -> Array:
        found: Array = positions.take(keys.searchsorted(keys_of(tree, number)), mode="clip")
        for wrong in np.flatnonzero((trees[found] != tree) | (numbers[found] != number))[:1]:
            n.expect(False, f"tree {tree[wrong]} has no node {number[wrong]}")
        return found

    return find
