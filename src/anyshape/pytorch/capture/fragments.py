"""Writes one graph of a call as an ATen program. Dynamo checks its guards; arguments are flat."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.program import VERSION, Program
from anyshape.graph import TensorType
from anyshape.pytorch.capture.dimensions import Dimensions
from anyshape.pytorch.capture.epilogue import Epilogue, write_epilogue
from anyshape.pytorch.capture.functional import FunctionalGraph
from anyshape.pytorch.capture.graphs import GraphWriter, dtype_name
from anyshape.pytorch.capture.layouts import inverse, memory_order
from anyshape.runtime.dtypes import dtype_named


class Given(NamedTuple):
    """An argument that the program takes with its axes in `order`, as they lie in memory."""

    place: int
    order: list[int] | None = None


class Weight(NamedTuple):
    """An argument that is dense once its axes are put in `order`, and then has this `type`."""

    place: int
    order: list[int]
    type: TensorType


@dataclass(frozen=True)
class Fragment:
    program: Program
    inputs: dict[str, Given]
    weights: dict[str, Weight]
    constants: dict[str, torch.Tensor]
    epilogue: Epilogue


def capture_fragment(
    graph: FunctionalGraph, names: Mapping[int, str], weight_places: Set[int]
) -> Fragment:
    """`names` are those of some arguments. Those at `weight_places` become weights if they can."""
    constants: dict[str, torch.Tensor] = {}
    writer, dimensions = GraphWriter(graph.module, constants), Dimensions()
    inputs: dict[str, Given] = {}
    weights: dict[str, Weight] = {}
    axes: dict[Any, tuple[fx.Node, int]] = {}
    # Tensors first, so that an integer which is one of their sizes is known to be.
    for place, node in sorted(
        enumerate(graph.arguments), key=lambda pair: not torch.is_tensor(pair[1].meta.get("val"))
    ):
        traced, name = node.meta.get("val"), names.get(place, node.name)
        if not isinstance(traced, torch.Tensor | torch.SymInt):
            if node.users and not isinstance(traced, int | float):
                raise UnsupportedError(f"an input of type {type(traced).__name__} is not supported")
            writer.alias(node, writer.encode(traced))
        elif isinstance(traced, torch.SymInt):
            if traced.node.expr.is_number:
                writer.alias(node, int(traced))
            elif traced.node.expr in axes:
                owner, axis = axes[traced.node.expr]
                writer.alias(node, writer.add("sym_size.int", [writer.encode(owner), axis], [None]))
            else:
                inputs[name] = Given(place)
                dimensions.declare(name, traced)
                writer.parameter(node, is_number=True)
        elif not (node.users or traced.ndim):
            continue  # such as a float that has become a constant
        elif place in weight_places and _is_dense(traced):
            weights[name] = _write_weight(writer, node, place, name)
        else:
            order = memory_order(traced)
            is_moved = order != sorted(order) and not traced.is_complex() and place not in names
            inputs[name] = Given(place, order if is_moved else None)
            _write_input(writer, dimensions, node, name, inputs[name].order)
            for axis, size in enumerate(traced.shape):
                if isinstance(size, torch.SymInt):
                    axes.setdefault(size.node.expr, (node, axis))
    writer.write_calls()
    epilogue = write_epilogue(graph, writer)
    outputs = [f"output.{place}" for place in range(len(writer.graph["results"]))]
    program = Program(
        version=VERSION, inputs=dimensions.inputs, guards=[], graph=writer.graph, outputs=outputs
    )
    return Fragment(program, inputs, weights, constants, epilogue)


def _is_dense(x: torch.Tensor) -> bool:
    """Whether its address is all that it takes to read it."""
    if x.layout != torch.strided or x.is_complex() or x.is_neg():
        return False
    if not all(isinstance(number, int) for number in (*x.shape, *x.stride())):
        return False
    meta = torch.empty_strided(x.shape, x.stride(), device="meta")
    return x.numel() > 0 and meta.permute(memory_order(x)).is_contiguous()


def _write_weight(writer: GraphWriter, node: fx.Node, place: int, name: str) -> Weight:
    traced, origin = node.meta["val"], f"weight '{name}'"
    order, dtype = memory_order(traced), dtype_name(traced, origin)
    value = writer.add("weight", [name], [dtype], origin)
    if order != sorted(order):
        value = writer.add("permute", [value, inverse(order)], [dtype], origin)
    writer.alias(node, value)
    return Weight(
        place, order, TensorType(dtype_named(dtype), tuple(traced.shape[a] for a in order))
    )


def _write_input(
    writer: GraphWriter, dimensions: Dimensions, node: fx.Node, name: str, order: list[int] | None
) -> None:
    """A complex tensor arrives as its real and imaginary parts."""
    traced = node.meta["val"]
    writer.parameter(node)
    if order:
        writer.alias(node, writer.permuted(node, inverse(order)))
        traced = traced.permute(order)
    elif traced.is_complex():
        dtype = dtype_name(traced, f"input '{name}'", may_be_complex=True)
        writer.alias(node, writer.add("view_as_complex", [writer.encode(node)], [dtype], name))
        traced = traced.new_empty((*traced.shape, 2), dtype=traced.dtype.to_real())
    dimensions.declare(name, traced)
