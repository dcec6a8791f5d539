"""Applies torch's own decompositions to the operators that have no lowering."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.export import ExportedProgram

from anyshape.frontends.aten.lowering import is_supported
from anyshape.pytorch.capture.graphs import live_nodes, operator_name


def decompositions(preferred: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    """A random operator is left as it is, so that the error names what the user wrote."""
    table = {**decomposition_table, **core_aten_decompositions(), **(preferred or {})}
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload)
        and not is_supported(operator_name(op))
        and (op in (preferred or {}) or torch.Tag.nondeterministic_seeded not in op.tags)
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
    result: ExportedProgram = program.run_decompositions(decompositions(composites))
    return result
