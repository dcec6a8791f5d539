"""Compiles a module ahead of its first call, by calls that stop before they have any effect."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from anyshape.pytorch.capture.dynamo import traced
from anyshape.pytorch.capture.structure import Arguments, Parameters, enlargements, tensors_in
from anyshape.pytorch.graph_compiler import GraphCompiler


class _Goal(enum.Enum):
    LOOK_UP = enum.auto()  # a trace, and make none
    TRACE = enum.auto()
    COMPILE = enum.auto()


class _Stop(BaseException):
    def __init__(self, is_traced: bool) -> None:
        self.is_traced = is_traced


class Rehearsal:
    """Dynamo never frees a backend, so this one refers neither to the module nor to its model."""

    def __init__(self, compiler: GraphCompiler, parameters: Parameters) -> None:
        self._compiler, self._parameters = compiler, parameters
        self._goal: _Goal | None = None  # or the call is real

    def traced(self, module: torch.nn.Module) -> Callable[..., Any]:
        return traced(
            module, self._backend, before_trace=self._before_trace, before_eager=self._before_eager
        )

    def compile(self, call: Callable[..., Any], example: Arguments) -> None:
        """Compiles the most general trace that holds for the example."""
        for arguments in enlargements(example):
            with contextlib.suppress(Exception):  # some size of 0 or 1 is meant as it is
                self._rehearse(call, arguments, _Goal.TRACE)
                if self._rehearse(call, example, _Goal.LOOK_UP):
                    break
        self._rehearse(call, example, _Goal.COMPILE)

    def _rehearse(self, call: Callable[..., Any], arguments: Arguments, goal: _Goal) -> bool:
        args, kwargs = self._parameters.unbind(arguments)
        self._goal = goal
        try:
            with torch.no_grad():
                call(*args, **kwargs)
        except _Stop as stop:
            return stop.is_traced
        finally:
            self._goal = None
        raise AssertionError("every call starts with a graph")

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._compiler.note_break(module)
        count, compiled = len(self._compiler.graphs), self._compiler(module, inputs)
        graphs = [graph for each in self._compiler.graphs[count:] if (graph := each())]

        def run(*arguments: Any) -> Any:
            if self._goal is None:
                return compiled(*arguments)
            for graph in graphs if self._goal is _Goal.COMPILE else ():
                graph.prepare(arguments)
            raise _Stop(is_traced=True)

        return run

    def _before_trace(self, scope: dict[str, Any]) -> None:
        if self._goal is _Goal.LOOK_UP:
            raise _Stop(is_traced=False)
        self._compiler.names.clear()
        for path, x in tensors_in(self._parameters.bind(scope["args"]) | scope["kwargs"]).items():
            self._compiler.names[x] = path

    def _before_eager(self) -> None:
        self._compiler.note_skipped()
        if self._goal:
            raise _Stop(is_traced=False)
