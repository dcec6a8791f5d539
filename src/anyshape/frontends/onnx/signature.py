"""The inputs that an ONNX model declares."""

from __future__ import annotations

import onnx

from anyshape.errors import UnsupportedError
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.frontends.signature import DeclaredInput, Dimension

_PLACEHOLDERS = frozenset(["", "?", "*", "-1", "None", "unk", "unknown"])


def declared_input(info: onnx.ValueInfoProto, default: onnx.TensorProto | None) -> DeclaredInput:
    owner = f"input '{info.name}'"
    kind = info.type.WhichOneof("value")
    if kind != "tensor_type":
        what = (kind or "unknown").removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"{owner} is of kind {what}, but only tensors are supported")
    tensor = info.type.tensor_type
    dtype = numpy_dtype(tensor.elem_type, owner)
    if not tensor.HasField("shape"):
        return DeclaredInput(dtype, None if default is None else tuple(default.dims))
    return DeclaredInput(dtype, tuple(map(_dimension, tensor.shape.dim)))


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.strip() in _PLACEHOLDERS else dim.dim_param
