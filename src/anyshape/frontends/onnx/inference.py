"""Symbolic shape inference: writes the shape of every tensor into an ONNX model."""

from __future__ import annotations

import onnx

from anyshape.errors import ModelError
from anyshape.frontends.onnx.source import Conversion, OnnxSource
from anyshape.frontends.onnx.tensors import onnx_dtype
from anyshape.frontends.source import NeedsValuesError
from anyshape.graph import TensorType


def infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` with the type of every tensor of its main graph.

    A dynamic dimension is a Python expression over the inputs' dimension names, with `bcast(a, b)`
    for an unproved broadcast and `u0`, `u1`, ... for sizes that depend on data. The expressions
    assume what `compile` does at first: that axes of one name agree, that a pool's window fits, and
    that a computed size is not 0 where ONNX gives 0 another meaning, as in `x[-n:]`. External data
    need not be loaded; a size that is computed from it then counts as depending on data.
    """
    if not isinstance(model, onnx.ModelProto):
        raise ModelError(f"infer_shapes takes a ModelProto, not {type(model).__name__}")
    try:
        return annotated(model, OnnxSource(model).convert(weights_are_needed=False))
    except NeedsValuesError as error:
        raise ModelError(str(error)) from None


def annotated(model: onnx.ModelProto, conversion: Conversion) -> onnx.ModelProto:
    """A copy of `model` with the types that `conversion` found, in place of any it declared."""
    module = conversion.module
    simplify = module.graph.facts.simplify
    types = {
        name: TensorType(value.dtype, tuple(map(simplify, value.shape)))
        for name, value in conversion.values.items()
    }
    types.update(zip(module.input_names, module.input_types, strict=True))
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    outputs = {info.name for info in graph.output}
    inner = [name for node in graph.node for name in node.output if name not in outputs]
    del graph.value_info[:]
    graph.value_info.extend(onnx.ValueInfoProto(name=name) for name in inner if name in types)
    inputs = [info for info in graph.input if info.name in module.input_names]
    for info in (*inputs, *graph.value_info, *graph.output):
        found = types[info.name]
        shape = [size if isinstance(size, int) else str(size) for size in found.shape]
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx_dtype(found.dtype), shape))
    return copy
