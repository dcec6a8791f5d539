"""An operator's schema as torch spells it. It needs no torch."""

from __future__ import annotations

import math

from anyshape.kit.declarations import REQUIRED, Attribute
from anyshape.kit.operator import Operator

_KINDS = {int: "int", float: "float", bool: "bool", str: "str", list: "int[]"}


def _parameter(attribute: Attribute) -> str:
    kind = "SymInt" if attribute.varies else _KINDS[attribute.kind]
    if attribute.default is None:
        return f"{kind}? {attribute.name}=None"
    default = REQUIRED if attribute.default is REQUIRED else attribute.parse(attribute.default)
    # A schema has no way to spell infinity or NaN.
    if default is REQUIRED or (attribute.kind is float and not math.isfinite(default)):
        return f"{kind} {attribute.name}"
    return f"{kind} {attribute.name}={list(default) if attribute.kind is list else default!r}"


def schema_of(definition: Operator) -> str:
    inputs = [
        f"Tensor? {x.name}=None" if x.optional else f"Tensor {x.name}" for x in definition.inputs
    ]
    spelled = [*inputs, *map(_parameter, definition.attributes)]
    # torch allows no default before a parameter that has none.
    last = max((n for n, text in enumerate(spelled) if "=" not in text), default=0)
    parameters = ", ".join([*(text.partition("=")[0] for text in spelled[:last]), *spelled[last:]])
    count = len(definition.outputs)
    results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    return f"{definition.name}({parameters}) -> {results}"
