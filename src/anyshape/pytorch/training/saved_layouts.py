"""Saves images channels-last, as convolutions compute them. Only the backward graph reads them."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import fx

from anyshape.pytorch.capture.layouts import hint, inverse, memory_order
from anyshape.pytorch.training.partition import Partition

aten = torch.ops.aten


def save_channels_last(made: Partition) -> None:
    forward, backward = made.forward.graph, made.backward.graph
    convolutions = forward.find_nodes(op="call_function", target=aten.convolution.default)
    images = {_kind(x) for node in convolutions for x in (node, node.all_input_nodes[0])}
    arguments = {node.name: node for node in backward.find_nodes(op="placeholder")}
    output = forward.output_node()
    results = list(cast(Any, output.args[0]))
    for place, node in list(enumerate(results))[made.first_saved :]:
        if node.name in made.shared or _kind(node) not in images:
            continue
        given, traced = arguments[node.name], node.meta["val"]
        with traced.fake_mode:
            moved = traced.new_empty(traced.movedim(1, -1).shape).movedim(-1, 1)
        with forward.inserting_before(output):
            results[place] = _like(forward, node, moved)
        with backward.inserting_before(next(n for n in backward.nodes if n.op != "placeholder")):
            users, restored = list(given.users), _like(backward, given, traced)
        for user in users:
            user.replace_input_with(given, restored)
        given.meta = given.meta | {"val": moved}
    output.args = (tuple(results),)
    made.forward.recompile()
    made.backward.recompile()


def _kind(node: fx.Node) -> tuple[int, int | None] | None:
    x = node.meta.get("val")
    return (x.ndim, hint(x.shape[1])) if isinstance(x, torch.Tensor) and x.ndim > 2 else None


def _like(graph: fx.Graph, x: fx.Node, layout: torch.Tensor) -> fx.Node:
    """A copy in the memory order of `layout`. Native code has no layouts, and makes none."""
    order = memory_order(layout)
    node, traced = x, x.meta["val"].permute(order)
    for target, args, kwargs, value in (
        (aten.permute.default, (order,), {}, traced),
        (aten.clone.default, (), {"memory_format": torch.contiguous_format}, layout.permute(order)),
        (aten.permute.default, (inverse(order),), {}, layout),
    ):
        node = graph.call_function(target, (node, *args), dict(kwargs))
        node.meta["val"] = value
    return node
