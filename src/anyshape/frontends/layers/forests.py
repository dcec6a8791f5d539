"""Lays decision trees out for the `Forest` primitive.

Features become integer keys in the same order, with NaN as the largest. Keys wrap around, so NaN
also comes just before the smallest. Every comparison, wherever it sends missing values, then asks
whether a key is in one range.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from anyshape.dims import lt
from anyshape.graph import Array, DType, Value
from anyshape.graph.dtypes import INT32, INT64
from anyshape.loops.functions import FUNCTIONS, REDUCTIONS, identity_of
from anyshape.loops.row_kernels import CHILD, FEATURE, LOW, SPAN
from anyshape.primitives import GraphBuilder
from anyshape.primitives.base import expect
from anyshape.primitives.forest import Forest

MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")  # as ONNX numbers them
_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, MEMBER = range(len(MODES))
_MOST_DENSE_TARGETS = 16  # up to here, a vote for every target costs no more than one for one
_LEAST_USED = 0.25  # of the features; if fewer are, they are gathered


class Trees(NamedTuple):
    """A reference to a node is the position of a branch, or the complement of a leaf's."""

    roots: Array
    children: Array  # [branches, 2]: where a test that holds leads, and one that fails
    features: Array
    modes: Array
    thresholds: Array
    holds_if_missing: Array
    members: Mapping[int, Array]  # for each branch of that mode


class Votes(NamedTuple):
    leaves: Array
    targets: Array
    weights: Array
    leaf_count: int
    target_count: int


def forest(b: GraphBuilder, x: Value, trees: Trees, votes: Votes, kind: str) -> Value:
    """For each row of floats and each target, the sum, min or max of the votes that it gets."""
    used, columns = np.unique(trees.features, return_inverse=True)
    if not used.size:
        x = b.full((x.shape[0], 1), 0, x.dtype)
    else:
        expect(used[0] >= 0, b.facts, "a feature is out of range")
        b.facts.require(lt(int(used[-1]), x.shape[1]), "the input must have every feature")
        if len(used) < _LEAST_USED * used[-1]:
            x, trees = b.gather(x, b.constant(used), 1), trees._replace(features=columns)
        else:
            x = b.slice(x, 1, 0, int(used[-1]) + 1)
    keys = b.sort_keys(x)
    branches = _branches(b, trees, x.dtype)
    weights, firsts, vote_of_leaf = _vote_table(votes, kind, x.dtype)
    nodes, depth = _laid_out(b, trees.roots, branches, vote_of_leaf)
    expect(len(nodes) < 2**31, b.facts, "the trees have too many nodes")
    tables = (b.constant(t, is_data=True) for t in (nodes.astype(keys.dtype), weights, firsts))
    return b.emit(Forest(kind, len(trees.roots), depth, votes.target_count), keys, *tables)


def _branches(b: GraphBuilder, trees: Trees, dtype: DType) -> Array:
    """For each branch: its range of keys, its feature, and its children inside and outside it."""

    def keys_of(numbers: Array) -> Array:
        with np.errstate(over="ignore"):
            return b.evaluate(b.sort_keys(b.constant(numbers.astype(dtype)))).astype(INT64)

    missing = 2 ** (8 * dtype.itemsize - 1) - 1
    unused = -missing - 1  # no number has this key
    modes, keys, holds = trees.modes, keys_of(trees.thresholds), trees.holds_if_missing
    is_below, is_above = np.isin(modes, (_LEQ, _LT)), np.isin(modes, (_GTE, _GT))
    low = np.where(is_below, np.where(holds, missing, unused), keys + (modes == _GT))
    high = np.where(is_above, np.where(holds, missing, missing - 1), keys - (modes == _LT))
    is_void = keys == missing  # nothing compares with NaN
    low[is_void] = high[is_void] = np.where(holds & (modes != _NEQ), missing, unused)[is_void]
    children = np.where((modes == _NEQ)[:, None], trees.children[:, ::-1], trees.children)
    branches = np.column_stack([low, high, trees.features, children])

    # A set is searched by further branches. Equality that holds for NaN too is a set of two.
    ends = np.cumsum([0, *map(len, trees.members.values())])
    members = keys_of(np.concatenate([np.empty(0), *trees.members.values()]))
    sets = {branch: members[ends[n] : ends[n + 1]] for n, branch in enumerate(trees.members)}
    sets |= {branch: keys[[branch]] for branch in np.flatnonzero((modes == _EQ) & holds).tolist()}
    added: list[list[int]] = []

    def search(wanted: list[int], feature: int, found: int, otherwise: int) -> list[int]:
        if not (half := len(wanted) // 2):
            return [wanted[0], wanted[0], feature, found, otherwise]
        added.extend(
            [search(part, feature, found, otherwise) for part in (wanted[:half], wanted[half:])]
        )
        last = len(branches) + len(added) - 1
        return [wanted[0], wanted[half - 1], feature, last - 1, last]

    for branch, own in sets.items():
        wanted = sorted({*own.tolist()} - {missing}) + [missing] * bool(holds[branch])
        branches[branch] = search(wanted or [unused], *branches[branch, 2:].tolist())
    return np.concatenate([branches, np.array(added, INT64).reshape(-1, 5)])


def _laid_out(
    b: GraphBuilder, roots: Array, branches: Array, vote_of_leaf: Array
) -> tuple[Array, int]:
    """The nodes level by level, and the number of levels below the roots."""
    children, levels = branches[:, 3:], []
    # Branches may share a child, so a level holds those whose parents are all done.
    parents = np.bincount(children[children >= 0], minlength=len(branches))
    level = np.flatnonzero(parents == 0)
    while level.size:
        levels.append(level)
        reached, times = np.unique(children[level][children[level] >= 0], return_counts=True)
        parents[reached] -= times
        level = reached[parents[reached] == 0]
    expect(not parents.any(), b.facts, "a tree has a cycle")
    order = np.concatenate([np.empty(0, INT64), *levels])
    first_child = np.empty_like(order)
    first_child[order] = len(roots) + 2 * np.arange(len(order))
    references = np.concatenate([roots, children[order].ravel()])
    nodes, is_leaf = np.zeros((len(references), 4), INT64), references < 0
    nodes[is_leaf, LOW], nodes[is_leaf, SPAN] = vote_of_leaf[~references[is_leaf]], -1
    nodes[is_leaf, CHILD] = np.flatnonzero(is_leaf)
    own = references[~is_leaf]
    low, high, feature = branches[own, :3].T
    for column, values in {
        LOW: low,
        SPAN: high - low,
        FEATURE: feature,
        CHILD: first_child[own],
    }.items():
        nodes[~is_leaf, column] = values
    return nodes, len(levels)


def _vote_table(votes: Votes, kind: str, dtype: DType) -> tuple[Array, Array, Array]:
    """The weights and the first target of each distinct vote, and the vote of each leaf."""
    neutral = identity_of(kind, dtype)
    counts = votes.weights != neutral
    leaves, targets, weights = (column[counts] for column in votes[:3])
    firsts, width = np.zeros(votes.leaf_count, INT32), votes.target_count
    if width > _MOST_DENSE_TARGETS and len(np.unique(leaves)) == len(leaves):
        firsts[leaves], targets, width = targets, np.zeros_like(targets), 1
    table = np.full((votes.leaf_count, width), neutral, dtype)
    FUNCTIONS[REDUCTIONS[kind]].on_arrays.at(table, (leaves, targets), weights.astype(dtype))  # type: ignore[attr-defined]
    if width == 1:
        return table, firsts, np.arange(len(table))
    # The leaves of a grown forest are pure, so that a few votes serve them all.
    rows = table.view(f"V{table.strides[0]}").ravel()
    _, kept, vote_of_leaf = np.unique(rows, return_index=True, return_inverse=True)
    return table[kept], firsts[kept], vote_of_leaf
