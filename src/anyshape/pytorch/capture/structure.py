"""Finds and replaces the tensors in nested arguments and results, and names them by their paths."""

from __future__ import annotations

import collections
import copy
import enum
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from anyshape.pytorch.capture.holders import attributes_of

Arguments = dict[str, Any]  # by the names of the parameters

_ATOMS = (
    torch.Tensor, np.ndarray, int, float, str, type(None), torch.nn.Module, enum.Enum, type,
    types.ModuleType, types.FunctionType, types.MethodType,
)  # fmt: skip
_STAND_IN_SIZES = (3, 5, 7, 11, 13, 17, 19, 23)


class Parameters:
    """Binds a call's arguments by name, so that it does not matter how they were passed."""

    def __init__(self, positional: list[str], rest: str = "args") -> None:
        self.positional, self._rest = positional, rest

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Parameters:
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:
            declared = []
        positional = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return cls(positional, *(p.name for p in declared if p.kind == p.VAR_POSITIONAL))

    def name_at(self, place: int) -> str:
        extra = place - len(self.positional)
        return self.positional[place] if extra < 0 else f"{self._rest}_{extra}"

    def bind(self, args: Sequence[Any]) -> Arguments:
        return {self.name_at(place): value for place, value in enumerate(args)}

    def unbind(self, arguments: Arguments) -> tuple[list[Any], Arguments]:
        args, kwargs = list[Any](), dict(arguments)
        while (name := self.name_at(len(args))) in kwargs:
            args.append(kwargs.pop(name))
        return args, kwargs


def leaves(value: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its path. A mutable container is visited once, and not if in `seen`."""
    seen = set() if seen is None else seen
    if (children := _children(value)) is None:
        yield path, value
    elif isinstance(value, tuple) or id(value) not in seen:
        seen.add(id(value))
        for label, child in children:
            yield from leaves(child, f"{path}.{label}" if path else str(label), seen)


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, _ATOMS):
        return None
    if isinstance(value, tuple | list | collections.deque):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, dict):
        return value.items()
    return attributes_of(value).items() or None


def tensors_in(value: Any, seen: set[int] | None = None) -> dict[str, torch.Tensor]:
    return {path: x for path, x in leaves(value, "", seen) if isinstance(x, torch.Tensor)}


def replaced(value: Any, new: Mapping[int, Any]) -> Any:
    """Copies the containers. `new` has the leaves that change, by the identities of the old."""
    return copy.deepcopy(value, {id(x): new.get(id(x), x) for _, x in leaves(value)})


def blank(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Zeros with the dtype and the memory order of `x`."""
    return torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype, device=x.device).zero_()


def enlargements(arguments: Arguments) -> Iterator[Arguments]:
    """Yields arguments to trace with in place of these, the most general first.

    A trace fixes every size of 0 or 1, so those are tried larger: all of them, and then only the
    leading ones, which are nearly always a batch.
    """
    tensors = list(tensors_in(arguments).values())
    taken = {size for x in tensors for size in x.shape}
    leading, inner, *_ = [size for size in _STAND_IN_SIZES if size not in taken] + [29, 31]
    tried = [[list(x.shape) for x in tensors]]
    for axes in (float("inf"), 1):
        shapes = [
            [(inner if a else leading) if n < 2 and a < axes else n for a, n in enumerate(x.shape)]
            for x in tensors
        ]
        if shapes not in tried:
            tried.append(shapes)
            pairs = zip(tensors, shapes, strict=True)
            yield replaced(arguments, {id(x): blank(x, shape) for x, shape in pairs})
