"""Follows the views of a functional graph back to the tensors that they share memory with."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx


def is_view(node: fx.Node) -> bool:
    target: Any = node.target
    if target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    is_operator = isinstance(target, torch._ops.OpOverload)
    return is_operator and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def view_chain(node: fx.Node, end: fx.Node | None = None) -> list[fx.Node]:
    """The node's base, or else `end`, and then the views that lead from it to the node."""
    chain = [node]
    while chain[0] is not end and is_view(chain[0]):
        chain.insert(0, chain[0].all_input_nodes[0])
    return chain
