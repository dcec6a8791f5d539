"""Strings, sequences and maps, for commands that draw, print, save and compare arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anyshape.frontends.boundary import STRING, Composite
from anyshape.graph.dtypes import Array
from anyshape.runtime.dtypes import dtype_named

_OPEN_SIZE = 16


def as_arrays(values: Mapping[str, Any]) -> dict[str, Array]:
    """A sequence becomes `NAME.0` and so on. Maps become values by sorted key, and `NAME.keys`."""
    arrays: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            keys = sorted(value)
            arrays |= {name: np.array([value[k] for k in keys]), f"{name}.keys": np.array(keys)}
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            keys = sorted(value[0])
            rows = [[row[key] for key in keys] for row in value]
            arrays |= {name: np.array(rows), f"{name}.keys": np.array(keys)}
        elif isinstance(value, list):
            arrays |= as_arrays({f"{name}.{at}": each for at, each in enumerate(value)})
        else:
            arrays[name] = value.astype(str) if value.dtype == object else value
    return arrays


def draw(
    composite: Composite,
    shape: Sequence[int],
    strings: Sequence[str],
    generator: np.random.Generator,
) -> Any:
    """A random input. Its strings are among the model's own `strings`, so that lookups hit."""

    def tensor(dtype: str, sizes: Sequence[int]) -> Array:
        if dtype == STRING:
            return generator.choice(np.array(strings or ["a", "b"], object), sizes)
        return generator.integers(0, 2, sizes).astype(dtype_named(dtype))

    if composite.kind == "strings":
        return tensor(STRING, shape)
    if composite.kind == "sequence":
        declared = (None,) if composite.shape is None else composite.shape
        sizes = [_OPEN_SIZE if size is None else size for size in declared]
        return [tensor(composite.dtype, sizes) for _ in range(shape[0])]
    keys, values = (tensor(x, [_OPEN_SIZE]).tolist() for x in (composite.key, composite.dtype))
    return dict(zip(keys, values, strict=True))
