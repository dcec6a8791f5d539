"""Makes a definition callable, and known to ONNX graphs and to torch."""

from __future__ import annotations

from typing import Any

from anyshape.errors import Error, InputError
from anyshape.kit import direct
from anyshape.kit.operator import Operator

registered: dict[str, Registered] = {}


class Registered:
    """An operator as a function of its inputs and then its attributes, by position or by name."""

    def __init__(self, definition: Operator) -> None:
        self.definition = definition
        self.__name__, self.__doc__ = definition.name, definition.__doc__
        names = [declared.name for declared in (*definition.inputs, *definition.attributes)]
        self._positions = {name: position for position, name in enumerate(names)}
        self._defaults = [None] * len(definition.inputs) + [
            a.default for a in definition.attributes
        ]

    def arguments(self, *given: Any, **named: Any) -> list[Any]:
        """All the inputs and attributes of a call, in order."""
        if len(given) > len(self._defaults):
            raise InputError(
                f"{self.__name__} takes {len(self._defaults)} arguments, not {len(given)}"
            )
        arguments = [*given, *self._defaults[len(given) :]]
        for name, value in named.items():
            position = self._positions.get(name, -1)
            if position < len(given):
                problem = "has no argument" if position < 0 else "got two values for"
                raise InputError(f"{self.__name__} {problem} {name}")
            arguments[position] = value
        return arguments

    def __call__(self, *given: Any, **named: Any) -> Any:
        results = direct.run(self.definition, self.arguments(*given, **named))
        return results[0] if len(results) == 1 else tuple(results)


def register(definition: type[Operator]) -> Registered:
    if definition.name in registered:
        raise Error(f"there is already an operator called {definition.name}")
    registered[definition.name] = Registered(definition())
    return registered[definition.name]
