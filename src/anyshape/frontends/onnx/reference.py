"""The fallback for rare operators: the NumPy reference implementations of the onnx package."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from anyshape.dims import Size
from anyshape.frontends.onnx import functions
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.graph import Array, DType, Value
from anyshape.primitives.base import DataError
from anyshape.primitives.sources import SMALL_CONSTANT

_BY_DOMAIN = {
    "": "Det TfIdfVectorizer",
    "ai.onnx.preview.training": "Adagrad Adam Momentum",
}
OPERATORS = frozenset((d, name) for d, names in _BY_DOMAIN.items() for name in names.split())


def run_reference(n: NodeContext) -> Sequence[Value | None]:
    """Converts a node to a reported fallback, whose result types come from ONNX's inference."""
    from onnx.reference import ReferenceEvaluator

    node = n.resolved_proto()
    node.input[:] = [f"x{i}" if x else "" for i, x in enumerate(n.inputs)]
    operands = {name: n[position] for position, name in enumerate(node.input) if name}
    names = [name for name in node.output if name]
    types = _result_types(n, node, operands)
    opsets = {"": n.scope.opset_of(""), node.domain: n.opset}
    evaluator = ReferenceEvaluator(_graph_of(node), opsets=opsets)

    def run(*arrays: Array) -> Sequence[Array]:
        try:
            results = evaluator.run(names, dict(zip(operands, arrays, strict=True)))
        except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise DataError(str(error)) from error
        return [np.asarray(r, dtype) for r, (dtype, _) in zip(results, types, strict=True)]

    results = iter(n.fallback(run, list(operands.values()), types))
    return [next(results) if name else None for name in node.output]


def _graph_of(node: onnx.NodeProto) -> onnx.GraphProto:
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name]
        for names in (node.input, node.output)
    )
    return onnx.helper.make_graph([node], node.op_type, inputs, outputs)


def _result_types(
    n: NodeContext, node: onnx.NodeProto, operands: dict[str, Value]
) -> list[tuple[DType, Sequence[Size | None]]]:
    schema = functions.find_schema(functions.canonical_domain(node.domain), n.op_type, n.opset)
    assert schema is not None
    known = {
        name: onnx.numpy_helper.from_array(x.constant)
        for name, x in operands.items()
        if x.constant is not None and x.constant.size <= SMALL_CONSTANT
    }
    given = {name: functions.type_proto(x) for name, x in operands.items()}
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, given, known)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        n.expect(False, " ".join(str(error).split()))
    sizes = {str(size): size for x in operands.values() for size in x.shape}
    types: list[tuple[DType, Sequence[Size | None]]] = []
    for name in filter(None, node.output):
        tensor = inferred.get(name, onnx.TypeProto()).tensor_type
        if not tensor.HasField("shape"):
            n.unsupported("a result whose rank ONNX cannot infer")
        shape = [
            dim.dim_value if dim.HasField("dim_value") else sizes.get(dim.dim_param)
            for dim in tensor.shape.dim
        ]
        types.append((numpy_dtype(tensor.elem_type, n.facts.origin), shape))
    return types
