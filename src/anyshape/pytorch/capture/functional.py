"""Turns a graph from Dynamo into a functional graph of ATen operators, with AOTAutograd."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.aliasing import written_storages
from anyshape.pytorch.capture.corrections import correct_dynamo, run_aot_autograd
from anyshape.pytorch.capture.decomposition import decompositions

correct_dynamo()


@dataclass(frozen=True)
class FunctionalGraph:
    """Its first results are the new contents of the arguments at `written`."""

    module: fx.GraphModule
    written: list[int]
    static: list[int]  # the arguments that are parameters and buffers
    views: dict[int, int]  # for each result that is a view of an argument, that argument
    copied: Set[int] = frozenset()  # results that are saved for a backward pass, and share nothing

    @property
    def arguments(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> list[Any]:
        return list(self.module.graph.output_node().args[0])  # type: ignore[arg-type]


def compile_functional(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    compiler: Callable[[FunctionalGraph], Any],
    kernels: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    **training: Any,
) -> Any:
    """Returns the compiler's result, wrapped in code that carries out the graph's writes.

    `training` has AOTAutograd's options for a graph that needs gradients, and `kernels` replaces
    composite operators while it is traced.
    """

    def compile_aten(graph: fx.GraphModule, _: Sequence[Any]) -> Any:
        facts = TracingContext.get().fw_metadata
        assert facts is not None
        written = list(facts.mutated_inp_runtime_indices)
        views = {
            place: info.base_idx
            for place, info in enumerate(facts.output_info, len(written))
            if info.output_type.name in ("alias_of_input", "is_input") and info.base_idx is not None
        }
        return compiler(FunctionalGraph(graph, written, list(facts.static_input_indices), views))

    def refuse(*_: Any) -> Any:
        raise UnsupportedError("it needs gradients")

    run = aot_autograd(
        fw_compiler=compile_aten if training else refuse,
        inference_compiler=compile_aten,
        decompositions=decompositions(trains=bool(training)),
        **training,
    )

    def trace() -> Any:
        with kernels():
            return run(module, inputs)

    with plain_operators():
        return run_aot_autograd(trace)


def without_functionalization(module: fx.GraphModule) -> FunctionalGraph | None:
    """A graph that writes to nothing needs one pass, where AOTAutograd takes two slower ones.

    This does not tell weights or views.
    """
    nodes = list(module.graph.nodes)
    inputs = [node.meta["example_value"] for node in nodes if node.op == "placeholder"]
    mode = next((x.fake_mode for x in inputs if isinstance(x, FakeTensor)), None)
    is_flat = all(node.op != "get_attr" for node in nodes)
    if (
        not mode
        or not is_flat
        or written_storages(nodes)
        or any("unbacked_bindings" in n.meta for n in nodes)
    ):
        return None

    def trace() -> fx.GraphModule:
        with mode, enable_python_dispatcher(), fx.traceback.preserve_node_meta():
            return make_fx(lambda *given: fx.Interpreter(module).run(*given), decompositions())(
                *inputs
            )

    with plain_operators():
        graph = run_aot_autograd(trace)
    operators = (node.target for node in graph.graph.nodes if isinstance(node.target, OpOverload))
    is_pure = not any(each._schema.is_mutable for each in operators)
    return FunctionalGraph(graph, [], [], {}) if is_pure else None


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """torch picks among its own kernels by the sizes, and a trace would guard on the choice."""
    shapes = vars(torch._meta_registrations)
    with contextlib.ExitStack() as modes:
        modes.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        modes.enter_context(torch.backends.nnpack.flags(enabled=False))
        if "div_rtn" in shapes:  # torch 2.11 floors by asking for the remainder: a guard on parity
            modes.enter_context(mock.patch.dict(shapes, div_rtn=operator.floordiv))
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
            modes.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield
