"""`anyshape.accelerate`, which compiles a module's `forward` in place."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from anyshape.errors import ModelError
from anyshape.pytorch.capture.dynamo import traced
from anyshape.pytorch.compiled_graph import TorchOptions
from anyshape.pytorch.graph_compiler import GraphCompiler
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
    replaced = vars(module).get("forward")
    if isinstance(replaced, _Forward):
        replaced = replaced.replaced
    count = None if threads is None else thread_count(threads)
    options = TorchOptions(frozen, count, precision=precision)
    forward = _Forward(module, replaced, options)
    vars(module).update(forward=forward, __getstate__=forward.state)
    return module


class _Forward:
    """Stands for a bound `forward`. `replaced` is what the instance had in place of its class's."""

    def __init__(
        self, module: torch.nn.Module, replaced: Callable[..., Any] | None, options: TorchOptions
    ) -> None:
        self._module, self.replaced = module, replaced
        self.__wrapped__ = replaced or types.MethodType(type(module).forward, module)
        self.__name__, self.__doc__ = "forward", inspect.getdoc(self.__wrapped__)
        self.compiler = compiler = GraphCompiler(options)

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            compiler.note_break(graph)
            return compiler(graph, inputs)

        self._compiled = traced(self.__wrapped__, backend, before_eager=compiler.note_skipped)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or _is_traced():  # an outer trace takes in this module too
            return self.__wrapped__(*args, **kwargs)
        return self._compiled(*args, **kwargs)

    def state(self) -> dict[str, Any]:
        """A copy or a pickle is the plain module, or it would run this one's `forward`."""
        kind: Any = type(self._module)
        state = dict(kind.__getstate__(self._module))
        del state["forward"], state["__getstate__"]
        return state | ({"forward": self.replaced} if self.replaced else {})


def _is_traced() -> bool:
    return bool(torch._C._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing())
