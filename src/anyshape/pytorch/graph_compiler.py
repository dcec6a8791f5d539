"""Compiles the graphs that Dynamo captures. Every way in from PyTorch ends here."""

from __future__ import annotations

import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import TorchDynamoException
from torch.autograd import forward_ad
from torch.utils.weak import WeakTensorKeyDictionary

from anyshape.errors import ModelError, UnsupportedError
from anyshape.pytorch import gradients
from anyshape.pytorch.capture.aliasing import check_written_gaps
from anyshape.pytorch.capture.functional import FunctionalGraph, compile_functional
from anyshape.pytorch.capture.graphs import draws_random_numbers, user_line
from anyshape.pytorch.capture.guards import guard_everything
from anyshape.pytorch.compiled_graph import CompiledGraph, TorchOptions
from anyshape.pytorch.overlap import Placement
from anyshape.pytorch.padding import zero_padding

_GRADIENTS = (
    "gradients are enabled, and anyshape only compiles inference: a backward pass, and all "
    "training after it, runs in PyTorch. For inference, use torch.no_grad()"
)


class GraphCompiler:
    """A backend for one compiled function. What it leaves to PyTorch gets one warning."""

    def __init__(self, options: TorchOptions, refuses: bool = False) -> None:
        """With `refuses`, a graph that torch captures and anyshape cannot compile raises."""
        self.options, self._refuses = options, refuses
        self.names: Any = WeakTensorKeyDictionary()  # the paths of the caller's tensors
        self.graphs: list[weakref.ref[CompiledGraph]] = []  # Dynamo never frees a backend
        self._has_warned = False

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        guard_everything()
        if mask := self.options.skip_padding:
            names = [self.names.get(x) if torch.is_tensor(x) else None for x in inputs]
            zero_padding(module, names, mask)
        trains = any(gradients.needs_gradients(module))
        try:
            if forward_ad._current_level >= 0:
                raise UnsupportedError("forward-mode differentiation is not supported")
            if not trains:
                return self._compile(module, inputs, is_repeated=False)
            with torch.no_grad():
                forward = self._compile(gradients.without_grad_modes(module), inputs, True)
        except TorchDynamoException:  # among them its requests to trace again
            raise
        except Exception as error:  # torch's decompositions may raise anything
            if trains:
                self._warn(_GRADIENTS)
            else:
                self._leave(error)
            return module.forward
        self._warn(_GRADIENTS)
        return gradients.Differentiable(module, forward)

    def note_break(self, module: fx.GraphModule) -> None:
        """Warns if the graph ends at code that Dynamo cannot trace."""
        reason: Any = module.compile_subgraph_reason
        cause = str(reason.reason).strip().partition("\n")[0]
        if reason.graph_break and "graph_break()" not in cause:
            place = user_line("".join(traceback.format_list(reason.user_stack)))
            self._warn(f"anyshape leaves the code{place} to PyTorch: {cause}")

    def note_skipped(self) -> None:
        self._warn("anyshape leaves a call to PyTorch: Dynamo cannot trace it, or not once more")

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], is_repeated: bool
    ) -> Callable[..., Any]:
        def compile_graph(graph: FunctionalGraph) -> CompiledGraph:
            if is_repeated and (graph.written or graph.views or draws_random_numbers(graph.module)):
                raise UnsupportedError("a backward pass could not repeat it")
            # torch merges arguments that overlap, and takes tensor subclasses apart.
            places = enumerate(inputs) if len(inputs) == len(graph.arguments) else ()
            names = {p: self.names[x] for p, x in places if torch.is_tensor(x) and x in self.names}
            compiled = CompiledGraph(graph, names, self.options, self._leave)
            self.graphs.append(weakref.ref(compiled))
            placements.append(Placement(module, inputs, graph))
            return compiled

        check_written_gaps(module)
        placements: list[Placement] = []
        native: Callable[..., Any] = compile_functional(module, inputs, compile_graph)
        placement = placements.pop()

        def checked(*arguments: Any) -> Any:
            if placement.holds_for(arguments):
                return native(*arguments)
            self._warn(
                "anyshape leaves a call to PyTorch: its tensors share memory or start elsewhere"
            )
            return module(*arguments)

        return checked if placement.matters else native

    def _leave(self, error: Exception) -> None:
        if self._refuses and isinstance(error, ModelError):
            raise error
        self._warn(f"anyshape leaves a graph to PyTorch: {error}")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            warnings.warn(message, stacklevel=1)
            self._has_warned = True
