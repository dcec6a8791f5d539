"""Reads and checks the inputs that an ONNX model declares."""

from __future__ import annotations

from collections import Counter

import onnx

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.frontends.signature import DeclaredInput, Dimension

_PLACEHOLDERS = frozenset(["", "?", "*", "-1", "None", "unk", "unknown"])


def check_interface(graph: onnx.GraphProto) -> None:
    """Checks the names of inputs, outputs and sizes, which callers rely on.

    Protobuf gives bytes for text that is not UTF-8.
    """
    for info in (*graph.input, *graph.output):
        for name in (info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim)):
            if not isinstance(name, str):
                raise ModelError(f"the name {name!r} is not UTF-8")
        if not info.name:
            raise ModelError("an input or output of the model has no name")
    for name, count in Counter(info.name for info in graph.input).items():
        if count > 1:
            raise ModelError(f"the model has {count} inputs named '{name}'")


def declared_input(info: onnx.ValueInfoProto, default: onnx.TensorProto | None) -> DeclaredInput:
    owner = f"input '{info.name}'"
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        what = (kind or "unknown").removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"{owner} is of kind {what}, which is not supported")
    dtype = numpy_dtype(info.type.tensor_type.elem_type, owner)
    dimensions = declared_dimensions(info.type)
    if dimensions is None and default is not None:
        dimensions = tuple(default.dims)
    return DeclaredInput(dtype, dimensions)


def declared_dimensions(declared: onnx.TypeProto) -> tuple[Dimension, ...] | None:
    tensor = declared.tensor_type
    return tuple(map(_dimension, tensor.shape.dim)) if tensor.HasField("shape") else None


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.strip() in _PLACEHOLDERS else dim.dim_param
