"""Applies torch's own decompositions to the operators that have no lowering."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

from anyshape.frontends.aten.lowering import is_supported
from anyshape.pytorch.capture.corrections import refuse_unfold_backward, traced_as_eager
from anyshape.pytorch.capture.fallbacks import is_random
from anyshape.pytorch.capture.graphs import live_nodes, operator_name

_NOT_DECOMPOSED = frozenset(["as_strided_copy"])


def decompositions(preferred: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """A random operator is left whole, since its decomposition would draw other numbers."""
    return {
        **_usable_by_default(),
        **_usable(preferred or {}),
        torch.ops.aten.unfold_backward.default: refuse_unfold_backward,
    }


@functools.cache
def _usable_by_default() -> dict[Any, Any]:
    return {
        op: function for op, function in _usable(decomposition_table).items() if not is_random(op)
    }


def _usable(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload)
        and not is_supported(operator_name(op))
        and op._schema.name.removeprefix("aten::") not in _NOT_DECOMPOSED
    }


def decomposed(program: ExportedProgram) -> ExportedProgram:
    """Returns the program decomposed and functionalized, if an operator is unsupported.

    Decomposing takes as long as the first trace, so it is skipped otherwise.
    """
    graphs = [m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    names = {operator_name(node.target) for graph in graphs for node in live_nodes(graph)}
    if all(map(is_supported, names)):
        return program
    composites = torch.export.default_decompositions().materialize()
    table = decompositions(composites)
    # Fallbacks run in order, so no token has to order their effects.
    return _remove_effect_tokens(traced_as_eager(lambda: program.run_decompositions(table)))
