"""What an operator takes, and one call of it as its definition sees that."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyshape.dims import Condition, Size, Symbol
from anyshape.errors import InputError, ModelError
from anyshape.primitives import GraphBuilder


@dataclass(frozen=True)
class Input:
    """`dtypes` are names such as "float32"; without any, all are allowed."""

    name: str
    dtypes: tuple[str, ...] = ()
    optional: bool = False


class _Required:
    def __repr__(self) -> str:
        return "REQUIRED"


REQUIRED: Any = _Required()


@dataclass(frozen=True)
class Attribute:
    """`kind` is int, float, bool, str, or list for a list of integers, which is seen as a tuple.

    An operator is compiled for each value of its attributes, but for an integer that `varies`:
    the definition sees that as a symbolic size. A default of None makes an attribute optional.
    """

    name: str
    kind: type
    default: Any = REQUIRED
    varies: bool = False

    def parse(self, given: Any) -> Any:
        if given is REQUIRED:
            raise InputError(f"attribute {self.name} is required")
        if type(given) is self.kind is not list or (given is None and self.default is None):
            return given
        try:
            if self.kind is list:
                return tuple(map(operator.index, given))
            if self.kind is str:
                return str(given) if isinstance(given, str) else given.decode()
            if self.kind is bool and isinstance(given, np.bool_):
                return bool(given)
            return float(given) if self.kind is float else self.kind(operator.index(given))
        except (TypeError, ValueError, AttributeError, OverflowError):
            kind = "a list of integers" if self.kind is list else f"of type {self.kind.__name__}"
            raise InputError(f"attribute {self.name} must be {kind}, not {given!r}") from None


class Call:
    """Inputs and attributes by name. An input has `shape`, `rank` and `dtype`, or is None.

    Sizes are symbolic: compare them in `require`, never with `if`. `builder` makes tensors from
    the inputs, for a body or for a size that depends on data.
    """

    def __init__(self, builder: GraphBuilder, arguments: Mapping[str, Any]) -> None:
        self.builder, self._arguments = builder, dict(arguments)
        self._unknown: list[Symbol] = []

    def __getattr__(self, name: str) -> Any:
        try:
            return self._arguments[name]
        except KeyError:
            raise AttributeError(f"the operator has no input or attribute {name!r}") from None

    def unknown_size(self) -> Size:
        """For `infer`: the size of a result's axis that only running `reference` can tell."""
        self._unknown.append(self.builder.facts.fresh())
        return self._unknown[-1].size

    def require(self, condition: Condition | bool, message: str) -> None:
        """Refuses the call with `message`: now if that is certain, or else when it runs."""
        facts = self.builder.facts
        if isinstance(condition, Condition):
            facts.require(condition, message)
        elif not condition:
            raise ModelError(f"{facts.origin}: {message}")
