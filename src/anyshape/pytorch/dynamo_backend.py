"""The Dynamo backend, `torch.compile(module, backend="anyshape")`, found by an entry point."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx
from torch._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator

from anyshape.errors import ModelError
from anyshape.pytorch.compiled_graph import TorchOptions
from anyshape.pytorch.graph_compiler import GraphCompiler
from anyshape.runtime.system.cores import thread_count

_OPTIONS = ("precision", "frozen", "threads")


class _Backend:
    __name__ = "anyshape"

    def __init__(self) -> None:
        self._compilers = weakref.WeakKeyDictionary[Any, GraphCompiler]()

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        self._compilers.clear()

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        options: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> Any:
        given = dict(options or {})
        if unknown := [name for name in given if name not in _OPTIONS]:
            raise ModelError(f"unknown option {unknown[0]!r}: anyshape takes {list(_OPTIONS)}")
        if given.get("threads") is not None:
            given["threads"] = thread_count(given["threads"])
        chosen, function = TorchOptions(**given), _compiled_function()
        if function not in self._compilers or self._compilers[function].options != chosen:
            self._compilers[function] = GraphCompiler(chosen)
        return self._compilers[function](module, inputs)


backend = _Backend()


def _compiled_function() -> Any:
    """The outermost `torch.compile` that is running, whatever graphs its breaks lead to."""
    found = InstructionTranslator.current_tx().f_code
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(eval_frame) and {"fn", "self"} <= frame.f_locals.keys():
            found = frame.f_locals["self"]
    return found
