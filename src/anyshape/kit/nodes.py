"""An operator as a node of a model, which gives inputs by position and attributes by name."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from anyshape.errors import InputError, ModelError
from anyshape.frontends.extensions import NodeCall
from anyshape.graph import Value
from anyshape.graph.dtypes import is_integer
from anyshape.kit.expansion import expand
from anyshape.kit.operator import Operator
from anyshape.primitives import GraphBuilder


def expand_node(definition: Operator, b: GraphBuilder, node: NodeCall) -> Sequence[Value]:
    try:
        arguments = _arguments(definition, b, node)
    except InputError as error:  # in a model, a bad argument is the model's fault
        raise ModelError(f"{b.facts.origin}: {error}") from None
    return expand(definition, b, arguments, node)


def _arguments(definition: Operator, b: GraphBuilder, node: NodeCall) -> dict[str, Any]:
    """The attributes that vary may also follow the inputs, as integer tensors of one element."""
    varying = [attribute.name for attribute in definition.attributes if attribute.varies]
    names = [declared.name for declared in definition.inputs] + varying
    if len(node.inputs) > len(names):
        raise InputError(f"there are {len(node.inputs)} inputs, but it takes only {names}")
    if unknown := set(node.attributes).difference(a.name for a in definition.attributes):
        raise InputError(f"there is no attribute {', '.join(sorted(unknown))}")
    arguments: dict[str, Any] = dict(zip_longest(names, node.inputs))
    for attribute in definition.attributes:
        name = attribute.name
        if (tensor := arguments.get(name)) is None:
            arguments[name] = attribute.parse(node.attributes.get(name, attribute.default))
        elif name in node.attributes:
            raise InputError(f"{name} is given both as an attribute and as an input")
        elif not is_integer(tensor.dtype) or b.facts.simplify(tensor.count) != 1:
            raise InputError(f"input {name} must be one integer, not {tensor.type}")
        else:
            arguments[name] = b.item(tensor)
    return arguments
