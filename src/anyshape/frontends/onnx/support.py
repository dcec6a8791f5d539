"""Finds all unsupported operators of a model, before any conversion starts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import onnx

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.functions import canonical_domain, find_schema, opset_versions
from anyshape.frontends.onnx.ordering import describe, subgraphs
from anyshape.frontends.onnx.registry import find_converter

if TYPE_CHECKING:
    from anyshape.frontends.onnx.scope import ModelContext

_MOST_NODES = 1_000_000
# The converters were written against this opset. The installed onnx may define later ones.
_KNOWN_OPSET = 29


def check_support(model: ModelContext) -> None:
    newest = onnx.defs.onnx_opset_version()
    if model.opsets.get("", 0) > newest:
        raise UnsupportedError(
            f"the model uses opset {model.opsets['']}, but onnx {onnx.__version__} "
            f"defines operators only up to opset {newest}"
        )
    survey = _Survey(model)
    count = survey.count(model.proto.graph.node, model.opsets)
    if survey.missing:
        raise UnsupportedError(f"unsupported operators: {', '.join(sorted(survey.missing))}")
    if count > _MOST_NODES:
        raise UnsupportedError(
            f"the model has {count:,} nodes with its functions inlined, "
            f"but the limit is {_MOST_NODES:,}"
        )


class _Survey:
    def __init__(self, model: ModelContext) -> None:
        self.missing: set[str] = set()
        self._model = model
        self._counts: dict[int, int | None] = {}  # by function; None while inside it

    def count(self, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> int:
        """Counts the nodes, with functions inlined and subgraphs, and notes unsupported ones."""
        total = 0
        for node in nodes:
            domain, name = canonical_domain(node.domain), node.op_type
            if not isinstance(domain, str) or not isinstance(name, str):
                raise ModelError(f"{describe(node)}: the name of its operator is not UTF-8")
            if function := self._model.function_of(node):
                total += self._count_function(function, opsets)
            elif domain == "" and domain not in opsets:
                raise ModelError("the model does not say which opset it uses: is it cut short?")
            elif not self._model.converter_of(node, opsets.get(domain, 1)):
                self.missing.add(f"{domain}.{name}" if domain else f"{name} (opset {opsets['']})")
            elif not domain and opsets[""] > _KNOWN_OPSET:
                self.missing.update(
                    f"{name} with {new}" for new in _newer_features(node, opsets[""])
                )
            total += 1 + sum(self.count(graph.node, opsets) for graph in subgraphs(node))
        return total

    def _count_function(self, function: onnx.FunctionProto, opsets: Mapping[str, int]) -> int:
        if id(function) not in self._counts:
            self._counts[id(function)] = None
            inner = {**opsets, **opset_versions(function.opset_import)}
            self._counts[id(function)] = self.count(function.node, inner)
        if (count := self._counts[id(function)]) is None:
            raise ModelError(f"the function '{function.name}' calls itself")
        return count


def _newer_features(node: onnx.NodeProto, opset: int) -> Iterator[str]:
    """Yields the node's attributes and inputs from later opsets, which its converter ignores."""
    known, current = (find_schema("", node.op_type, version) for version in (_KNOWN_OPSET, opset))
    if known and current and find_converter("", node.op_type, opset):
        added = current.attributes.keys() - known.attributes.keys()
        for attribute in node.attribute:
            if attribute.name in added:
                default = current.attributes[attribute.name].default_value
                if not default.name or _value(attribute) != _value(default):
                    yield f"the attribute '{attribute.name}'"
        extra = enumerate(node.input[known.max_input :], known.max_input)
        yield from (f"input {position}" for position, name in extra if name)


def _value(attribute: onnx.AttributeProto) -> object:
    return attribute.ref_attr_name or onnx.helper.get_attribute_value(attribute)
