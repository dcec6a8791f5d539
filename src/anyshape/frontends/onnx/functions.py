"""ONNX operator schemas, and the function bodies that define operators in terms of others."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx
from onnx.defs import OpSchema

from anyshape.frontends.onnx.tensors import onnx_dtype
from anyshape.graph import Value


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opset_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {canonical_domain(entry.domain): entry.version for entry in imports}


def find_schema(domain: str, name: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def type_proto(value: Value | None) -> onnx.TypeProto:
    """The type of `value`, with each symbolic size as its text."""
    if value is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx_dtype(value.dtype), shape)


def standard_body(
    schema: OpSchema, opset: int, node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto:
    """The body for this node, with the schema's defaults. It has no nodes if ONNX cannot tell."""

    def closest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            closest(schema.context_dependent_function_opset_versions),  # type: ignore[attr-defined]
            node.SerializeToString(),
            [type_proto(value).SerializeToString() for value in inputs],
        )
    else:
        data = schema.get_function_with_opset_version(closest(schema.function_opset_versions))  # type: ignore[attr-defined]
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.name)
    return body
