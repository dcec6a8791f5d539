"""The `skip_padding` option on a graph from Dynamo, whose results are still the module's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from anyshape.errors import ModelError
from anyshape.passes.padding import option


def zero_padding(module: fx.GraphModule, names: Sequence[str | None], mask: str) -> None:
    """Edits `module`, whose inputs have `names`."""
    reason: Any = module.compile_subgraph_reason
    if reason.graph_break:
        raise ModelError(f"skip_padding needs a module that is one graph: {reason.reason}")
    if mask not in names:
        raise option.not_an_input(mask, list(filter(None, names)))
    graph, output = module.graph, module.graph.output_node()
    inputs = graph.find_nodes(op="placeholder")
    given = inputs[names.index(mask)]
    shape = given.meta["example_value"].shape
    if len(shape) != 2:
        raise option.not_a_mask(mask, len(shape))
    tensors = [node.meta["example_value"] for node, name in zip(inputs, names, strict=True) if name]
    sizes = [_partners(shape, tensors, axis, mask) for axis in (0, 1)]
    padded = {
        node: y.ndim
        for node in output.all_input_nodes
        if torch.is_tensor(y := node.meta.get("example_value"))
        and y.ndim >= option.least_rank(not has_free_symbols(shape[1]))
        and all(_expression(y.shape[axis]) in sizes[axis] for axis in (0, 1))
    }
    if not padded:
        raise option.no_padded_output(mask)
    with graph.inserting_before(output):
        for node, rank in padded.items():
            zeroed = graph.call_function(_zeroed, (node, given, rank))
            zeroed.meta = dict(node.meta)
            output.replace_input_with(node, zeroed)
    module.recompile()


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _partners(shape: torch.Size, tensors: Sequence[torch.Tensor], axis: int, mask: str) -> set[Any]:
    """The sizes that are the mask's. A module that only indexes its mask never equates them."""

    def example(size: Any) -> Any:
        return size.node.hint if isinstance(size, torch.SymInt) else size

    own, others = shape[axis], [x.shape[axis] for x in tensors if x.ndim > 1]
    found = {_expression(size) for size in others if example(size) == example(own)}
    if axis and len(found) > 2:
        raise ModelError(
            f"skip_padding cannot tell which input {mask!r} belongs to: "
            "give example inputs whose lengths differ"
        )
    return found


def _zeroed(y: torch.Tensor, mask: torch.Tensor, rank: int) -> torch.Tensor:
    return y.masked_fill((mask == 0)[(..., *[None] * (rank - 2))], 0)
