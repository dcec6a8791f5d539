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
from anyshape.pytorch.capture.aliasing import check_written_gaps
from anyshape.pytorch.capture.functional import FunctionalGraph, compile_functional
from anyshape.pytorch.capture.graphs import draws_random_numbers, user_line
from anyshape.pytorch.capture.guards import guard_everything
from anyshape.pytorch.compiled_graph import CompiledGraph, TorchOptions
from anyshape.pytorch.overlap import Placement
from anyshape.pytorch.padding import zero_padding
from anyshape.pytorch.training.buckets import compile_part
from anyshape.pytorch.training.checkpoints import runnable
from anyshape.pytorch.training.frozen import Frozen, without_grad_modes
from anyshape.pytorch.training.trainable import Trainable, builds_autograd_graph


class GraphCompiler:
    """A backend for one compiled function. What it leaves to PyTorch gets one warning."""

    def __init__(self, options: TorchOptions, refuses: bool = False) -> None:
        """With `refuses`, a graph that torch captures and anyshape cannot compile raises."""
        self.options, self._refuses = options, refuses
        self.names: Any = WeakTensorKeyDictionary()  # the paths of the caller's tensors
        self.graphs: list[weakref.ref[CompiledGraph]] = []  # Dynamo never frees a backend
        self._has_warned = False

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_part(module, lambda: self._compile_or_leave(module, inputs))

    def _compile_or_leave(
        self, module: fx.GraphModule, inputs: Sequence[Any]
    ) -> Callable[..., Any]:
        guard_everything()
        if mask := self.options.skip_padding:
            names = [self.names.get(x) if torch.is_tensor(x) else None for x in inputs]
            zero_padding(module, names, mask)
        trains = builds_autograd_graph(module)
        try:
            if forward_ad._current_level >= 0:
                raise UnsupportedError("forward-mode differentiation is not supported")
            if not (trains and self.options.frozen):
                return self._compile(module, inputs, trains)
            with torch.no_grad():
                forward = self._compile(without_grad_modes(module), inputs, trains)
            return Frozen(runnable(module), forward, self._warn)
        except TorchDynamoException:  # among them its requests to trace again
            raise
        except Exception as error:  # torch's decompositions may raise anything
            (self._note_left if trains else self._leave)(error)
            return runnable(module).forward

    def note_break(self, module: fx.GraphModule) -> None:
        """Warns if the graph ends at code that Dynamo cannot trace."""
        reason: Any = module.compile_subgraph_reason
        cause = str(reason.reason).strip().partition("\n")[0]
        if reason.graph_break and "graph_break()" not in cause and "DDPOptimizer" not in cause:
            place = user_line("".join(traceback.format_list(reason.user_stack)))
            self._warn(f"anyshape leaves the code{place} to PyTorch: {cause}")

    def note_skipped(self) -> None:
        self._warn("anyshape leaves a call to PyTorch: Dynamo cannot trace it, or not once more")

    def _compile(
        self, module: fx.GraphModule, inputs: Sequence[Any], trains: bool
    ) -> Callable[..., Any]:
        is_repeated, is_trained = trains and self.options.frozen, trains and not self.options.frozen

        def compile_graph(graph: FunctionalGraph) -> CompiledGraph:
            if is_repeated and (graph.written or graph.views or draws_random_numbers(graph.module)):
                raise UnsupportedError(
                    "its weights are frozen, and no backward pass could repeat it"
                )
            # torch merges arguments that overlap, and takes tensor subclasses apart.
            is_merged = not is_trained and len(inputs) != len(graph.arguments)
            places = () if is_merged else enumerate(inputs)
            names = {p: self.names[x] for p, x in places if torch.is_tensor(x) and x in self.names}
            placements.append(Placement(module, inputs, graph.written, is_merged))
            return self._native(graph, names, self._note_left if trains else self._leave)

        check_written_gaps(module)
        placements: list[Placement] = []
        native: Callable[..., Any] = (
            Trainable(module, inputs, compile_graph, self._compile_backward, self._warn)
            if is_trained
            else compile_functional(module, inputs, compile_graph)
        )
        placement = placements.pop()
        if not placement.matters:
            return native
        in_pytorch = runnable(module)

        def checked(*arguments: Any) -> Any:
            if placement.holds_for(arguments):
                return native(*arguments)
            self._warn(
                "anyshape leaves a call to PyTorch: its tensors share memory or start elsewhere"
            )
            return in_pytorch(*arguments)

        return checked

    def _compile_backward(self, graph: FunctionalGraph) -> Callable[[list[Any]], Sequence[Any]]:
        """This happens in the first backward pass, when it is too late to refuse the call."""
        try:
            return self._native(graph, {}, self._note_left)
        except ModelError as error:
            self._note_left(error)
            return lambda arguments: graph.module(*arguments)

    def _native(
        self, graph: FunctionalGraph, names: dict[int, str], refused: Callable[[Exception], None]
    ) -> CompiledGraph:
        compiled = CompiledGraph(graph, names, self.options, refused)
        self.graphs.append(weakref.ref(compiled))
        return compiled

    def _leave(self, error: Exception) -> None:
        if self._refuses and isinstance(error, ModelError):
            raise error
        self._note_left(error)

    def _note_left(self, error: Exception) -> None:
        self._warn(f"anyshape leaves a graph to PyTorch: {error}")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            warnings.warn(message, stacklevel=1)
            self._has_warned = True
