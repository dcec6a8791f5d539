"""Makes a definition callable, and known to ONNX graphs and to torch."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from anyshape.errors import Error, InputError
from anyshape.frontends.extensions import extensions, find_extension
from anyshape.import_hook import after_import
from anyshape.kit import direct
from anyshape.kit.nodes import expand_node
from anyshape.kit.operator import Operator

registered: dict[str, Registered] = {}


class Registered:
    """An operator as a function of its inputs and then its attributes, by position or by name.

    Given torch tensors it returns torch tensors, and otherwise NumPy arrays.
    """

    def __init__(self, definition: Operator) -> None:
        self.definition = definition
        self.__name__, self.__doc__ = definition.name, definition.__doc__
        names = [declared.name for declared in definition.parameters()]
        self._positions = {name: position for position, name in enumerate(names)}
        self._defaults = definition.defaults()
        self._torch_operator: Any = None

    def arguments(self, *given: Any, **named: Any) -> list[Any]:
        """All the inputs and attributes of a call, in order."""
        if len(given) > len(self._defaults):
            most = len(self._defaults)
            raise InputError(f"{self.__name__} takes {most} arguments, not {len(given)}")
        arguments = [*given, *self._defaults[len(given) :]]
        for name, value in named.items():
            position = self._positions.get(name, -1)
            if position < len(given):
                problem = "has no argument" if position < 0 else "got two values for"
                raise InputError(f"{self.__name__} {problem} {name}")
            arguments[position] = value
        return arguments

    def __call__(self, *given: Any, **named: Any) -> Any:
        arguments, torch = self.arguments(*given, **named), sys.modules.get("torch")
        if torch is not None and isinstance(arguments[0], torch.Tensor):
            if torch.compiler.is_compiling():
                return self._torch_operator(*arguments)
            return _torch_side().call_on_tensors(self.definition, arguments)
        results = direct.run(self.definition, arguments)
        return results[0] if len(results) == 1 else tuple(results)

    def _define_in_torch(self) -> None:
        self._torch_operator = _torch_side().torch_operator(self.definition)


def _torch_side() -> Any:
    name = "anyshape.kit.torch_operator"
    return sys.modules.get(name) or importlib.import_module(name)


def find(name: str) -> Registered:
    """Also among the built-in operators and those of other packages."""
    if find_extension(name) is None:
        raise Error(f"there is no operator '{name}': use one of {', '.join(sorted(registered))}")
    return registered[name]


def register(definition: type[Operator]) -> Registered:
    """Also defines `torch.ops.anyshape.NAME`: now, or as soon as the program imports torch."""
    if definition.name in registered:
        raise Error(f"there is already an operator called {definition.name}")
    operator = registered[definition.name] = Registered(definition())
    extensions[definition.name] = functools.partial(expand_node, operator.definition)
    after_import("torch", operator._define_in_torch)
    return operator
