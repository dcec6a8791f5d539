"""The converter for TreeEnsembleRegressor. Each step takes every row one level down every tree."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anyshape.dims import Size, lt
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.reference import run_reference
from anyshape.frontends.onnx.registry import ML, converter
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT64
from anyshape.loops.functions import FUNCTIONS, REDUCTIONS, identity_of
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.regions import Turn

# How a feature may compare with a threshold, as bits; and the outcomes that fail each test.
_BELOW, _EQUAL, _ABOVE, _MISSING = 1, 2, 4, 8
_FAILING = {
    "LEAF": 0,
    "BRANCH_LEQ": _ABOVE | _MISSING,
    "BRANCH_LT": _EQUAL | _ABOVE | _MISSING,
    "BRANCH_GTE": _BELOW | _MISSING,
    "BRANCH_GT": _BELOW | _EQUAL | _MISSING,
    "BRANCH_EQ": _BELOW | _ABOVE | _MISSING,
    "BRANCH_NEQ": _EQUAL,
}
_FEATURE_SHIFT, _CHILD_SHIFT = 4, 32
_MOST_FEATURES = 1 << _CHILD_SHIFT - _FEATURE_SHIFT


class _Forest(NamedTuple):
    """Slots, of which the first are the roots. A branch's two children have neighbouring slots."""

    nodes: Array  # the node in each slot
    codes: Array  # the slot of its first child, or a leaf's own; its feature; what fails its test
    trees: int
    depth: int


@converter(
    "TreeEnsembleRegressor",
    domain=ML,
    limits="with a `post_transform` it is a fallback; a sum of no votes is the base value, "
    "as specified, where onnxruntime gives 0",
)
def regress(n: NodeContext) -> Value | Sequence[Value | None]:
    if n.text("post_transform", "NONE") != "NONE":
        return run_reference(n)
    b, dtype = n.b, FLOAT64 if n[0].dtype == FLOAT64 else FLOAT32
    n.expect(n[0].rank in (1, 2), f"the input must have rank 1 or 2, not {n[0].rank}")
    x = b.cast(n[0] if n[0].rank == 2 else b.unsqueeze(n[0], [0]), dtype)
    forest, thresholds = _forest(n, x.shape[1]), _reals(n, "nodes_values").astype(dtype)
    n.expect(thresholds.size == len(n.integers("nodes_nodeids")), "each node needs a value")
    aggregate = n.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    kind = "sum" if aggregate in ("SUM", "AVERAGE") else aggregate.lower()
    votes = b.constant(_votes(n, kind)[forest.nodes], dtype)
    y = Formula(b, b.gather(votes, _leaves(b, x, forest, thresholds[forest.nodes])))
    y = y.reduce(kind, 1, keepdims=False)
    y = y / forest.trees if aggregate == "AVERAGE" else y
    if (base := _reals(n, "base_values")).size:
        y += b.constant(base, dtype)
    if kind != "sum":  # as in onnxruntime, a target that got no vote is 0
        y = y.apply("eq", identity_of(kind, dtype)).choose(0, y)
    return y.to(FLOAT32).value


def _leaves(b: GraphBuilder, x: Value, forest: _Forest, thresholds: Array) -> Value:
    """The slot in which each row ends up in each tree."""

    def descend(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        code, limit = (Formula(r, r.gather(r.constant(table), states[0])) for table in tables)
        features = code.apply("shift_right", _FEATURE_SHIFT).apply("bit_and", _MOST_FEATURES - 1)
        seen = Formula(r, r.gather(x, features.value, 1, batch_dims=1))
        otherwise = (seen > limit).choose(_ABOVE, seen.apply("eq", limit).choose(_EQUAL, _MISSING))
        fails = code.apply("bit_and", (seen < limit).choose(_BELOW, otherwise)).min(1)
        return r.constant(True), [(code.apply("shift_right", _CHILD_SHIFT) + fails).value], []

    tables = forest.codes, thresholds
    roots = b.broadcast_to(b.iota(forest.trees), (x.shape[0], forest.trees))
    return build_loop(b, forest.depth, [roots], descend)[0] if forest.depth else roots


def _reals(n: NodeContext, name: str) -> Array:
    is_tensor = n.has(f"{name}_as_tensor")
    return np.ravel(n.tensor(f"{name}_as_tensor") if is_tensor else n.reals(name, []))


def _columns(n: NodeContext, *names: str) -> list[Array]:
    columns = [np.array(n.integers(name), INT64) for name in names]
    n.expect(len(set(map(len, columns))) == 1, f"{', '.join(names)} must have one length")
    return columns


def _find(n: NodeContext, trees: Array, numbers: Array) -> Array:
    """The positions of nodes in the lists of attributes."""
    known = zip(n.integers("nodes_treeids"), n.integers("nodes_nodeids"), strict=True)
    positions = {key: position for position, key in enumerate(known)}
    found = np.array([positions.get(key, -1) for key in zip(trees, numbers, strict=True)], INT64)
    if (missing := np.flatnonzero(found < 0)).size:
        n.expect(False, f"tree {trees[missing[0]]} has no node {numbers[missing[0]]}")
    return found


def _forest(n: NodeContext, width: Size) -> _Forest:
    names = (f"nodes_{name}ids" for name in ("tree", "node", "feature", "truenode", "falsenode"))
    trees, _, features, *sides = _columns(n, *names)
    modes, tracks = n.texts("nodes_modes"), n.integers("nodes_missing_value_tracks_true", [])
    n.expect(len(modes) == len(trees) > 0, "there must be nodes, and a mode for each")
    n.expect(len(tracks) in (0, len(trees)), "each node or none must say where missing values go")
    n.expect(_FAILING.keys() >= set(modes), f"a mode must be one of {list(_FAILING)}")
    failing = np.array([_FAILING[mode] for mode in modes])
    is_branch = failing != 0
    failing[np.flatnonzero(tracks)] &= ~_MISSING
    features = features * is_branch
    n.expect(0 <= features.min() <= features.max() < _MOST_FEATURES, "a feature is out of range")
    if is_branch.any():
        n.facts.require(lt(int(features.max()), width), "the input must have every feature")

    children = np.stack([_find(n, trees[is_branch], side[is_branch]) for side in sides], 1)
    roots = np.sort(np.unique(trees, return_index=True)[1])
    nodes, ranks = np.concatenate([roots, children.ravel()]), np.cumsum(is_branch) - 1
    following = np.where(is_branch[nodes], len(roots) + 2 * ranks[nodes], np.arange(len(nodes)))
    codes = following << _CHILD_SHIFT | features[nodes] << _FEATURE_SHIFT | failing[nodes]

    # Nodes may share a child, so a level holds those whose parents are all done.
    parents, depth = np.bincount(children.ravel(), minlength=len(trees)), 0
    level = np.flatnonzero(parents == 0)
    while (reached := children[ranks[level[is_branch[level]]]].ravel()).size:
        np.subtract.at(parents, reached, 1)
        level, depth = np.unique(reached[parents[reached] == 0]), depth + 1
    n.expect(not parents.any(), "a tree has a cycle")
    return _Forest(nodes, codes, len(roots), depth)


def _votes(n: NodeContext, kind: str) -> Array:
    """What each node gives each target."""
    trees, numbers, targets = _columns(n, "target_treeids", "target_nodeids", "target_ids")
    weights, count = _reals(n, "target_weights"), n.integer("n_targets")
    n.expect(len(weights) == len(targets), "each target id needs a weight")
    n.expect(count > 0 and all((targets >= 0) & (targets < count)), "a target id is out of range")
    votes = np.full((len(n.integers("nodes_nodeids")), count), identity_of(kind, FLOAT64), FLOAT64)
    FUNCTIONS[REDUCTIONS[kind]].on_arrays.at(votes, (_find(n, trees, numbers), targets), weights)  # type: ignore[attr-defined]
    return votes
