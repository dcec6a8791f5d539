"""What a session says about its model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anyshape.api import Model, TensorInfo

ELEMENT_NAMES = {"float32": "float", "float64": "double", "object": "string"}
_UNDEFINED = "tensor(undefined)"


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def tensor_type(dtype: np.dtype[Any]) -> str:
    return f"tensor({ELEMENT_NAMES.get(dtype.name, dtype.name)})"


def node_arg(model: Model, side: str, name: str, derived: TensorInfo | None) -> NodeArg:
    """Sizes have the names that the file gives them, and are None where it gives none."""
    description = model._provider.interface.description
    kind, shape = description.get(side, {}).get(name, (_UNDEFINED, None))
    if derived is not None and kind.startswith("tensor"):  # sequences and maps have no shape
        if kind == _UNDEFINED:
            kind = tensor_type(derived.dtype)
        if shape is None or len(shape) != len(derived.shape):
            shape = derived.shape
        sizes = zip(shape, derived.shape, strict=True)
        shape = [known if isinstance(known, int) else given for given, known in sizes]
    return NodeArg(name, kind, list(shape or ()))
