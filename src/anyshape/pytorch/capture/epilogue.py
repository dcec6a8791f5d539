"""Splits a graph's results into what native code returns, and the views that PyTorch takes of it.

Native code returns dense tensors that share no memory. The epilogue gives each result the strides
and the aliasing that it has in eager mode, on which later code may rely.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.functional import FunctionalGraph
from anyshape.pytorch.capture.graphs import GraphWriter, dtype_name, operator_name
from anyshape.pytorch.capture.layouts import inverse, memory_order
from anyshape.pytorch.capture.views import view_chain

# Takes the graph's arguments and the native outputs, and returns the graph's results.
Epilogue = Callable[[Sequence[Any], Sequence[torch.Tensor]], list[Any]]

_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_REARRANGING = {"view", "_unsafe_view", "permute", "t", "transpose", "squeeze", "unsqueeze",
                "alias", "detach", "getitem"}  # fmt: skip
_SELECTING = {"slice", "select", "split", "split_with_sizes", "unbind", "diagonal"}


def write_epilogue(graph: FunctionalGraph, writer: GraphWriter) -> Epilogue:
    """Appends the native outputs to the writer's results."""
    return _EpilogueWriter(graph, writer).finish()


def _as_complex(pairs: torch.Tensor) -> torch.Tensor:
    """NumPy gives an empty array strides of 0, which `view_as_complex` refuses."""
    return torch.view_as_complex(pairs if pairs.numel() else pairs.new_empty(pairs.shape))


class _EpilogueWriter:
    def __init__(self, graph: FunctionalGraph, writer: GraphWriter) -> None:
        self._graph, self._writer, self._code = graph, writer, fx.Graph()
        self._arguments, self._outputs = map(self._code.placeholder, ("arguments", "outputs"))
        self._native: dict[fx.Node, fx.Node] = {}
        self._replayed: dict[fx.Node, fx.Node] = {}

    def finish(self) -> Epilogue:
        graph, count = self._graph, len(self._graph.written)
        results = [self._output(node) for node in graph.results[:count]]
        places = {node: place for place, node in enumerate(graph.arguments)}
        # A view of a written argument is traced as a view of its new contents.
        updates = dict(zip(graph.written, graph.results, strict=False))
        returned = dict(enumerate(graph.results[count:], count))
        sharing = Counter(
            view_chain(node)[0]
            for place, node in returned.items()
            if isinstance(node, fx.Node) and place not in graph.copied
        )
        for place, node in returned.items():
            if not isinstance(node, fx.Node):
                results.append(node)
            elif place in graph.copied:
                results.append(self._tensor(node))
            elif (viewed := graph.views.get(place)) is not None:
                base, *chain = view_chain(node, updates.get(viewed))
                if base is not updates.get(viewed) and places.get(base) != viewed:
                    raise UnsupportedError(f"'{node.name}' is a view that cannot be rebuilt")
                results.append(self._replay(self._item(self._arguments, viewed), chain))
            else:
                base, *chain = view_chain(node)
                results.append(self._of_intermediate(base, chain, sharing[base] > 1))
        self._code.output(results)
        return fx.GraphModule({}, self._code).forward

    def _of_intermediate(self, base: fx.Node, chain: list[fx.Node], is_shared: bool) -> fx.Node:
        kinds = {operator_name(view.target).partition(".")[0] for view in chain} - _REARRANGING
        if is_shared or not kinds <= _SELECTING:
            return self._replay(self._output(base), chain)
        result = self._output([base, *chain][-1])
        if not kinds:
            return result
        # Only the selected elements are computed, and then spread to their places in the base.
        traced, given = base.meta["val"], self._writer.encode(base)
        sizes = [
            self._number(self._writer.add("sym_size.int", [given, axis], [None]), int)
            for axis in range(traced.ndim)
        ]
        options = {"dtype": traced.dtype, "device": traced.device}
        blank = self._code.call_function(
            torch.empty_permuted, (sizes, memory_order(traced)), options
        )
        zeros = self._code.call_method("zero_", (blank,))  # a pickle holds the gaps too
        return self._code.call_method("copy_", (self._replay(zeros, chain), result))

    def _replay(self, value: fx.Node, chain: list[fx.Node]) -> fx.Node:
        for view in chain:
            if view not in self._replayed:
                args, kwargs = fx.map_arg((view.args[1:], view.kwargs), self._output)
                target: Any = view.target
                self._replayed[view] = self._code.call_function(target, (value, *args), kwargs)
            value = self._replayed[view]
        return value

    def _output(self, node: fx.Node) -> fx.Node:
        if node not in self._native:
            traced = node.meta["val"]
            self._native[node] = (
                self._tensor(node)
                if torch.is_tensor(traced)
                else self._number(
                    self._writer.encode(node), _NUMBERS.get(type(traced), type(traced))
                )
            )
        return self._native[node]

    def _tensor(self, node: fx.Node) -> fx.Node:
        traced = node.meta["val"]
        order = memory_order(traced)
        stored = self._writer.permuted(node, order)
        if traced.is_complex():
            parts = dtype_name(torch.empty(0, dtype=traced.dtype.to_real()), node.name)
            value = self._new_output(self._writer.add("view_as_real", [stored], [parts], node.name))
            value = self._code.call_function(_as_complex, (value,))
        else:
            value = self._new_output(stored)
            if order == sorted(order):
                return value
        # Detached, it is no view, whose base Dynamo would guard after a graph break.
        permuted = self._code.call_method("permute", (value, inverse(order)))
        return self._code.call_method("detach", (permuted,))

    def _number(self, reference: Any, kind: type) -> fx.Node:
        item = self._code.call_method("item", (self._new_output(reference),))
        return self._code.call_function(kind, (item,))

    def _new_output(self, reference: Any) -> fx.Node:
        self._writer.graph["results"].append(reference)
        return self._item(self._outputs, len(self._writer.graph["results"]) - 1)

    def _item(self, sequence: fx.Node, place: int) -> fx.Node:
        return self._code.call_function(operator.getitem, (sequence, place))
