"""Calls one operator from the body of another, or from any graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.graph import Value
from anyshape.kit.operator import expand
from anyshape.kit.registration import Registered
from anyshape.primitives import GraphBuilder


def call_in_graph(b: GraphBuilder, operator: Any, *given: Any, **named: Any) -> Sequence[Value]:
    """`operator` is a registered one, or the class of one that is only ever a part of others."""
    function = operator if isinstance(operator, Registered) else Registered(operator())
    definition = function.definition
    names = [x.name for x in definition.inputs] + [a.name for a in definition.attributes]
    return expand(definition, b, dict(zip(names, function.arguments(*given, **named), strict=True)))
