"""Finds where a graph from Dynamo depends on strides, or on whether a result is a view."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch.utils import _pytree as pytree

from anyshape.pytorch.capture.layouts import storage_of

_READS_LAYOUT = ("stride", "storage_offset", "is_contiguous", "dim_order", "resize", "set_")


def name_of(node: fx.Node) -> str:
    if not node.op.startswith("call_"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(node.meta.get("example_value")) if torch.is_tensor(x)]


def reads_layout(node: fx.Node) -> bool:
    return any(word in name_of(node) for word in _READS_LAYOUT)


@functools.cache
def _may_return_a_view(name: str) -> bool:
    overloads = torch._C._jit_get_schemas_for_operator(f"aten::{name}") if name else ()
    aliases = (result.alias_info for schema in overloads for result in schema.returns)
    return any(alias and not alias.is_write for alias in aliases)


def _copies(nodes: Iterable[fx.Node]) -> Iterator[tuple[int, int]]:
    """The storages before and after each operator that copies, but with other strides might not."""
    for node in nodes:
        if _may_return_a_view(name_of(node)) and node.all_input_nodes:
            for x, y in zip(
                tensors_of(node.all_input_nodes[0])[:1], tensors_of(node), strict=False
            ):
                if x.dtype == y.dtype and storage_of(x) != storage_of(y):
                    yield storage_of(x), storage_of(y)


def written_storages(nodes: Iterable[fx.Node]) -> set[int]:
    return {storage_of(x) for node in nodes for x in tensors_of(node) if x._version}


def copy_matters(nodes: list[fx.Node]) -> bool:
    """Whether a write could tell a copy, such as `reshape` makes, from a view."""
    groups: dict[int, set[int]] = {}  # the storages that might be one
    for pair in _copies(nodes):
        joined = set[int]().union(*(groups.get(storage, {storage}) for storage in pair))
        groups.update(dict.fromkeys(joined, joined))
    written = written_storages(nodes)
    exposed = {
        storage_of(x)
        for node in nodes
        if node.op == "placeholder" or any(user.op == "output" for user in node.users)
        for x in tensors_of(node)
    }
    return any(group & written or len(group & exposed) > 1 for group in groups.values())


def check_written_gaps(module: fx.GraphModule) -> None:
    """Functionalization makes a written input dense, and so turns its later copies into views."""
    nodes = list(module.graph.nodes)
    inputs = [x for node in nodes if node.op == "placeholder" for x in tensors_of(node)]
    written = written_storages(nodes)
    gapped = {
        storage_of(x)
        for x in inputs
        if storage_of(x) in written and not is_non_overlapping_and_dense_or_false(x)
    }
    if any(source in gapped for source, _ in _copies(nodes)) and copy_matters(nodes):
        raise NotImplementedError("it copies an input that has gaps and is written")
