"""Weights that are given beside a model, and replace its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import TensorProto

from anyshape.errors import ModelError
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.graph import Array


@dataclass(frozen=True)
class Replacements:
    """Initializers by name, and the contents of external data files. None of them may change."""

    initializers: Mapping[str, Array] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)

    def apply(self, model: onnx.ModelProto) -> None:
        """Turns each replaced initializer into external data, which `reader` serves."""
        stored = {tensor.name: tensor for tensor in model.graph.initializer}
        for number, (name, array) in enumerate(self.initializers.items()):
            if (tensor := stored.get(name)) is None:
                raise ModelError(f"the main graph has no initializer '{name}' to replace")
            dtype, shape = numpy_dtype(tensor.data_type, f"tensor '{name}'"), list(tensor.dims)
            if (dtype, shape) != (array.dtype, list(array.shape)):
                raise ModelError(
                    f"initializer '{name}' is {dtype}{shape}, "
                    f"so {array.dtype}{list(array.shape)} cannot replace it"
                )
            tensor.CopyFrom(TensorProto(name=name, data_type=tensor.data_type, dims=shape))
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=_location(number))

    def reader(self, others: Callable[[str], Any] | None) -> Callable[[str], Any]:
        """Returns a function from a location to its bytes, which asks `others` for the rest."""
        given: dict[str, Any] = dict(self.files)
        for number, array in enumerate(self.initializers.values()):
            given[_location(number)] = array.reshape(-1).view("u1")

        def read(location: str) -> Any:
            if location in given:
                return given[location]
            if others is None:
                raise ValueError(f"its data is in '{location}', so give the model by its path")
            return others(location)

        return read


def _location(number: int) -> str:
    return f"<replacement {number}>"
