"""Custom ONNX operators: those of the domain `anyshape`, and those with a shape rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import onnx
from onnx import AttributeProto

from anyshape.dims import Symbol, symbols_of
from anyshape.errors import UnsupportedError
from anyshape.frontends.extensions import Extension, NodeCall
from anyshape.frontends.onnx.context import RULE, NodeContext
from anyshape.frontends.onnx.ordering import name_of
from anyshape.frontends.onnx.registry import Entry
from anyshape.graph import Array, Value
from anyshape.rules.graphs import held_to, rule_types

_PLAIN = (AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS)


def _tensors(n: NodeContext) -> list[Value | None]:
    return [n.optional(position) for position in range(len(n.inputs))]


def convert_extension(extension: Extension, n: NodeContext) -> Sequence[Value]:
    attributes: dict[str, Any] = {
        a.name: onnx.helper.get_attribute_value(a) if a.type in _PLAIN else _text(n, a)
        for a in n.resolved_proto().attribute
        if not a.name.startswith("_")  # notes of other tools
    }
    rule = n.text(RULE) if n.has(RULE) else None
    return extension(n.b, NodeCall(name_of(n.proto), _tensors(n), attributes, rule))


def _text(n: NodeContext, attribute: AttributeProto) -> str:
    if attribute.type != AttributeProto.STRING:
        kind = AttributeProto.AttributeType.Name(attribute.type)
        n.expect(False, f"attribute {attribute.name} cannot be of type {kind}")
    return n.text(attribute.name)


def convert_by_rule_alone(n: NodeContext) -> Sequence[Value]:
    """Gives an unknown operator the shapes of its rule. Only shape inference can use it."""
    origin, inputs = n.facts.origin, _tensors(n)

    def run(*_: Array) -> NoReturn:
        raise UnsupportedError(f"{origin}: a shape rule does not say how to run the operator")

    types = rule_types(n.text(RULE), n.b, inputs)
    return n.fallback(run, [x for x in inputs if x], [(t.dtype, t.shape) for t in types])


def with_node_rule(
    n: NodeContext, results: Sequence[Entry | None], is_body: bool
) -> Sequence[Entry | None]:
    """Applies a node's shape rule to its results.

    The rule takes precedence over a body and over fresh symbols, but not over a shape function.
    """
    values = [x for x in results[: n.output_count] if isinstance(x, Value)]
    if not is_body and _symbols_from_data(n, values) <= _symbols_from_data(n, n.inputs):
        return results
    n.expect(len(values) == n.output_count, "with a shape rule, every output must be a tensor")
    types = rule_types(n.text(RULE), n.b, _tensors(n), [x.dtype for x in values])
    return held_to(n.b, values, types)


def _symbols_from_data(n: NodeContext, entries: Sequence[Entry | None]) -> set[Symbol]:
    sizes = (size for x in entries if isinstance(x, Value) for size in n.b.shape_of(x))
    return {symbol for size in sizes for symbol in symbols_of(size) if symbol.born}
