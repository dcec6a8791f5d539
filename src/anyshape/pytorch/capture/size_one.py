"""Lets one trace serve sizes of 1 as well as larger ones, where that is sound.

torch normally takes every symbolic size to be at least 2. In its *size-oblivious* mode a size may
be 1: a branch in Python gets its guard, and an operator takes the path that is meant to hold for
any size, without one. That path does not hold where a size of 1 changes a rank, a stride that is
read, or which tensors share memory. A graph with any of these is traced again in the normal mode.
Where data decides such a rank, only a graph break gives the size a guard.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._guards import TracingContext
from torch.fx.experimental import _config, symbolic_shapes
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo

from anyshape.pytorch.capture.aliasing import copy_matters, name_of, reads_layout, tensors_of
from anyshape.pytorch.capture.layouts import hint


class SizeOneMattersError(Exception):
    pass


@contextlib.contextmanager
def included() -> Iterator[None]:
    with (
        _config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        mock.patch.object(symbolic_shapes, "_guard_or", _decide),
    ):
        yield


def _decide(condition: Any, default: bool, oblivious: Any = symbolic_shapes._guard_or) -> bool:
    """An equation that holds in the example gets a guard, or the trace might not fit even that."""
    node = condition.node if isinstance(condition, torch.SymBool) else None
    if node and node.hint == (not default) and node.expr.has(sympy.Ne if default else sympy.Eq):
        return bool(condition)
    return bool(oblivious(condition, default))


def check_graph(module: fx.GraphModule, may_break: bool) -> None:
    """Takes a graph as Dynamo gives it to a backend. May raise `SizeOneMattersError`."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes]
    if may_break and any(hint(size) is None for n in nodes for size in _squeezed_symbols(n)):
        raise SizeOneMattersError
    if not _config.backed_size_oblivious:
        return
    if any(map(_reads_rank_or_layout, nodes)) or copy_matters(nodes):
        raise SizeOneMattersError
    # The symbols are positive in SymPy, so a branch on a size of 0 has had no guard.
    environment: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    for symbol in environment.var_to_sources:
        if symbol.is_positive and symbol.is_integer:
            environment.constrain_symbol_range(symbol, 1, int_oo)


def _reads_rank_or_layout(node: fx.Node) -> bool:
    return reads_layout(node) or any(hint(size) != 1 for size in _squeezed_symbols(node))


def _squeezed_symbols(node: fx.Node) -> list[torch.SymInt]:
    if not (name := name_of(node)).startswith("squeeze"):
        return []
    (x,) = tensors_of(node.all_input_nodes[0])
    asked = pytree.tree_leaves([node.args[1:], node.kwargs.get("dim", ())])
    is_plain = name == "squeeze" and asked and x.ndim and all(type(a) is int for a in asked)
    sizes = [x.shape[axis] for axis in asked] if is_plain else x.shape
    return [size for size in sizes if isinstance(size, torch.SymInt)]
