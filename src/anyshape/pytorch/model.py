"""A compiled `nn.Module` or `ExportedProgram`, which is called as the module is."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from anyshape.api.model import Model, Stats
from anyshape.api.provider import ProgramProvider
from anyshape.api.saved import save
from anyshape.api.variants import Outline, TensorInfo, Variant, outline_of
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.errors import InputError, ModelError
from anyshape.frontends.signature import DeclaredInput, Signature
from anyshape.pytorch.capture.dynamo import explain, own_error, traced
from anyshape.pytorch.capture.exported import ExportedModule, read_exported
from anyshape.pytorch.capture.structure import (
    Arguments,
    Parameters,
    enlargements,
    leaves,
    replaced,
    tensors_in,
)
from anyshape.pytorch.compiled_graph import CompiledGraph, TorchOptions
from anyshape.pytorch.graph_compiler import GraphCompiler
from anyshape.pytorch.saving import standalone_source
from anyshape.pytorch.tensors import tensor_from
from anyshape.runtime.system import forks

TorchSource = torch.nn.Module | ExportedProgram | str | os.PathLike[str]


class Subject:
    """A module with its example call, whatever it was given as."""

    def __init__(self, source: TorchSource, example: Any, options: TorchOptions) -> None:
        if isinstance(source, str | os.PathLike):
            source = read_exported(source)
        if isinstance(source, ExportedProgram):
            self.module: torch.nn.Module = ExportedModule(source)
            example, self.name = self.module.example, "the exported program"
            self.parameters = Parameters(list(example))
        elif example is None:
            raise ModelError("a module needs example_inputs: a tensor, a tuple, or a dict by name")
        else:
            self.module, self.name = source, type(source).__name__
            self.parameters = Parameters.of(source.forward)
        if not isinstance(example, Mapping):
            example = self.parameters.bind(
                example if isinstance(example, tuple | list) else [example]
            )
        self.example, self.options = replaced(_with_tensors(dict(example)), {}), options
        anything = {
            path: DeclaredInput(np.dtype(bool), (None,) * x.ndim)
            for path, x in tensors_in(self.example).items()
        }
        Signature(anything, options.shapes, general=False)  # it checks the option

    def provider(self, is_saved: bool) -> ProgramProvider:
        """For the flat model that `save` writes, with the weights as they are now."""
        source = standalone_source(self.module, self.parameters, self.example, is_saved)
        shapes = dict(self.options.shapes or {})
        if isinstance(self.module, ExportedModule):
            shapes = self.module.axis_names | shapes
        options = Options.of(shapes, strict=True)
        return ProgramProvider(lambda: source, options, backend_for(self.options.target or "cpu"))


class _RehearsalOver(Exception):
    """Ends a call before it has had any effect."""


class TorchModel(Model):
    """Dynamo finds or traces the graphs for each call. Each has a plain `Model` of its own."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._compiler = subject, GraphCompiler(subject.options, refuses=True)
        backend_for(subject.options.target or "cpu").check_runs_here()
        first = subject.example.get(subject.parameters.name_at(0))
        self._takes_dict = isinstance(first, Mapping)
        self._capture = _Capture(subject, self._compiler)
        self._capture.compile_example()

    @functools.cached_property
    def _flat(self) -> tuple[list[TensorInfo], Outline]:
        provider = self._subject.provider(is_saved=False)
        return provider.interface.required, outline_of(provider.module(Variant()))

    @property
    def inputs(self) -> list[TensorInfo]:
        return list(self._flat[0])

    @property
    def outputs(self) -> list[TensorInfo]:
        return list(self._flat[1].outputs)

    @property
    def constraints(self) -> list[str]:
        return list(self._flat[1].constraints)

    @property
    def stats(self) -> Stats:
        graphs = [graph for each in self._compiler.graphs if (graph := each())]
        each = [model.stats for graph in graphs for model in graph.models]
        return Stats(
            sum(graph.compilations for graph in graphs) + sum(s.compilations - 1 for s in each),
            each[0].kernels if each else 0,
            list(dict.fromkeys(name for stats in each for name in stats.fallbacks)),
            max((stats.arena_bytes for stats in each), default=0),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the trace of the example inputs, with the weights as they are now."""
        with forks.held_off():
            save(self._subject.provider(is_saved=True), path)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        arguments = self._bind(given, named) if given else named
        arguments = _with_tensors(arguments)
        args, kwargs = self._subject.parameters.unbind(arguments)
        is_inference = not torch.is_grad_enabled() or not any(
            x.requires_grad for x in tensors_in(arguments).values()
        )
        try:
            with torch.set_grad_enabled(not is_inference):
                return self._capture.call(*args, **kwargs)
        except Exception as error:
            if own := own_error(error):
                raise own from own.__cause__
            tensors = ", ".join(
                f"{path}: {str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
                for path, x in tensors_in(arguments).items()
            )
            raise InputError(f"{self._subject.name}({tensors}) fails{explain(error)}") from error

    def _bind(self, given: Sequence[Any], named: Arguments) -> Arguments:
        if len(given) == 1 and not named and not self._takes_dict and _is_mapping(given[0]):
            return dict(given[0])
        arguments = self._subject.parameters.bind(given)
        if twice := [name for name in named if name in arguments]:
            raise InputError(f"input {twice[0]!r} is given both by position and by name")
        return arguments | named


class _Capture:
    """The module under Dynamo. A *rehearsal* traces a call, and stops before its first graph."""

    def __init__(self, subject: Subject, graphs: GraphCompiler) -> None:
        self._subject, self._graphs = subject, graphs
        self._rehearsal: list[Callable[[CompiledGraph | None, Sequence[Any]], None]] = []
        rehearsal, parameters = self._rehearsal, subject.parameters
        self._may_trace = may_trace = [True]

        # Dynamo never frees a backend, so these refer neither to the module nor to the model.
        def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
            graphs.note_break(module)
            count, compiled = len(graphs.graphs), graphs(module, inputs)
            graph = graphs.graphs[-1]() if len(graphs.graphs) > count else None

            def run(*arguments: Any) -> Any:
                for stop in rehearsal:
                    stop(graph, arguments)
                return compiled(*arguments)

            return run

        def before_trace(scope: dict[str, Any]) -> None:
            if not may_trace[0]:
                raise _RehearsalOver(False)
            tensors = tensors_in(parameters.bind(scope["args"]) | scope["kwargs"])
            graphs.names = {id(x): path for path, x in tensors.items()}

        def before_eager() -> None:
            graphs.note_skipped()
            for stop in rehearsal:
                stop(None, ())

        self.call = traced(
            subject.module, backend, before_trace=before_trace, before_eager=before_eager
        )

    def compile_example(self) -> None:
        example = self._subject.example
        for arguments in enlargements(example):
            with contextlib.suppress(Exception):  # some size of 0 or 1 is meant as it is
                self._rehearse(arguments, may_trace=True, compiles=False)
                if self._rehearse(example, may_trace=False, compiles=False):
                    break
        try:
            self._rehearse(example, may_trace=True, compiles=True)
        except Exception as error:
            if own := own_error(error):
                raise own from own.__cause__
            raise ModelError(f"{self._subject.name} cannot be traced{explain(error)}") from error

    def _rehearse(self, arguments: Arguments, may_trace: bool, compiles: bool) -> bool:
        """Returns whether a trace holds for the call."""

        def stop(graph: CompiledGraph | None, inputs: Sequence[Any]) -> None:
            if graph and compiles:
                graph.prepare(inputs)
            raise _RehearsalOver(True)

        args, kwargs = self._subject.parameters.unbind(arguments)
        self._rehearsal[:], self._may_trace[0] = [stop], may_trace
        try:
            with torch.no_grad():
                self.call(*args, **kwargs)
        except _RehearsalOver as end:
            return bool(end.args[0])
        finally:
            self._rehearsal[:], self._may_trace[0] = [], True
        raise AssertionError("every call starts with a graph")


def _is_mapping(value: Any) -> bool:
    """Asking an abstract class is slow, and nearly always it is a tensor."""
    return type(value) is not torch.Tensor and isinstance(value, Mapping)


def _with_tensors(arguments: Arguments) -> Arguments:
    """NumPy arrays stand for tensors."""
    for name, value in list(arguments.items()):
        if type(value) is not torch.Tensor:
            arrays = {id(x): tensor_from(x) for _, x in leaves(value) if isinstance(x, np.ndarray)}
            arguments[name] = replaced(value, arrays) if arrays else value
    return arguments
