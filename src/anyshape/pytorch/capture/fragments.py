"""Captures the FX graphs of `torch.compile`. torch checks their guards; arguments are flat."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.program import VERSION, Program
from anyshape.pytorch.capture.dimensions import Dimensions
from anyshape.pytorch.capture.graphs import GraphWriter, memory_order
from anyshape.pytorch.capture.structure import NUMBERS

# Builds one result from the outputs that are not yet consumed.
_Result = Callable[[Iterator[torch.Tensor]], Any]


@dataclass(frozen=True)
class Fragment:
    program: Program
    weights: dict[str, torch.Tensor]
    places: list[int]  # the positions of the arguments that are the program's inputs
    returned: list[_Result]

    def results(self, outputs: Sequence[torch.Tensor]) -> list[Any]:
        remaining = iter(outputs)
        return [result(remaining) for result in self.returned]


def capture_fragment(module: fx.GraphModule, constants: Mapping[int, torch.Tensor]) -> Fragment:
    """`constants` are arguments, by position, to compile in."""
    weights: dict[str, torch.Tensor] = {}
    writer, dimensions, places = GraphWriter(module, weights), Dimensions(), []
    axes: dict[Any, tuple[fx.Node, int]] = {}
    placeholders = list(enumerate(module.graph.find_nodes(op="placeholder")))
    # Tensors first, so that an integer which is one of their sizes is known to be.
    for place, node in sorted(
        placeholders, key=lambda p: not torch.is_tensor(p[1].meta.get("val"))
    ):
        traced = node.meta.get("val")
        if place in constants:
            writer.weight(node, node.name, constants[place])
        elif not isinstance(traced, torch.Tensor | torch.SymInt):
            if node.users and not isinstance(traced, int | float):
                raise UnsupportedError(f"an input of type {type(traced).__name__} is not supported")
            writer.alias(node, writer.encode(traced))
        elif isinstance(traced, torch.SymInt) and traced.node.expr.is_number:
            writer.alias(node, int(traced))
        elif isinstance(traced, torch.SymInt) and traced.node.expr in axes:
            owner, axis = axes[traced.node.expr]
            writer.alias(node, writer.add("sym_size.int", [writer.encode(owner), axis], [None]))
        elif node.users or torch.is_tensor(traced):
            places.append(place)
            dimensions.declare(node.name, traced)
            writer.parameter(node, is_number=not torch.is_tensor(traced))
            for axis, size in enumerate(getattr(traced, "shape", ())):
                if isinstance(size, torch.SymInt):
                    axes.setdefault(size.node.expr, (node, axis))
    returned = [_write_result(writer, result) for result in writer.write_calls()]
    outputs = [f"output.{place}" for place in range(len(writer.graph["results"]))]
    program = Program(
        version=VERSION, inputs=dimensions.inputs, guards=[], graph=writer.graph, outputs=outputs
    )
    return Fragment(program, weights, places, returned)


def _write_result(writer: GraphWriter, result: Any) -> _Result:
    """A tensor gets the strides that PyTorch would give, on which a later `view` may rely."""
    if not isinstance(result, fx.Node):
        return lambda _: result
    if not torch.is_tensor(traced := result.meta["val"]):
        writer.graph["results"].append(writer.encode(result))
        kind = NUMBERS.get(type(traced), type(traced))
        return lambda outputs: kind(next(outputs).item())
    order = memory_order(traced)
    writer.graph["results"].append(writer.permuted(result, order))
    if order == sorted(order):
        return next
    back = [order.index(axis) for axis in sorted(order)]
    return lambda outputs: next(outputs).permute(back).detach()
