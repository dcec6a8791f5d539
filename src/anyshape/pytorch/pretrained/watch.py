"""What a trace depends on in Python: a digest for other processes, and a quick test for this one.

Dynamo's own guards cannot be stored, and cost a third of a small model's step. This walk takes in
more than they do: all that a module holds, and whatever the traced code could name.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import marshal
import os
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch._C._dynamo.guards import dict_version

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, torch.dtype,
          torch.device, np.generic)  # fmt: skip
_WRAPPED = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}
# What no forward pass reads, but generating or tracing writes.
_UNREAD = frozenset(vars(torch.nn.Module())).difference(
    ["training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"]
) | {"generation_config", "_is_torch_compile", "__getstate__"}
_ALWAYS_READ = ("__call__", "__getattr__", "__getattribute__", "__getitem__", "forward")


class Reads(NamedTuple):
    """The qualified names of the functions that a trace went through, and the names in them."""

    functions: frozenset[str] = frozenset()
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, codes: Iterable[types.CodeType]) -> Reads:
        codes = list(codes)
        names = (name for code in codes for name in _names_in(code))
        return cls(frozenset(x.co_qualname for x in codes), frozenset([*names, *_ALWAYS_READ]))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (code.co_name, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as `getattr` takes
            yield constant


class Transparent:
    """Stands in a module for `__wrapped__`, or for nothing if `replaced` is None."""

    replaced: Any


_this_thread = threading.local()


def is_eager() -> bool:
    return getattr(_this_thread, "is_eager", False)


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Accelerated modules run as plain ones."""
    before, _this_thread.is_eager = is_eager(), True
    try:
        yield
    finally:
        _this_thread.is_eager = before


class Watch:
    """`digest` leaves out the contents of tensors. It keeps all that it has seen alive."""

    def __init__(self, root: Any, reads: Reads) -> None:
        self._reads, self._words = reads, list[str]()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[Any] = []
        self._cells: list[types.CellType] = []
        self._instances: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self._registries: list[dict[Any, Any]] = []
        self._is_in_library = False
        self._visit(root)
        self._visit_registries()
        self.digest = xxhash.xxh3_128_hexdigest("\0".join(self._words).encode(errors="replace"))
        # While these hold the memory, no other can get its addresses.
        self._aliases = [x.detach() for x in self.tensors]
        dicts = {id(each): each for each in self._dicts}.values()
        self._dicts, self._empty = list(filter(None, dicts)), [x for x in dicts if not x]
        self._state = self._state_now()

    def is_unchanged(self) -> bool:
        """If not, the digest may still be the same."""
        return not any(self._empty) and self._state == self._state_now()

    def _state_now(self) -> list[list[Any]]:
        return [
            list(map(dict_version, self._dicts)),
            list(map(type, self._instances)),
            list(map(len, self._lists)),
            [id(item) for each in self._lists for item in each],
            list(map(id, map(_contents, self._cells))),
            list(map(torch.Tensor.is_set_to, self.tensors, self._aliases)),
        ]

    def _visit(self, value: Any) -> None:
        words, kind = self._words, type(value)
        if isinstance(value, _ATOMS):
            words.append(repr(value))
        elif kind is tuple:
            self._visit_all(value)
        elif id(value) in self._seen:
            words.append(f"@{self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = len(self._seen), value
            words.append(f"{kind.__module__}.{kind.__qualname__}")
            self._visit_object(value, kind)

    def _visit_all(self, values: Iterable[Any]) -> None:
        for value in values:
            self._visit(value)
        self._words.append(")")

    def _visit_object(self, value: Any, kind: type) -> None:
        package = kind.__module__.partition(".")[0]
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            self._words.append(f"{value.dtype}{value.shape}{value.device}{value.is_contiguous()}")
        elif isinstance(value, np.ndarray):
            self._words.append(
                f"{value.dtype}{value.shape}{xxhash.xxh3_128_hexdigest(value.tobytes())}"
            )
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif kind in _WRAPPED:
            self._visit_all(getattr(value, name) for name in _WRAPPED[kind])
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.ModuleType):
            self._words.append(value.__name__)
        elif value is os.environ:
            self._dicts.append(vars(value)["_data"])
            self._visit_all(sorted((k, v) for k, v in value.items() if k in self._reads.names))
        elif isinstance(value, dict) and value is not sys.modules:
            self._dicts.append(value)
            self._registries += [value] * self._is_in_library
            self._visit_all(() if self._is_in_library else list(dict.items(value)))
        elif isinstance(value, set) and self._is_in_library:
            self._lists.append(value)
            self._registries.append(dict.fromkeys(sorted(value, key=repr)))
        elif isinstance(value, list | tuple | set | frozenset):
            self._lists += [value] if isinstance(value, list | set) else []
            is_ordered = isinstance(value, list | tuple)
            self._visit_all(value if is_ordered else sorted(value, key=repr))
        elif isinstance(value, torch.nn.Module | types.SimpleNamespace) or not _is_library(package):
            self._instances.append(value)
            self._visit(kind)
            self._visit_attributes(getattr(value, "__dict__", {}))
        else:  # a function in C, an operator, a logger or a lock
            self._words.append(str(getattr(value, "__name__", "")))

    def _visit_registries(self) -> None:
        """A library's tables grow with each import, so only entries that the model names count."""
        known, self._is_in_library = {*self._words, *map(repr, self._reads.names)}, True
        for registry in self._registries:
            for key, value in list(dict.items(registry)):
                name = f"{key.__module__}.{key.__qualname__}" if isinstance(key, type) else None
                if (name or (isinstance(key, _ATOMS) and repr(key))) in known:
                    self._visit((key, value))

    @contextlib.contextmanager
    def _inside(self, module: str | None) -> Iterator[None]:
        package, before = (module or "").partition(".")[0], self._is_in_library
        self._is_in_library = package == "transformers" or _is_library(package)
        yield
        self._is_in_library = before

    def _visit_attributes(self, attributes: dict[str, Any]) -> None:
        self._dicts.append(attributes)
        for name, value in list(attributes.items()):
            if isinstance(value, Transparent) and (value := value.replaced) is None:
                continue
            if name not in _UNREAD:
                self._visit((name, value))

    def _visit_class(self, kind: type) -> None:
        self._words.append(f"{kind.__module__}.{kind.__qualname__}")
        for base in kind.__mro__[:-1] if self._reads.names else ():
            (members,) = gc.get_referents(vars(base))  # the dict behind the proxy
            self._dicts.append(members)
            read = self._reads.names.intersection(members).difference(_dynamo_patches(base))
            with self._inside(base.__module__):
                self._visit_all((name, members[name]) for name in sorted(read))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._words.append(xxhash.xxh3_128_hexdigest(marshal.dumps(code, 2)))
        if code.co_qualname not in self._reads.functions:
            return
        self._cells += function.__closure__ or ()
        self._visit((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())))
        self._visit_all(map(_contents, function.__closure__ or ()))
        names, scopes = set(_names_in(code)), [function.__globals__]
        for scope in scopes:  # and the packages that it names, as in `torch.nn.functional.gelu`
            self._dicts.append(scope)
            for name in sorted(names.intersection(scope)):
                with self._inside(scope.get("__name__")):
                    self._visit((name, value := scope[name]))
                if isinstance(value, types.ModuleType):
                    scopes += [] if any(vars(value) is each for each in scopes) else [vars(value)]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _is_library(package: str) -> bool:
    return package == "torch" or package in sys.stdlib_module_names


def _dynamo_patches(kind: type) -> tuple[str, ...]:
    return ("__init__", "__setstate__") if kind is torch.nn.Module else ()
