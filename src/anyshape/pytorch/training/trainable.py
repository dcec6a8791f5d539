"""Compiles a graph from Dynamo with its backward pass, and joins both to autograd."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors
from torch._guards import TracingContext

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.aliasing import tensors_of, written_storages
from anyshape.pytorch.capture.functional import FunctionalGraph, compile_functional
from anyshape.pytorch.capture.graphs import draws_random_numbers
from anyshape.pytorch.capture.layouts import storage_of
from anyshape.pytorch.training import keys
from anyshape.pytorch.training.backward import Backward, Compiler
from anyshape.pytorch.training.checkpoints import runnable
from anyshape.pytorch.training.operators import training_operators
from anyshape.pytorch.training.partition import Partition, partition
from anyshape.pytorch.training.region_keys import with_keys
from anyshape.pytorch.training.replay import Replay
from anyshape.pytorch.training.saved_layouts import save_channels_last
from anyshape.runtime.shared_arenas import sharing_arenas

_KNOWN_RESULTS = (
    descriptors.InputMutationAOTOutput,
    descriptors.PlainAOTOutput,
    descriptors.IntermediateBaseAOTOutput,
)


class _NeedsKeysError(Exception):
    """A branch or a loop has dropout."""


def builds_autograd_graph(module: fx.GraphModule) -> bool:
    """Whether a result, or an argument that is written, needs a gradient. Takes Dynamo's graph."""
    arguments = module.graph.find_nodes(op="placeholder")
    written = written_storages(arguments)
    changed = [x for node in arguments for x in tensors_of(node) if storage_of(x) in written]
    results = [x for node in module.graph.output_node().all_input_nodes for x in tensors_of(node)]
    return any(x.requires_grad for x in (*results, *(changed if torch.is_grad_enabled() else ())))


class Trainable:
    """AOTAutograd makes one node of autograd for each call. Two hooks on it add what it lacks.

    They tell the backward graph which results are unused. In a backward pass that is itself
    differentiated, they replace its gradients with those of a `Replay`.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        compile_forward: Compiler,
        compile_backward: Compiler,
        warn: Callable[[str], None],
    ) -> None:
        self._module, self._warn = module, warn
        self._in_pytorch: fx.GraphModule | None = None  # once a gradient has needed a gradient
        self._written: Sequence[int] = ()
        self._draws = self._is_keyed = False
        parts: list[Partition] = []

        def split(joint: fx.GraphModule, examples: Any, **options: Any) -> Any:
            # torch takes the tokens that order effects out of both graphs, once they are split.
            placeholders = joint.graph.find_nodes(op="placeholder")
            arguments = [node for node in placeholders if not _is_token(node.meta.get("desc"))]
            returned = joint.graph.output_node().meta["desc"][: options["num_fwd_outputs"]]
            results = [each for each in returned if not _is_token(each)]
            given = [node.meta.get("desc") for node in arguments[: len(inputs)]]
            if given != list(map(descriptors.PlainAOTInput, range(len(inputs)))) or not all(
                isinstance(each, _KNOWN_RESULTS) for each in results
            ):
                raise UnsupportedError("it needs gradients, and torch takes its tensors apart")
            if not self._is_keyed and keys.has_dropout_in_a_region(joint):
                raise _NeedsKeysError
            self._results, self._draws = results, draws_random_numbers(joint)
            self._written = [x.mutated_input.idx for x in results if hasattr(x, "mutated_input")]
            keys.join_keys(joint)
            written = [arguments[place] for place in self._written]
            parts.append(made := partition(joint, examples, written, **options))
            if keys.draws_in_a_region(made.backward):
                raise UnsupportedError(
                    "torch draws random numbers again in the backward pass of a branch or a loop, "
                    "so its gradients may be wrong: draw them outside"
                )
            save_channels_last(made)
            return made.forward, made.backward

        def forward(graph: FunctionalGraph) -> Any:
            if not parts:  # only views of the arguments need gradients
                return compile_forward(graph)
            # Nothing here overwrites what is saved, so a graph may be retained.
            facts: Any = TracingContext.get().fw_metadata
            facts.bw_donated_idxs = []
            made, draw = parts.pop(), keys.take_keys_as_argument(graph.module)
            weights = {graph.arguments[place].name for place in graph.static}
            self._backward = Backward(made.backward, weights, self._results, compile_backward)
            compiled = compile_forward(_with_saved(graph, len(self._results), made.shared))
            return _WithKeys(compiled, draw) if draw else compiled

        def compiled() -> Any:
            return compile_functional(
                self._module,
                inputs,
                forward,
                lambda: training_operators(is_traced=True),
                partition_fn=split,
                bw_compiler=lambda *_: self._backward,
            )

        try:
            self._call = compiled()
        except _NeedsKeysError:  # only a trace shows dropout, and a key must not be drawn in vain
            self._module, self._is_keyed = with_keys(module), True
            self._call = compiled()

    def __call__(self, *arguments: Any) -> Any:
        if self._in_pytorch:
            return self._in_pytorch(*arguments)
        replay = Replay(self._module, arguments, self._written, self._draws)
        first = torch._C._autograd._get_sequence_nr()
        with sharing_arenas():
            results = self._call(*arguments)

        if node := _compiled_node([*results, *(arguments[p] for p in self._written)], first):
            self._add_hooks(node, replay)
        return results

    def _add_hooks(self, node: Any, replay: Replay) -> None:
        differentiable: list[Sequence[Any]] = []

        def start(given: Sequence[Any]) -> Any:
            self._backward.expect(given)
            if not torch.is_grad_enabled():
                return None
            differentiable.append(self._replayed(replay, given))
            return tuple(x if x is None else x.detach() for x in given)

        def finish(found: Sequence[Any], _: Any) -> Any:
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                replay.release()  # the node lives as long as the loss does
            if not torch.is_grad_enabled():
                return None
            pairs = zip(found, differentiable.pop(), strict=True)
            return tuple(None if old is None else new for old, new in pairs)

        node.register_prehook(start)
        node.register_hook(finish)

    def _replayed(self, replay: Replay, given: Sequence[Any]) -> Sequence[Any]:
        if not self._is_keyed:  # or PyTorch would draw its masks twice
            self._in_pytorch = runnable(self._module)
            self._warn(
                "anyshape leaves a graph to PyTorch from now on: its gradients need gradients"
            )
        bases = [each.base_of.idx for each in self._results if hasattr(each, "base_of")]
        return replay.gradients(given, lambda y: [*y, *(_base_of(y[place]) for place in bases)])


@dataclasses.dataclass(frozen=True)
class _WithKeys:
    compiled: Callable[[list[Any]], Sequence[Any]]
    draw: tuple[Any, ...]  # the arguments of `random_keys`
    _boxed_call = True

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        return self.compiled([*arguments, keys.random_keys(*self.draw)])


def _base_of(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def _is_token(descriptor: Any) -> bool:
    return "Token" in type(descriptor).__name__


def _with_saved(graph: FunctionalGraph, first: int, shared: Set[str]) -> FunctionalGraph:
    places = {node: place for place, node in enumerate(graph.arguments)}
    saved = dict(list(enumerate(graph.results))[first:])
    tensors = {place: x for place, x in saved.items() if torch.is_tensor(x.meta["val"])}
    copied = {place for place, x in tensors.items() if x.name not in shared}
    views = {place: places[x] for place, x in saved.items() if x in places and place not in copied}
    return dataclasses.replace(graph, views=graph.views | views, copied=copied)


def _compiled_node(results: Sequence[Any], first: int) -> Any:
    """Looks behind the views and writes that torch adds to it, among the nodes from `first` on."""
    waiting = [y.grad_fn for y in reversed(results) if isinstance(y, torch.Tensor)]
    while waiting:
        node = waiting.pop()
        if node is not None and node._sequence_nr() >= first:
            if node.name() == "CompiledFunctionBackward":
                return node
            waiting += [before for before, _ in node.next_functions]
    return None
