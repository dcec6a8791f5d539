"""Splits a joint graph into a forward and a backward one, by a minimum cut.

Saving a value costs its elements, and computing a cheap one again costs a fraction of them. torch's
own cut prices what Inductor fuses: it would save gathered rows, and views in place of weights.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any
from unittest import mock

import networkx
import torch
from torch import fx
from torch._functorch import config, partitioners
from torch.utils.checkpoint import CheckpointPolicy

from anyshape.pytorch.capture.fallbacks import is_random
from anyshape.pytorch.capture.graphs import operator_name
from anyshape.pytorch.capture.layouts import hint
from anyshape.pytorch.capture.views import is_view

_FREE = frozenset(
    "clone full empty empty_permuted empty_strided zeros ones scalar_tensor arange prims::iota "
    "fill lift_fresh_copy".split()
)
_CHEAP = frozenset(
    "index index_select gather embedding cat _to_copy copy masked_fill where constant_pad_nd "
    "native_layer_norm dropout_scales".split()
)
_RECOMPUTATIONS_PER_SAVE = 12
_UNKNOWN_SIZE = 4096  # stands for one that depends on data
_SOURCE, _SINK = "source", "sink"
_MUST_SAVE = CheckpointPolicy.MUST_SAVE


@dataclass(frozen=True)
class Partition:
    forward: fx.GraphModule
    backward: fx.GraphModule
    first_saved: int  # among the forward graph's results
    shared: Set[str]  # the saved arguments and results that eager mode saves too, by name


def partition(
    joint: fx.GraphModule, inputs: Sequence[Any], written: Sequence[fx.Node], **options: Any
) -> Partition:
    count = options["num_fwd_outputs"]
    results: Any = joint.graph.output_node().args[0]
    shared: set[str] = set()
    for node in joint.graph.nodes:  # or both graphs would draw
        if _draws(node):
            is_backward = node.meta.get("partitioner_tag") == "is_backward"
            node.meta["partitioner_tag"] = f"must_be_in_{'backward' if is_backward else 'forward'}"
            node.meta.pop("recompute", None)

    def choose(graph: fx.Graph, info: Any, **_: Any) -> list[fx.Node]:
        # The caller may write to any other, as in eager mode, so the backward pass needs a copy.
        returned = (x for x in results[:count] if isinstance(x, fx.Node) and not is_view(x))
        visible = {*info.inputs, *returned}.difference(written)
        free = {x for x in visible if _is_saved_by_eager(x, info)}
        saved = _cut(graph, info, free)
        shared.update(x.name for x in saved if x in free)
        return saved

    # torch would take two calls of an operator that it does not know for one.
    with (
        config.patch(cse=False),
        mock.patch.object(partitioners, "choose_saved_values_set", choose),
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(
            joint, inputs, **options
        )
    return Partition(forward, backward, count, shared)


def _is_saved_by_eager(node: fx.Node, info: Any) -> bool:
    return any(
        _is_saved_by_eager(user, info)
        if is_view(user)
        else user.op != "output" and not info.is_required_fw(user) and not _is_number(user)
        for user in node.users
    )


def _cut(graph: fx.Graph, info: Any, free: Set[fx.Node]) -> list[fx.Node]:
    """The sink's side has a node's "in" if the backward pass computes it, "out" if it has it."""
    flow: Any = networkx.DiGraph()
    flow.add_nodes_from([_SOURCE, _SINK])
    gradients = graph.output_node().all_input_nodes
    for node in graph.nodes:
        if node.op == "output" or _needs_tangents(node, info):
            continue
        computed, present = (node, "in"), (node, "out")
        flow.add_edge(_SOURCE, computed, capacity=_cost_to_repeat(node, info))
        flow.add_edge(computed, present, capacity=0 if node in free else _cost_to_save(node))
        for user in node.users:
            flow.add_edge(present, _SINK if _needs_tangents(user, info) else (user, "in"))
        if node in gradients and node in info.required_bw_nodes:
            flow.add_edge(present, _SINK)
    # Of equal cuts, this is the one nearest to the sink.
    _, (_, behind) = networkx.minimum_cut(flow, _SOURCE, _SINK)
    return [x for x in graph.nodes if (x, "out") in behind and (x, "in") not in behind]


def _needs_tangents(node: fx.Node, info: Any) -> bool:
    return node in info.tangents_closure and node.op != "output"


def _draws(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and is_random(node.target)


def _is_number(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _elements(node: fx.Node) -> int:
    traced = node.meta.get("val")
    tensors = traced if isinstance(traced, list | tuple) else [traced]
    return sum(
        math.prod(_UNKNOWN_SIZE if (n := hint(size)) is None else n for size in x.shape)
        for x in tensors
        if torch.is_tensor(x)
    )


def _cost_to_save(node: fx.Node) -> float:
    traced = node.meta.get("val")
    if isinstance(traced, torch.SymInt):
        return 1
    if not torch.is_tensor(traced) or node.op == "get_attr":
        return 2**60  # only where nothing else can be done
    # A view is a second copy, and a checkpoint asks to do without.
    factor = (2 if is_view(node) else 1) * (2**12 if partitioners.must_recompute(node) else 1)
    return (_elements(node) + 64) * _RECOMPUTATIONS_PER_SAVE * factor


def _cost_to_repeat(node: fx.Node, info: Any) -> float:
    target: Any = node.target
    if node.op == "placeholder":
        return math.inf
    if node.op == "get_attr" or target is operator.getitem or is_view(node):
        return 0
    if _draws(node):
        return math.inf
    if not info.is_required_fw(node) or partitioners.must_recompute(node):
        return 0
    if "unbacked_bindings" in node.meta or node.meta.get("recompute") == _MUST_SAVE:
        return math.inf
    name = operator_name(target).partition(".")[0]
    if _is_number(node) or name in _FREE:
        return 0
    is_pointwise = getattr(target, "namespace", "") == "aten" and torch.Tag.pointwise in target.tags
    return _elements(node) if is_pointwise or name in _CHEAP else math.inf
