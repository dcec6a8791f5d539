"""Calls one operator from the body of another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anyshape.graph import Value
from anyshape.kit.expansion import expand
from anyshape.kit.operator import Operator, attribute_values
from anyshape.kit.registration import Registered
from anyshape.primitives import GraphBuilder


def apply(
    builder: GraphBuilder, operator: Registered | type[Operator], /, *given: Any, **named: Any
) -> Sequence[Value]:
    """The results of `operator`: a registered one, or a class that is only a part of others."""
    function = operator if isinstance(operator, Registered) else Registered(operator())
    definition, arguments = function.definition, function.arguments(*given, **named)
    inputs = {declared.name: x for declared, x in zip(definition.inputs, arguments, strict=False)}
    return expand(definition, builder, inputs | attribute_values(definition, arguments))
