"""Chooses the traces that a saved model holds, since it cannot trace again."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils import _pytree as pytree

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.aten.archive import AtenSource
from anyshape.frontends.aten.program import Program
from anyshape.pytorch.capture.dynamo import explain, own_error
from anyshape.pytorch.capture.standalone import Trace, trace_call
from anyshape.pytorch.capture.structure import (
    Arguments,
    Parameters,
    blank,
    enlargements,
    leaves,
    replaced,
    tensors_in,
)
from anyshape.pytorch.tensors import host_arrays

# A saved model tries at most this many more traces for sizes of 0 and 1.
_MOST_ATTEMPTS = 12


def standalone_source(
    module: torch.nn.Module, parameters: Parameters, example: Arguments, is_saved: bool
) -> AtenSource:
    """The most general trace that holds for the example.

    If it `is_saved`, with alternatives for the sizes of 0 and 1 that its guards exclude.
    """
    traces = _Traces(module, parameters)
    example = pytree.tree_map(_blanked, example)  # leaf by leaf, so that no two inputs are one
    main, arguments = traces.most_general(example)
    if is_saved and main.changed:
        warnings.warn(
            f"forward changes {', '.join(dict.fromkeys(main.changed))}, which a saved model does "
            "not keep from one call to the next. State belongs in a buffer or in an argument",
            stacklevel=3,
        )
    program = main.program.copy()
    if is_saved and (others := traces.for_small_sizes(main, arguments)):
        program["alternatives"] = [
            {"inputs": p["inputs"], "guards": p["guards"], "graph": p["graph"]}
            for p in (trace.program for trace in others)
        ]
    return AtenSource(program, host_arrays(traces.weights))


def _blanked(value: Any) -> Any:
    return replaced(value, {id(x): blank(x, x.shape) for x in tensors_in(value).values()})


class _Traces:
    def __init__(self, module: torch.nn.Module, parameters: Parameters) -> None:
        self._module, self._parameters = module, parameters
        self.weights: dict[str, torch.Tensor] = {}

    def most_general(self, example: Arguments) -> tuple[Trace, Arguments]:
        for arguments in enlargements(example):
            try:
                if _holds(trace := self._trace(arguments), example):
                    return trace, arguments
            except ModelError:
                continue  # some size of 0 or 1 is meant as it is
        return self._trace(example), example

    def for_small_sizes(self, main: Trace, arguments: Arguments) -> list[Trace]:
        """Only a trace with the same inputs and the same ranks of outputs can be an alternative."""
        traces, waiting, attempts = [main], list(_with_a_small_size(main, arguments)), 0
        while waiting and attempts < _MOST_ATTEMPTS:
            call = waiting.pop(0)
            if holding := next((trace for trace in traces if _holds(trace, call)), None):
                waiting += _with_a_small_size(holding, call)
                continue
            attempts += 1
            try:
                trace = self._trace(call)
                AtenSource(trace.program, host_arrays(self.weights)).to_module()
            except ModelError:
                continue
            if _interface(trace) == _interface(main):
                traces.append(trace)
                waiting += _with_a_small_size(trace, call)
        return traces[1:]

    def _trace(self, arguments: Arguments) -> Trace:
        try:
            return trace_call(self._module, self._parameters, arguments, self.weights)
        except (TorchDynamoException, UnsupportedError) as error:
            own, name = own_error(error), type(self._module).__name__
            cause = f": {own}" if own else explain(error)
            raise UnsupportedError(f"{name} cannot be traced as one graph{cause}") from error


def _interface(trace: Trace) -> Any:
    return [x["name"] for x in trace.program["inputs"]], trace.program["outputs"], trace.ranks


def _holds(trace: Trace, arguments: Arguments) -> bool:
    return holds_for(trace.program, dict(leaves(arguments)))


def holds_for(program: Program, given: Mapping[str, Any]) -> bool:
    """The guards are evaluated, so they must come from torch and never from a user's file."""
    inputs = program["inputs"]
    sizes = {entry["holds"]: int(given[entry["name"]]) for entry in inputs if "holds" in entry}
    for entry in inputs:
        shape = getattr(given.get(entry["name"]), "shape", ())
        for size, actual in zip(entry["shape"], shape, strict=False):
            if actual != (size if isinstance(size, int) else sizes.setdefault(size, actual)):
                return False
    scope = {"math": math, "torch": torch}
    return all(eval(guard, scope, sizes) for guard in program["guards"])


def _with_a_small_size(trace: Trace, arguments: Arguments) -> Iterator[Arguments]:
    """Yields the call with one more of the trace's symbols at 1, and at 0."""
    tensors = tensors_in(arguments)
    sizes = {
        path: [getattr(getattr(size, "node", None), "expr", size) for size in shape]
        for path, shape in trace.sizes.items()
    }
    values = {
        size: actual
        for path, shape in sizes.items()
        for size, actual in zip(shape, tensors[path].shape, strict=True)
        if getattr(size, "is_symbol", False)
    }
    for small in (1, 0):
        # Sizes that are equal in the call are nearly always meant to be.
        for old in dict.fromkeys(value for value in values.values() if value > 1):
            new = {symbol: small if value == old else value for symbol, value in values.items()}
            shapes = {
                path: [n if isinstance(n, int) else n.xreplace(new) for n in shape]
                for path, shape in sizes.items()
            }
            if all(n >= 0 and n == int(n) for shape in shapes.values() for n in shape):
                yield replaced(
                    arguments,
                    {
                        id(tensors[p]): blank(tensors[p], list(map(int, s)))
                        for p, s in shapes.items()
                    },
                )
