"""A model's metadata and declared types, as plain data. It is only passed on, never trusted."""

from __future__ import annotations

from typing import Any

import onnx

_ELEMENT_NAMES = {code: name.lower() for name, code in onnx.TensorProto.DataType.items()}


def describe_model(model: onnx.ModelProto) -> dict[str, Any]:
    graph = model.graph
    return {
        "metadata": {
            "producer_name": model.producer_name,
            "graph_name": graph.name,
            "domain": model.domain,
            "description": model.doc_string,
            "graph_description": graph.doc_string,
            "version": model.model_version if model.HasField("model_version") else 2**63 - 1,
            "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
        },
        "inputs": dict(map(_declaration, graph.input)),
        "outputs": dict(map(_declaration, graph.output)),
    }


def _declaration(info: onnx.ValueInfoProto) -> tuple[str, tuple[str, list[Any] | None]]:
    tensor = info.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return info.name, (_spelled(info.type), shape if tensor.HasField("shape") else None)


def _spelled(declared: onnx.TypeProto) -> str:
    """As ONNX's schemas and onnxruntime spell a type."""
    if declared.HasField("sequence_type"):
        return f"seq({_spelled(declared.sequence_type.elem_type)})"
    if declared.HasField("map_type"):
        key = _ELEMENT_NAMES.get(declared.map_type.key_type, "undefined")
        return f"map({key},{_spelled(declared.map_type.value_type)})"
    return f"tensor({_ELEMENT_NAMES.get(declared.tensor_type.elem_type, 'undefined')})"
