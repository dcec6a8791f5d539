"""Captures a user's `ExportedProgram`, to be called as it was exported."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from anyshape.errors import ModelError
from anyshape.pytorch.capture.structure import (
    Constant,
    Convention,
    Outcome,
    Slot,
    Tree,
    from_spec,
)
from anyshape.pytorch.capture.tracer import tracer
from anyshape.pytorch.capture.traces import Trace, capture


def read_exported(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        return torch.export.load(path)
    except Exception as error:  # torch raises many kinds for a damaged file
        raise ModelError(f"'{path}' cannot be read as an exported program: {error}") from error


def trace_of(exported: ExportedProgram) -> Trace:
    with tracer("the exported program"):
        return capture(exported, _convention_of(exported))


def parameters_of(exported: ExportedProgram) -> list[str]:
    """The names of the positional arguments, then of the keyword arguments."""
    positional, named = (exported.call_spec.in_spec.child(place) for place in (0, 1))
    signature = exported.module_call_graph[0].signature
    names = list(signature.forward_arg_names or []) if signature else []
    names += [f"args_{place}" for place in range(len(names), positional.num_children)]
    return [*names[: positional.num_children], *named.context]


def _convention_of(exported: ExportedProgram) -> Convention:
    def leaves(specs: Sequence[Any], names: list[str]) -> Callable[[str], Tree]:
        remaining = iter(specs)

        def leaf(path: str) -> Tree:
            argument = next(remaining).arg
            if hasattr(argument, "value"):
                return Constant(argument.value)
            names.append(path)
            return Slot(len(names) - 1, type(argument).__name__ == "TensorArgument")

        return leaf

    signature, (in_spec, out_spec) = exported.graph_signature, exported.call_spec
    inputs: list[str] = []
    outputs: list[str] = []
    leaf = leaves([s for s in signature.input_specs if s.kind == InputKind.USER_INPUT], inputs)
    specs = [*in_spec.child(0).children(), *in_spec.child(1).children()]
    arguments = {
        name: from_spec(spec, name, leaf)
        for name, spec in zip(parameters_of(exported), specs, strict=True)
    }
    leaf = leaves([s for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT], outputs)
    return Convention(arguments, inputs, Outcome(from_spec(out_spec, "", leaf)), outputs)
