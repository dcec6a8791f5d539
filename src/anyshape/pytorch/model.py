"""A compiled `nn.Module` or `ExportedProgram`, which is called as the module is."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anyshape.api.model import Model, Stats
from anyshape.api.saved import save
from anyshape.api.variants import Outline, TensorInfo, Variant, outline_of
from anyshape.backends.selection import backend_for
from anyshape.errors import InputError, ModelError
from anyshape.pytorch.arrays import tensors_for_arrays, with_tensors
from anyshape.pytorch.capture.dynamo import explain, own_error
from anyshape.pytorch.capture.structure import (
    Arguments,
    tensors_in,
)
from anyshape.pytorch.graph_compiler import GraphCompiler
from anyshape.pytorch.rehearsal import Rehearsal
from anyshape.pytorch.subject import Subject
from anyshape.runtime.system import forks


class TorchModel(Model):
    """Dynamo finds or traces the graphs for each call. Each has a plain `Model` of its own."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._compiler = subject, GraphCompiler(subject.options, refuses=True)
        backend_for(subject.options.target or "cpu").check_runs_here()
        first = subject.example.get(subject.parameters.name_at(0))
        self._takes_dict = isinstance(first, Mapping)
        rehearsal = Rehearsal(self._compiler, subject.parameters)
        self._call = rehearsal.traced(subject.module)
        try:
            rehearsal.compile(self._call, subject.example)
        except Exception as error:
            if own := own_error(error):
                raise own from own.__cause__
            raise ModelError(f"{subject.name} cannot be traced{explain(error)}") from error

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
        if not (tensors := tensors_for_arrays(arguments)):
            return self._call_with(arguments)
        with with_tensors(arguments, tensors) as converted:
            return self._call_with(converted)

    def _call_with(self, arguments: Arguments) -> Any:
        args, kwargs = self._subject.parameters.unbind(arguments)
        is_inference = not torch.is_grad_enabled() or not any(
            x.requires_grad for x in tensors_in(arguments).values()
        )
        try:
            with torch.set_grad_enabled(not is_inference):
                return self._call(*args, **kwargs)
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


def _is_mapping(value: Any) -> bool:
    """Asking an abstract class is slow, and nearly always it is a tensor."""
    return type(value) is not torch.Tensor and isinstance(value, Mapping)
