"""A backward graph, which is compiled for each set of results that gradients arrive at."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import TangentAOTInput
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from anyshape.pytorch.capture.functional import FunctionalGraph
from anyshape.runtime.shared_arenas import sharing_arenas

Compiler = Callable[[FunctionalGraph], Callable[[list[Any]], Sequence[Any]]]


class Backward:
    """AOTAutograd passes zeros for an unused result, where eager mode does nothing.

    That would give a gradient to weights that have none, and NaN where a derivative is infinite.
    """

    def __init__(
        self, module: fx.GraphModule, weights: Set[str], results: Sequence[Any], compiler: Compiler
    ) -> None:
        """`results` are the descriptors of the forward graph's."""
        self._module, self._compiler = module, compiler
        arguments = module.graph.find_nodes(op="placeholder")
        self._static = [place for place, node in enumerate(arguments) if node.name in weights]
        # Weights are read by their addresses, and a hook on saved tensors may return other copies.
        self._layouts = {
            place: (x.dtype, x.shape, x.stride())
            for place in self._static
            if torch.is_tensor(x := arguments[place].meta["val"]) and not has_free_symbols(x)
        }
        self._tangents = {
            node.name: results.index(node.meta["desc"].output)
            for node in arguments
            if isinstance(node.meta.get("desc"), TangentAOTInput)
        }
        self._compiled: dict[frozenset[str], Callable[[list[Any]], Sequence[Any]]] = {}
        self._next = threading.local()
        self._boxed_call = True  # torch's wrappers copy only an instance's own attributes

    def expect(self, gradients: Sequence[torch.Tensor | None]) -> None:
        """Is told the results' gradients just before each call, on its thread."""
        self._next.absent = frozenset(
            n for n, at in self._tangents.items() if gradients[at] is None
        )

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        absent = vars(self._next).pop("absent", frozenset())
        if absent not in self._compiled:
            module = _without(self._module, self._tangents.keys(), absent)
            self._compiled[absent] = self._compiler(FunctionalGraph(module, [], self._static, {}))
        for place, (dtype, shape, strides) in self._layouts.items():
            x = arguments[place]
            if (x.dtype, x.shape, x.stride()) != (dtype, shape, strides):
                blank = torch.empty_strided(shape, strides, dtype=dtype, device=x.device)
                arguments[place] = blank.copy_(x)
        with sharing_arenas():
            return self._compiled[absent](arguments)


def _without(module: fx.GraphModule, tangents: Set[str], absent: Set[str]) -> fx.GraphModule:
    """Leaves out the gradients, and the terms of their sums, that follow from `absent` alone."""
    if not absent:
        return module
    graph = copy.deepcopy(module.graph)
    sources: dict[fx.Node, Set[str]] = {}
    unused = set[fx.Node]()
    for node in list(graph.nodes):
        if node.op == "output":
            node.args = fx.map_arg(node.args, lambda x: None if x in unused else x)
        elif isinstance(node.meta.get("val"), torch.Tensor | tuple | list):
            found = [sources.get(x, ()) for x in node.all_input_nodes]
            sources[node] = ({node.name} & tangents).union(*found)
            if sources[node] and sources[node] <= absent:
                unused.add(node)
            elif node.target is torch.ops.aten.add.Tensor:
                for term in unused.intersection(node.all_input_nodes):
                    with graph.inserting_before(node):
                        zeros = graph.call_function(torch.ops.aten.zeros_like.default, (term,))
                    zeros.meta = term.meta
                    node.replace_input_with(term, zeros)
    return fx.GraphModule(module, graph)
