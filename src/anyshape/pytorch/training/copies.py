"""Edited copies of Dynamo's graphs."""

from __future__ import annotations

import copy
from collections.abc import Callable

from torch import fx

# Without these and the module's `meta`, AOTAutograd takes weights for plain inputs.
_SOURCES = ("_param_name_to_source", "_dynamo_source")


def edited(module: fx.GraphModule, edit: Callable[[fx.Graph], None]) -> fx.GraphModule:
    """`edit` gets a copy of the graph, and one of each region in it."""
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    result.meta = dict(module.meta)
    for new, old in (result, module), *zip(result.graph.nodes, module.graph.nodes, strict=True):
        for name in _SOURCES:
            if hasattr(old, name):
                setattr(new, name, getattr(old, name))
    edit(result.graph)
    result.recompile()
    for name, region in module.named_children():
        if isinstance(region, fx.GraphModule):
            setattr(result, name, edited(region, edit))
    return result
