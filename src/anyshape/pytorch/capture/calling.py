"""Binds a module's arguments by name, and makes the example inputs to trace with."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch

from anyshape.pytorch.capture.structure import Arguments, Describer

_STAND_IN_SIZES = (3, 5, 7, 11, 13, 17, 19, 23)


class ModuleCaller:
    """Knows a call's arguments by name, so that it does not matter how they were passed."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = module
        try:
            declared = list(inspect.signature(module.forward).parameters.values())
        except ValueError:
            declared = []
        self.names = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.rest = next((p.name for p in declared if p.kind == p.VAR_POSITIONAL), "args")

    def __call__(self, arguments: Arguments, state: dict[str, torch.Tensor] | None = None) -> Any:
        """`state` stands in for the buffers of those names, and gets what is assigned to them."""
        named, positional = dict(arguments), list[Any]()
        while (name := name_at(self.names, self.rest, len(positional))) in named:
            positional.append(named.pop(name))
        if state:
            return torch.func.functional_call(self.module, state, tuple(positional), named)
        return self.module(*positional, **named)


def name_at(names: Sequence[str], rest: str, place: int) -> str:
    return names[place] if place < len(names) else f"{rest}_{place - len(names)}"


class Example:
    """Flattened example arguments. `varying` has the paths of the integers that are symbolic."""

    def __init__(self, arguments: Arguments, varying: Set[str] = frozenset()) -> None:
        self.integers: dict[str, int] = {}

        def varies(path: str, value: Any) -> bool:
            if type(value) is int:
                self.integers[path] = value
            return type(value) is int and value > 1 and path in varying

        describer = Describer(varies)
        self.trees = {name: describer.describe(value, name) for name, value in arguments.items()}
        self.leaves, self.paths = describer.leaves, describer.paths

    def blanks(self, enlarges: bool) -> Iterator[list[Any]]:
        """Yields leaves to trace with, from the most general sizes to the example's own.

        The tracer fixes every size of 0 or 1, so those are first tried larger: all of them, and
        then only the leading ones, which are nearly always a batch.
        """
        taken = {size for x in self.leaves if torch.is_tensor(x) for size in x.shape}
        leading, inner, *_ = [size for size in _STAND_IN_SIZES if size not in taken] + [29, 31]

        def shapes(axes: float) -> list[Any]:
            return [
                [
                    (inner if a else leading) if n < 2 and a < axes else n
                    for a, n in enumerate(x.shape)
                ]
                if torch.is_tensor(x)
                else None
                for x in self.leaves
            ]

        tried: list[Any] = []
        for axes in (float("inf"), 1, 0) if enlarges else (0,):
            if (chosen := shapes(axes)) not in tried:
                tried.append(chosen)
                yield [
                    x if shape is None else torch.zeros(shape, dtype=x.dtype, device=x.device)
                    for x, shape in zip(self.leaves, chosen, strict=True)
                ]
