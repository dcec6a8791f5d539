"""`anyshape.accelerate`, which compiles a module's `forward` in place."""

from __future__ import annotations

import contextlib
import inspect
import sys
import types
from typing import Any, TypeVar

import torch

from anyshape.errors import ModelError
from anyshape.pytorch.capture.dynamo import traced
from anyshape.pytorch.compiled_graph import TorchOptions
from anyshape.pytorch.graph_compiler import GraphCompiler
from anyshape.pytorch.pretrained.watch import Transparent, is_eager
from anyshape.runtime.system.cores import thread_count

ModuleType = TypeVar("ModuleType", bound=torch.nn.Module)


def accelerate(
    module: ModuleType, *, precision: str = "full", frozen: bool = False, threads: int | None = None
) -> ModuleType:
    """Makes a module run on anyshape from its next call on, and returns it.

    Its weights are read in place, unless `frozen`, which packs a copy, as does a `precision` below
    "full". It uses as many threads as torch, unless `threads` is given.
    """
    if not isinstance(module, torch.nn.Module):
        raise ModelError(f"accelerate takes an nn.Module, not {type(module).__name__}")
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):  # which cannot be traced
        accelerate(module.module, precision=precision, frozen=frozen, threads=threads)
        return module
    count = None if threads is None else thread_count(threads)
    options = TorchOptions(frozen, count, precision=precision)
    compiler, library = GraphCompiler(options), sys.modules.get("transformers.modeling_utils")
    is_pretrained = library is not None and isinstance(module, library.PreTrainedModel)
    parts: list[Any] = [module]
    if is_pretrained and parts[0].config.is_encoder_decoder:  # `generate` calls it by itself
        parts.append(parts[0].get_encoder())
    for part in parts:
        forward = _Forward(part, compiler, is_pretrained)
        vars(part).update(forward=forward, __getstate__=forward.state)
    return module


class _Forward(Transparent):
    """Stands for a bound `forward`. `replaced` is what the instance had in place of its class's."""

    def __init__(self, module: torch.nn.Module, compiler: GraphCompiler, is_pretrained: bool):
        replaced = vars(module).get("forward")
        replaced = replaced.replaced if isinstance(replaced, _Forward) else replaced
        self._module, self.replaced = module, replaced
        self.__wrapped__ = replaced or types.MethodType(type(module).forward, module)
        self.__name__, self.__doc__ = "forward", inspect.getdoc(self.__wrapped__)
        with contextlib.suppress(ValueError):  # `generate` asks for it in every step
            self.__signature__ = inspect.signature(self.__wrapped__)
        self.compiler = compiler

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            compiler.note_break(graph)
            return compiler(graph, inputs)

        self._compiled = traced(self.__wrapped__, backend, before_eager=compiler.note_skipped)
        if is_pretrained:
            from anyshape.pytorch.pretrained.forward import PretrainedForward

            self._compiled = PretrainedForward(module, self.__wrapped__, self._compiled, compiler)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (
            torch.compiler.is_dynamo_compiling() or _is_traced() or is_eager()
        ):  # an outer trace takes it in
            return self.__wrapped__(*args, **kwargs)
        return self._compiled(*args, **kwargs)

    def state(self) -> dict[str, Any]:
        """A copy or a pickle is the plain module, or it would run this one's `forward`."""
        kind: Any = type(self._module)
        state = dict(kind.__getstate__(self._module))
        del state["forward"], state["__getstate__"]
        return state | ({"forward": self.replaced} if self.replaced else {})


def _is_traced() -> bool:
    is_symbolic = torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    return bool(torch._C._is_tracing() or torch.compiler.is_exporting() or is_symbolic)
