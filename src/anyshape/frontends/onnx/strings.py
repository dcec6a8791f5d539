"""Strings, as codes: a graph may move them, compare them and look them up, but not read them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import onnx
from onnx import TensorProto

from anyshape.frontends.onnx.ordering import subgraphs
from anyshape.frontends.onnx.registry import ML, Convert, Results, Strings
from anyshape.frontends.onnx.tensors import decoded, stored_tensors
from anyshape.graph import Value

if TYPE_CHECKING:
    from anyshape.frontends.onnx.context import NodeContext

UNUSED = "_Unused"  # what ONNX's encoders give for an unknown key, unless they are told otherwise

_FIRST, _ALL = slice(1), slice(None)
# The operators that work on codes as they do on numbers, with the inputs that may be strings.
_MOVING = {
    **dict.fromkeys(
        "Compress Expand Flatten Gather GatherElements GatherND Reshape Slice Split Squeeze Tile "
        "Transpose Unsqueeze ArrayFeatureExtractor".split(),
        _FIRST,
    ),
    "Concat": _ALL,
    "Where": slice(1, None),
}
_MEASURING = {"Equal": _ALL, "Shape": _FIRST, "Size": _FIRST}


def strings_of(model: onnx.ModelProto) -> tuple[str, ...]:
    """Every string that a tensor of the model may come to hold, besides those of its inputs."""
    found = dict.fromkeys([b"", UNUSED.encode()])
    for tensor, _ in stored_tensors(model):
        if tensor.data_type == TensorProto.STRING:
            found.update(dict.fromkeys(tensor.string_data))
    attributes = list(_attributes(model.graph.node))
    for function in model.functions:
        attributes += [*function.attribute_proto, *_attributes(function.node)]
    for attribute in attributes:
        if attribute.name != "nodes_modes":  # a forest has millions
            found.update(dict.fromkeys([attribute.s, *attribute.strings]))
    return tuple(dict.fromkeys(map(decoded, found)))


def _attributes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.AttributeProto]:
    for node in nodes:
        yield from node.attribute
        for graph in subgraphs(node):
            yield from _attributes(graph.node)


def convert_with_strings(convert: Convert, n: NodeContext) -> Results:
    """Converts a node that has strings among its inputs."""
    data = (_MOVING | _MEASURING).get(n.op_type)
    if data is None or n.proto.domain not in ("", "ai.onnx", ML):
        return convert(n)  # which refuses them, unless it knows them
    strings = [x.codes for x in n.inputs[data] if isinstance(x, Strings)]
    n.expect(len(strings) == len(n.inputs[data]), "it mixes strings and numbers")
    n.inputs[data] = strings
    results = convert(n)
    if n.op_type in _MEASURING:
        return results
    listed = [results] if isinstance(results, Value) else results
    assert isinstance(listed, Iterable)
    return [Strings(x) if isinstance(x, Value) else x for x in listed]
