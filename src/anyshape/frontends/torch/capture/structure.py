"""The nesting of arguments and results: tuples, dicts, torch's pytrees and plain objects.

Lists, dicts and objects are *holders*, which a call may change, as a decoder does its cache. They
are numbered in the order in which they are met.
"""

from __future__ import annotations

import dataclasses
import enum
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils import _pytree as pytree

from anyshape.frontends.torch.capture.tensors import as_tensor

NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Slot(NamedTuple):
    """A tensor, or a number that varies."""

    number: int
    is_tensor: bool


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Known:
    """A holder that was met before."""

    number: int


@dataclass(frozen=True)
class Container:
    kind: Any
    context: Any  # the keys, or what else it takes to put it together
    children: tuple[Tree, ...]
    is_holder: bool = False


Tree: TypeAlias = Slot | Constant | Known | Container


class MismatchError(Exception):
    pass


def _is_object(value: Any) -> bool:
    """Whether its attributes are all there is to it."""
    if isinstance(value, torch.nn.Module | enum.Enum):
        return False
    kind: Any = type(value)
    is_plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return is_plain and (hasattr(value, "__dict__") or dataclasses.is_dataclass(value))


def _contents(holder: Any) -> tuple[Any, list[Any]]:
    if type(holder) is list:
        return None, list(holder)
    if type(holder) is not dict and not hasattr(holder, "__dict__"):
        holder = {field.name: getattr(holder, field.name) for field in dataclasses.fields(holder)}
    entries = holder if type(holder) is dict else vars(holder)
    return list(entries), list(entries.values())


def fill(holder: Any, keys: Any, children: list[Any]) -> None:
    if type(holder) is list:
        holder[:] = children
    elif type(holder) is dict or hasattr(holder, "__dict__"):
        entries = holder if type(holder) is dict else vars(holder)
        entries.clear()
        entries.update(zip(keys, children, strict=True))
    else:
        for key, child in zip(keys, children, strict=True):
            object.__setattr__(holder, key, child)


def _split(kind: Any, value: Any) -> tuple[Any, list[Any]]:
    if kind is weakref.ref:
        return None, [value()]
    children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
    return context, list(children)


def _labels(kind: Any, context: Any, count: int) -> Sequence[Any]:
    keys = getattr(context, "_fields", context)
    return keys if isinstance(keys, list | tuple) and len(keys) == count else range(count)


class Describer:
    """Makes trees. `varies` says which numbers, by path and value, are leaves."""

    def __init__(self, varies: Callable[[str, Any], bool], holders: Sequence[Any] = ()) -> None:
        self.leaves: list[Any] = []
        self.paths: list[str] = []
        self.holders = list(holders)
        self._varies = varies

    def describe(self, value: Any, path: str) -> Tree:
        is_tensor = isinstance(value, torch.Tensor | np.ndarray)
        if is_tensor or self._varies(path, value):
            self.leaves.append(_tensor(value) if is_tensor else value)
            self.paths.append(path)
            return Slot(len(self.leaves) - 1, is_tensor)
        if type(value) in NUMBERS:  # the tracer has fixed it
            return Constant(NUMBERS[type(value)](value))
        if type(value) in (list, dict) or _is_object(value):
            for number, holder in enumerate(self.holders):
                if holder is value:
                    return Known(number)
            self.holders.append(value)
            return self.describe_holder(value, path)
        kind = pytree._get_node_type(value)
        if kind in pytree.SUPPORTED_NODES or kind is weakref.ref:
            return self._container(kind, *_split(kind, value), path, False)
        if isinstance(value, torch.Size):
            return self._container(tuple, None, list(value), path, False)
        return Constant(value)

    def describe_holder(self, holder: Any, path: str) -> Container:
        return self._container(type(holder), *_contents(holder), path, True)

    def _container(
        self, kind: Any, context: Any, children: list[Any], path: str, is_holder: bool
    ) -> Container:
        labels = _labels(kind, context, len(children))
        trees = [
            self.describe(child, f"{path}.{label}" if path else str(label))
            for label, child in zip(labels, children, strict=True)
        ]
        return Container(kind, context, tuple(trees), is_holder)


def from_spec(spec: Any, path: str, leaf: Callable[[str], Tree]) -> Tree:
    """The tree of one of torch's `TreeSpec`s."""
    if spec.is_leaf():
        return leaf(path)
    labels = _labels(spec.type, spec.context, spec.num_children)
    children = [
        from_spec(spec.child(place), f"{path}.{label}" if path else str(label), leaf)
        for place, label in enumerate(labels)
    ]
    return Container(spec.type, spec.context, tuple(children))


def _tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return as_tensor(np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    return value


def match(tree: Tree, value: Any, path: str, leaves: list[Any], holders: list[Any]) -> None:
    """Appends the leaves and the holders of `value`, or raises `MismatchError`."""
    if isinstance(tree, Slot):
        if not isinstance(value, (torch.Tensor, np.ndarray) if tree.is_tensor else int):
            wanted = "a tensor" if tree.is_tensor else "an integer"
            raise MismatchError(f"input {path!r} must be {wanted}, not {type(value).__name__}")
        leaves.append(_tensor(value))
    elif isinstance(tree, Constant):
        if type(value) is not type(tree.value) or not (value is tree.value or value == tree.value):
            raise MismatchError(f"input {path!r} was {tree.value!r} when it was traced")
    elif isinstance(tree, Known):
        if value is not holders[tree.number]:
            raise MismatchError(f"input {path!r} was part of another input when it was traced")
    else:
        labels = _labels(tree.kind, tree.context, len(tree.children))
        children = _children(tree, value, path)
        holders += [value] if tree.is_holder else []
        for label, part, child in zip(labels, tree.children, children, strict=True):
            match(part, child, f"{path}.{label}", leaves, holders)


def _children(tree: Container, value: Any, path: str) -> list[Any]:
    if tree.kind is tuple and isinstance(value, torch.Size):
        value = tuple(value)
    if tree.kind is not (type(value) if tree.is_holder else pytree._get_node_type(value)):
        raise MismatchError(
            f"input {path!r} must be a {tree.kind.__name__}, not {type(value).__name__}"
        )
    if tree.kind is dict and not tree.is_holder and value.keys() == set(tree.context):
        return [value[key] for key in tree.context]  # an exported program ignores their order
    context, children = _contents(value) if tree.is_holder else _split(tree.kind, value)
    if context != tree.context or len(children) != len(tree.children):
        labels = list(_labels(tree.kind, tree.context, len(tree.children)))
        raise MismatchError(f"input {path!r} had the entries {labels} when it was traced")
    return children


def build(tree: Tree, leaves: Sequence[Any], holders: list[Any]) -> Any:
    """Appends the holders that it makes."""
    if isinstance(tree, Slot):
        return leaves[tree.number]
    if isinstance(tree, Constant):
        return tree.value
    if isinstance(tree, Known):
        return holders[tree.number]
    if tree.is_holder:
        holders.append(holder := tree.kind.__new__(tree.kind))
        fill(holder, tree.context, [build(child, leaves, holders) for child in tree.children])
        return holder
    children = [build(child, leaves, holders) for child in tree.children]
    if tree.kind is weakref.ref:
        return weakref.ref(children[0])
    return pytree.SUPPORTED_NODES[tree.kind].unflatten_fn(children, tree.context)


class Outcome(NamedTuple):
    """What a call returns, and what it has put in the holders that it was given."""

    result: Tree
    changes: tuple[tuple[int, Container], ...] = ()

    def apply(self, leaves: Sequence[Any], holders: list[Any]) -> Any:
        for number, tree in self.changes:
            fill(holders[number], tree.context, [build(c, leaves, holders) for c in tree.children])
        return build(self.result, leaves, holders)


def observe(
    call: Callable[[], Any], holders: Sequence[Any], varies: Callable[[str, Any], bool]
) -> tuple[Outcome, Describer]:
    before = list(map(_contents, holders))
    result, describer, changes = call(), Describer(varies, holders), []
    for number, (keys, children) in enumerate(before):
        new_keys, new = _contents(holders[number])
        if new_keys != keys or list(map(id, new)) != list(map(id, children)):
            changes.append(
                (number, describer.describe_holder(holders[number], f"changed.{number}"))
            )
    return Outcome(describer.describe(result, ""), tuple(changes)), describer
