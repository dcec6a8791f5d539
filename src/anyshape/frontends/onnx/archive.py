"""Serializes an ONNX model for a saved file: a `ModelProto` whose weights are external data."""

from __future__ import annotations

import math

import numpy as np
import onnx
from onnx import TensorProto

from anyshape.frontends.onnx.tensors import TensorReader, stored_tensors
from anyshape.frontends.source import Archive
from anyshape.graph import Array

_FEWEST_ELEMENTS_OF_A_WEIGHT = 256
_DATA_FIELDS = (
    "raw_data float_data double_data int32_data int64_data uint64_data external_data data_location"
).split()


def archive_of(original: onnx.ModelProto, read: TensorReader) -> Archive:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    weights: dict[str, Array] = {}
    for tensor, may_be_weight in stored_tensors(model):
        is_weight = may_be_weight and math.prod(tensor.dims) >= _FEWEST_ELEMENTS_OF_A_WEIGHT
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if tensor.data_type == TensorProto.STRING or not (is_weight or is_external):
            continue
        data = read.raw(tensor)
        for field in _DATA_FIELDS:
            tensor.ClearField(field)
        if is_weight:
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=str(len(weights)))
            weights[str(len(weights))] = np.frombuffer(data, np.uint8)
        else:
            tensor.raw_data = bytes(data)
    return Archive("onnx", model.SerializeToString(), weights)
