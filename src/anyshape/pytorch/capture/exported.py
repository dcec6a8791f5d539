"""Opens an `ExportedProgram` as a module that checks its constraints, with an example call."""

from __future__ import annotations

import copy
import os
import re
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils import _pytree as pytree

from anyshape.errors import ModelError
from anyshape.pytorch.capture.layouts import hint
from anyshape.pytorch.capture.structure import Arguments, tensors_in


def read_exported(path: str | os.PathLike[str]) -> ExportedProgram:
    try:
        return torch.export.load(path)
    except Exception as error:  # torch raises many kinds for a damaged file
        raise ModelError(f"'{path}' cannot be read as an exported program: {error}") from error


class ExportedModule(torch.nn.Module):
    """Takes each argument by position or by name, however it was passed to `export`."""

    def __init__(self, exported: ExportedProgram) -> None:
        super().__init__()
        traced = _traced_inputs(exported)
        args, kwargs = pytree.tree_unflatten(
            list(map(_example, traced)), exported.call_spec.in_spec
        )
        exported = copy.copy(exported)
        exported.example_inputs = args, kwargs  # without them, the module would check nothing
        # torch's tracer repeats in some guards that it took a free size not to be 0 or 1.
        guards = exported._guards_code
        free = [tie[1] for guard in guards if (tie := re.fullmatch(r"L\[[^ ]* == (.*)", guard))]
        repeated = {f"{size} != {small}" for size in free for small in (0, 1)}
        exported._guards_code = [guard for guard in guards if guard not in repeated]
        self.program = exported.module()
        signature = exported.module_call_graph[0].signature
        given = list(signature.forward_arg_names or []) if signature else []
        self.positional = [*given, *(f"args_{n}" for n in range(len(given), len(args)))][
            : len(args)
        ]
        self.example: Arguments = dict(zip(self.positional, args, strict=True)) | kwargs
        fakes = dict(zip(map(id, pytree.tree_leaves((args, kwargs))), traced, strict=True))
        # The names that `torch.export.Dim` gave to each input's axes.
        self.axis_names = {
            path: list(map(_given_name, fakes[id(x)].shape))
            for path, x in tensors_in(self.example).items()
        }

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        count = len(self.positional)
        named = dict(zip(list(self.example)[count:], args[count:], strict=False))
        return self.program(*args[:count], **named, **kwargs)


def _traced_inputs(exported: ExportedProgram) -> list[Any]:
    nodes = exported.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if hasattr(spec.arg, "value") else node.meta["val"]
        for spec, node in zip(exported.graph_signature.input_specs, nodes, strict=True)
        if spec.kind == InputKind.USER_INPUT
    ]


def _example(traced: Any) -> Any:
    if isinstance(traced, torch.Tensor):
        return torch.zeros(
            [hint(size) or 0 for size in traced.shape], dtype=traced.dtype, device=traced.device
        )
    return DynamicInt(hint(traced) or 0) if isinstance(traced, torch.SymInt) else traced


def _given_name(size: int | torch.SymInt) -> str | None:
    if isinstance(size, int):
        return None
    environment = size.node.shape_env
    sources = environment.var_to_sources.get(size.node.expr, ())
    names = (environment.source_name_to_debug_name.get(source.name, "") for source in sources)
    return next((name for name in names if name.isidentifier()), None)
