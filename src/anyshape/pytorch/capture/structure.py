"""Flattens and rebuilds nested arguments and results: tuples, dicts, pytrees, plain objects.

Lists, dicts and objects are *holders*, which a call may change, as a decoder does its cache. They
are numbered in the order in which they are met.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils import _pytree as pytree

from anyshape.pytorch.capture.holders import contents, fill, is_holder
from anyshape.pytorch.tensors import as_tensor

Arguments = dict[str, Any]  # by the names of the parameters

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


def _split(kind: Any, value: Any) -> tuple[Any, list[Any]]:
    if kind is weakref.ref:
        return None, [value()]
    children, context = pytree.SUPPORTED_NODES[kind].flatten_fn(value)
    return context, list(children)


def _labels(context: Any, count: int) -> Sequence[Any]:
    keys = getattr(context, "_fields", context)
    return keys if isinstance(keys, list | tuple) and len(keys) == count else range(count)


class Describer:
    """Flattens values into trees. `varies` says which numbers, by path and value, are leaves."""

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
        if is_holder(value):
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
        return Constant(value.copy() if isinstance(value, set | bytearray) else value)

    def describe_holder(self, holder: Any, path: str) -> Container:
        return self._container(type(holder), *contents(holder), path, True)

    def _container(
        self, kind: Any, context: Any, children: list[Any], path: str, holds: bool
    ) -> Container:
        labels = _labels(context, len(children))
        trees = [
            self.describe(child, f"{path}.{label}" if path else str(label))
            for label, child in zip(labels, children, strict=True)
        ]
        return Container(kind, context, tuple(trees), holds)


def from_spec(spec: Any, path: str, leaf: Callable[[str], Tree]) -> Tree:
    """The tree of one of torch's `TreeSpec`s."""
    if spec.is_leaf():
        return leaf(path)
    labels = _labels(spec.context, spec.num_children)
    children = [
        from_spec(spec.child(place), f"{path}.{label}" if path else str(label), leaf)
        for place, label in enumerate(labels)
    ]
    return Container(spec.type, spec.context, tuple(children))


def _tensor(value: Any) -> Any:
    """An array is copied only if torch cannot view it, so that the module's writes reach it."""
    if not isinstance(value, np.ndarray):
        return value
    if not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    is_plain = all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
    return as_tensor(np.require(value, None, ["A", "W"]) if is_plain else value.copy())


class _UnlikeError(Exception):
    """A value does not match its tree. The path is built while unwinding, as most calls match."""

    def __init__(self, problem: str) -> None:
        self.problem, self.labels = problem, list[Any]()


def _match(tree: Tree, value: Any, leaves: list[Any], holders: list[Any]) -> None:
    """Appends the leaves and the holders of `value`."""
    if isinstance(tree, Slot):
        if isinstance(value, torch.Tensor) if tree.is_tensor else type(value) is int:
            leaves.append(value)
        elif tree.is_tensor and isinstance(value, np.ndarray):
            leaves.append(_tensor(value))
        else:
            wanted = "a tensor" if tree.is_tensor else "an integer"
            raise _UnlikeError(f"must be {wanted}, not {type(value).__name__}")
    elif isinstance(tree, Constant):
        if value is not tree.value and _differs(value, tree.value):
            raise _UnlikeError(f"was {tree.value!r} when it was traced")
    elif isinstance(tree, Known):
        if value is not holders[tree.number]:
            raise _UnlikeError("was part of another input when it was traced")
    else:
        children = _children(tree, value)
        if tree.is_holder:
            if id(value) in map(id, holders):
                raise _UnlikeError("was not part of another input when it was traced")
            holders.append(value)
        for place, part in enumerate(tree.children):
            try:
                _match(part, children[place], leaves, holders)
            except _UnlikeError as error:
                error.labels.insert(0, _labels(tree.context, len(children))[place])
                raise


def _differs(value: Any, traced: Any) -> bool:
    if type(value) is not type(traced):
        return True
    # A NaN is the same constant as another NaN, but -0.0 is not 0.0.
    return value.hex() != traced.hex() if type(value) is float else bool(value != traced)


def _children(tree: Container, value: Any) -> list[Any]:
    if tree.kind is tuple and isinstance(value, torch.Size):
        value = tuple(value)
    if tree.kind is not (type(value) if tree.is_holder else pytree._get_node_type(value)):
        raise _UnlikeError(f"must be a {tree.kind.__name__}, not {type(value).__name__}")
    if tree.kind is dict and not tree.is_holder and value.keys() == set(tree.context):
        return [value[key] for key in tree.context]  # an exported program ignores their order
    context, children = contents(value) if tree.is_holder else _split(tree.kind, value)
    if context != tree.context or len(children) != len(tree.children):
        labels = list(_labels(tree.context, len(tree.children)))
        raise _UnlikeError(f"had the entries {labels} when it was traced")
    return children


def build(tree: Tree, leaves: Sequence[Any], holders: list[Any]) -> Any:
    """Rebuilds the value of a tree, and appends the holders that it makes to `holders`."""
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


def modules_in(trees: Iterable[Tree]) -> Iterator[torch.nn.Module]:
    for tree in trees:
        if isinstance(tree, Container):
            yield from modules_in(tree.children)
        elif isinstance(tree, Constant) and isinstance(tree.value, torch.nn.Module):
            yield tree.value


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
    before = list(map(contents, holders))
    result, describer, changes = call(), Describer(varies, holders), []
    for number, (keys, children) in enumerate(before):
        new_keys, new = contents(holders[number])
        if new_keys != keys or list(map(id, new)) != list(map(id, children)):
            changes.append(
                (number, describer.describe_holder(holders[number], f"changed.{number}"))
            )
    return Outcome(describer.describe(result, ""), tuple(changes)), describer


class Convention(NamedTuple):
    """A calling convention: where a program's inputs and outputs sit in a call's values."""

    arguments: dict[str, Tree]
    input_names: list[str]
    outcome: Outcome
    output_names: list[str]

    def flatten(self, arguments: Arguments) -> tuple[list[Any], list[Any]]:
        """The leaves and the holders. May raise `MismatchError`."""
        if arguments.keys() != self.arguments.keys():
            unknown = [name for name in arguments if name not in self.arguments]
            missing = [name for name in self.arguments if name not in arguments]
            problem = (
                f"unknown input {unknown[0]!r}" if unknown else f"missing input {missing[0]!r}"
            )
            raise MismatchError(f"{problem}: it was traced with {list(self.arguments)}")
        leaves: list[Any] = []
        holders: list[Any] = []
        for name, tree in self.arguments.items():
            try:
                _match(tree, arguments[name], leaves, holders)
            except _UnlikeError as error:
                path = ".".join(map(str, [name, *error.labels]))
                raise MismatchError(f"input {path!r} {error.problem}") from None
        return leaves, holders


def build_arguments(
    trees: Mapping[str, Tree], leaves: Sequence[Any]
) -> tuple[Arguments, list[Any]]:
    holders: list[Any] = []
    return {name: build(tree, leaves, holders) for name, tree in trees.items()}, holders
