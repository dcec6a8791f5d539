"""An ONNX model as a saved model carries it: a `ModelProto` whose weights are external data."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import NodeProto, TensorProto

from anyshape.frontends.onnx.ordering import subgraphs
from anyshape.frontends.onnx.tensors import TensorReader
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
    for tensor, may_be_weight in _tensors_of_model(model):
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


def _tensors_of_model(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Each tensor, and whether it is read by us alone. Fallbacks need their attributes inline."""
    yield from _tensors_of_graph(model.graph)
    for function in model.functions:
        yield from _tensors_of_nodes(function.node)
        for attribute in function.attribute_proto:
            yield from ((tensor, False) for tensor in _tensors_of_attribute(attribute))


def _tensors_of_graph(graph: onnx.GraphProto) -> Iterator[tuple[TensorProto, bool]]:
    yield from ((tensor, True) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values, True), (sparse.indices, True))
    yield from _tensors_of_nodes(graph.node)


def _tensors_of_nodes(nodes: Iterable[NodeProto]) -> Iterator[tuple[TensorProto, bool]]:
    for node in nodes:
        is_constant = node.op_type == "Constant" and not node.domain
        for attribute in node.attribute:
            yield from ((tensor, is_constant) for tensor in _tensors_of_attribute(attribute))
        for graph in subgraphs(node):
            yield from _tensors_of_graph(graph)


def _tensors_of_attribute(attribute: onnx.AttributeProto) -> Iterator[TensorProto]:
    yield from attribute.tensors
    if attribute.HasField("t"):
        yield attribute.t
    if attribute.HasField("sparse_tensor"):
        yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
