"""What `compile` is given from PyTorch, as a module with an example call."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from anyshape.api.provider import ProgramProvider
from anyshape.backends.selection import backend_for
from anyshape.compiler import Options
from anyshape.errors import ModelError
from anyshape.frontends.aten.archive import AtenSource
from anyshape.frontends.signature import DeclaredInput, Signature
from anyshape.pytorch.arrays import tensors_for_arrays
from anyshape.pytorch.capture.exported import ExportedModule, read_exported
from anyshape.pytorch.capture.structure import (
    Parameters,
    replaced,
    tensors_in,
)
from anyshape.pytorch.compiled_graph import TorchOptions
from anyshape.pytorch.saving import standalone_source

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
        self.example, self.options = (
            replaced(dict(example), tensors_for_arrays(dict(example))),
            options,
        )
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
        shapes = self._axes_of_mask(source) | shapes
        options = Options.of(shapes, True, self.options.skip_padding, self.options.precision)
        return ProgramProvider(lambda: source, options, backend_for(self.options.target or "cpu"))

    def _axes_of_mask(self, source: AtenSource) -> dict[str, list[str | None]]:
        """Gives the mask's axes to the inputs that it goes with, which a trace need not equate."""
        tensors, types = tensors_in(self.example), source.signature(None)
        if not (mask := self.options.skip_padding) or mask not in types.keys() & tensors.keys():
            return {}
        names = [None if isinstance(size, int) else str(size) for size in types[mask].shape]
        return {
            path: [*names, *[None] * (x.ndim - 2)]
            for path, x in tensors.items()
            if path in types and x.shape[:2] == tensors[mask].shape
        }
