"""The Dynamo backend, `torch.compile(module, backend="anyshape")`, found by an entry point."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext

from anyshape.api.model import Model
from anyshape.backends.base import Backend
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.aten.lowering import check_support
from anyshape.pytorch.capture.corrections import correct_symbolic_numbers, run_aot_autograd
from anyshape.pytorch.capture.decomposition import decompositions
from anyshape.pytorch.capture.fragments import Fragment, capture_fragment
from anyshape.pytorch.capture.graphs import draws_random_numbers
from anyshape.pytorch.capture.tracer import plain_gpu_operators
from anyshape.pytorch.capture.traces import source_of
from anyshape.pytorch.program import run_on_tensors
from anyshape.pytorch.watch.weights import WeightWatch
from anyshape.runtime.system import forks

# After this many changes to its weights, or sets of them, a graph reads them anew in each call.
_MOST_CHANGES, _MOST_SETS = 2, 128
_GRADIENTS = (
    "gradients are enabled, and anyshape only compiles inference: a backward pass, and all "
    "training after it, runs in PyTorch. For inference, use torch.no_grad()"
)

Warn = Callable[[str], None]


class _Backend:
    __name__ = "anyshape"

    def __init__(self) -> None:
        self._warned: set[Hashable] = set()

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._warned.clear()

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
        function = _compiled_function()

        def warn(message: str) -> None:
            if function not in self._warned:
                self._warned.add(function)
                warnings.warn(message, stacklevel=1)

        results = [_example(node) for node in module.graph.output_node().all_input_nodes]
        trains = any(getattr(x, "requires_grad", False) for x in results)
        try:
            if not trains:
                return _compile(module, inputs, warn, is_repeatable=False)
            with torch.no_grad():
                forward = _compile(_without_grad_modes(module), inputs, warn, is_repeatable=True)
        except TorchDynamoException:  # among them its requests to trace again
            raise
        except Exception as error:  # torch's decompositions may raise anything
            warn(_GRADIENTS if trains else f"anyshape leaves a graph to PyTorch: {error}")
            return module.forward
        warn(_GRADIENTS)
        return _Differentiable(module, forward)


backend = _Backend()
correct_symbolic_numbers()


def _compiled_function() -> Hashable:
    """The outermost `torch.compile` that is running, whatever graphs its breaks lead to."""
    found: Hashable = InstructionTranslator.current_tx().f_code
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(eval_frame) and {"fn", "self"} <= frame.f_locals.keys():
            found = weakref.ref(frame.f_locals["self"])
    return found


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def _without_grad_modes(module: fx.GraphModule) -> fx.GraphModule:
    graph = copy.deepcopy(module.graph)
    switches = graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if not switches:
        return module
    if switches[-1].args != (True,):
        raise UnsupportedError("the graph leaves gradients off")
    for node in switches:
        graph.erase_node(node)
    return fx.GraphModule(module, graph)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], warn: Warn, is_repeatable: bool) -> Any:
    """torch makes the graph functional, and restores its writes and aliases around our code."""

    def compile_aten(graph: fx.GraphModule, examples: Sequence[Any]) -> _Graph:
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        device = _device_of([*(x for x in examples if not _is_number(x)), *_results(graph)])
        if is_repeatable and (facts.num_mutated_inp_runtime_indices or facts.num_outputs_aliased):
            raise UnsupportedError("it writes to its inputs, or returns views")
        if is_repeatable and draws_random_numbers(graph):
            raise UnsupportedError("it is random")
        fixed = [
            place
            for place in facts.static_input_indices
            if all(isinstance(size, int) for size in examples[place].shape)
            and place not in facts.mutated_inp_runtime_indices
        ]
        return _Graph(graph, fixed, warn, device)

    def refuse(*_: Any) -> Any:
        raise UnsupportedError("it needs gradients")

    compiler = aot_autograd(
        fw_compiler=refuse, inference_compiler=compile_aten, decompositions=decompositions()
    )
    is_on_gpu = any(torch.is_tensor(x) and x.device.type == "cuda" for x in inputs)
    with plain_gpu_operators() if is_on_gpu else contextlib.nullcontext():
        return run_aot_autograd(lambda: compiler(module, inputs))


def _results(graph: fx.GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in graph.graph.output_node().all_input_nodes]


def _is_number(x: Any) -> bool:
    """torch passes Python's floats as such tensors, whichever device the graph is on."""
    return torch.is_tensor(x) and x.is_cpu and x.ndim == 0


def _device_of(values: Sequence[Any]) -> torch.device:
    devices = {x.device for x in values if torch.is_tensor(x)} or {torch.device("cpu")}
    if len(devices) > 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise UnsupportedError("its tensors are neither all on the CPU nor all on one GPU")
    return device


class _Graph:
    """A compiled FX graph.

    Its parameters and buffers arrive as inputs, but are compiled in while they stay the same.
    """

    _boxed_call = True

    def __init__(
        self, module: fx.GraphModule, fixed: list[int], warn: Warn, device: torch.device
    ) -> None:
        self._module, self._fixed, self._warn, self._device = module, fixed, warn, device
        self._fragment = capture_fragment(module, {})
        check_support(self._fragment.program["graph"])
        self._compiled: dict[tuple[int, ...], tuple[WeightWatch, Fragment, Model | None]] = {}
        self._changes = 0
        self._lock = threading.Lock()

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        found = self._compiled.get(tuple([id(arguments[place]) for place in self._fixed]))
        if found is None or found[0].has_changed():
            with forks.held_off(), self._lock:
                found = self._compile(arguments)
        _, fragment, model = found
        if model is None:
            results: Sequence[Any] = self._module(*arguments)
            return results
        names = [entry["name"] for entry in fragment.program["inputs"]]
        results = run_on_tensors(model, names, [arguments[p] for p in fragment.places])
        if self._device.type != "cpu":  # without an input on the GPU, they come back to the host
            results = [y.to(self._device) for y in results]
        return fragment.results(results)

    def _target(self) -> Backend | str:
        if self._device.type == "cpu":
            return "cpu"
        from anyshape.backends.triton.cuda_backend import CudaBackend
        from anyshape.runtime.cuda.driver import driver

        return CudaBackend("cuda", driver().gpu(self._device.index))

    def _compile(self, arguments: list[Any]) -> tuple[WeightWatch, Fragment, Model | None]:
        key = tuple(id(arguments[place]) for place in self._fixed)
        if key in self._compiled and not self._compiled[key][0].has_changed():
            return self._compiled[key]  # another thread was first
        self._changes += key in self._compiled
        if self._changes > _MOST_CHANGES or len(self._compiled) == _MOST_SETS:
            self._fixed, self._compiled, key = [], {}, ()
        weights = {place: arguments[place] for place in self._fixed}
        fragment = capture_fragment(self._module, weights) if weights else self._fragment
        model = None
        try:
            if fragment.program["outputs"]:
                source = source_of(fragment.program, fragment.weights)
                model = Model(source, self._target(), torch.get_num_threads(), None, strict=True)
        except ModelError as error:
            self._warn(f"anyshape leaves a graph to PyTorch: {error}")
        self._compiled[key] = found = WeightWatch(weights.values()), fragment, model
        return found


class _Differentiable:
    """Runs the compiled forward pass, and builds autograd's graph only in `backward`.

    Most callers who leave gradients on never ask for one.
    """

    def __init__(self, module: fx.GraphModule, forward: Callable[..., Sequence[Any]]) -> None:
        self.module, self.forward = module, forward
        (results,) = module.graph.output_node().args
        self.needs_gradient = [getattr(_example(x), "requires_grad", False) for x in results]  # type: ignore[union-attr]
        # A later pass would not repeat an autocast.
        self.is_training = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))

    def __call__(self, *arguments: Any) -> Any:
        if self.is_training:
            return self.module(*arguments)
        return _Recomputed.apply(self, *arguments)  # type: ignore[no-untyped-call]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Differentiable, *arguments: Any) -> tuple[Any, ...]:
        ctx.graph = graph
        ctx.others = [None if torch.is_tensor(x) else x for x in arguments]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in arguments))
        results = [y.detach() if torch.is_tensor(y) else y for y in graph.forward(*arguments)]
        pairs = zip(results, graph.needs_gradient, strict=True)
        ctx.mark_non_differentiable(*(y for y, needs in pairs if torch.is_tensor(y) and not needs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        ctx.graph.is_training = True
        wanted, keeps_graph = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Fresh views, or a gradient would also flow from one argument to another behind it.
            arguments = [
                other if x is None else x.view_as(x) if needs else x
                for x, other, needs in zip(ctx.saved_tensors, ctx.others, wanted, strict=True)
            ]
            results = zip(ctx.graph.module(*arguments), gradients, strict=True)
            pairs = [pair for pair in results if getattr(pair[0], "requires_grad", False)]
        found = iter(
            torch.autograd.grad(
                [y for y, _ in pairs],
                [x for x, needs in zip(arguments, wanted, strict=True) if needs],
                [gradient for _, gradient in pairs],
                create_graph=keeps_graph,
                allow_unused=True,
            )
        )
        return None, *(next(found) if needs else None for needs in wanted)
