"""What a trace depends on in Python: a digest for other processes, and a quick test for this one.

Dynamo's own guards cannot be stored, and cost a third of a small model's step. This walk takes in
more than they do: all that a module holds, and whatever the traced code could name.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import gc
import itertools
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

from anyshape.graph import Array
from anyshape.pytorch.capture.holders import attributes_of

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
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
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
        self._owners: list[Any] = []  # of the `_fields`, which lie in no dict
        self._fields: list[str] = []
        self._arrays: list[Array] = []
        self.has_foreign_tensors = False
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
        self._state, self._kept = self._state_now(), self._items()

    def is_unchanged(self) -> bool:
        """If not, the digest may still be the same."""
        return not any(self._empty) and self._state == self._state_now()

    def _state_now(self) -> list[list[Any]]:
        return [
            list(map(dict_version, self._dicts)),
            list(map(type, self._instances)),
            list(map(len, self._lists)),
            list(map(id, self._items())),
            [array.tobytes() for array in self._arrays],
            list(map(torch.Tensor.data_ptr, self.tensors)),  # `share_memory` moves a storage
            list(map(torch.Tensor.is_set_to, self.tensors, self._aliases)),
        ]

    def _items(self) -> list[Any]:
        fields = map(getattr, self._owners, self._fields, itertools.repeat(None))
        return [*itertools.chain(*self._lists), *fields]

    def _visit_fields(self, owner: Any, names: Iterable[str]) -> None:
        for name in names:
            self._owners.append(owner)
            self._fields.append(name)
            self._visit(getattr(owner, name, None))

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
            if kind in _PLAIN_TENSORS and value.is_cpu and value.layout == torch.strided:
                self.tensors.append(value)
                self._words.append(f"{value.dtype}{value.shape}{value.is_contiguous()}")
            else:
                self.has_foreign_tensors = True
        elif isinstance(value, np.ndarray):
            self._arrays.append(value)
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
        elif kind is types.MappingProxyType:
            self._visit_all(gc.get_referents(value))
        elif isinstance(value, dict) and value is not sys.modules:
            self._dicts.append(value)
            self._registries += [value] * self._is_in_library
            self._visit_all(() if self._is_in_library else list(dict.items(value)))
        elif isinstance(value, set) and self._is_in_library:
            self._lists.append(value)
            self._registries.append(dict.fromkeys(sorted(value, key=repr)))
        elif isinstance(value, list | tuple | set | frozenset | collections.deque):
            self._lists += [] if isinstance(value, tuple | frozenset) else [value]
            self._visit_all(
                sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            )
        elif isinstance(value, torch.nn.Module) or not self._is_opaque(package):
            self._instances.append(value)
            self._visit(kind)
            self._visit_attributes(getattr(value, "__dict__", {}))
            self._visit_fields(value, _slots_of(kind))
        else:  # a function in C, an operator, a logger or a lock
            self._words.append(str(getattr(value, "__name__", "")))

    def _is_opaque(self, package: str) -> bool:
        """A user's `Namespace` holds settings, and a library's own objects hold its machinery."""
        is_machinery = package in ("torch", "logging", "builtins", "_thread", "_io", "weakref")
        return is_machinery or (self._is_in_library and _is_library(package))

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
        self._visit_fields(function, ["__code__"])
        with self._inside(function.__globals__.get("__name__")):
            self._visit_fields(function, ["__defaults__", "__kwdefaults__"])
            for cell in function.__closure__ or ():
                self._visit_fields(cell, attributes_of(cell))
        names, scopes = set(_names_in(code)), [function.__globals__]
        for scope in scopes:  # and the packages that it names, as in `torch.nn.functional.gelu`
            self._dicts.append(scope)
            for name in sorted(names.intersection(scope)):
                with self._inside(scope.get("__name__")):
                    self._visit((name, value := scope[name]))
                if isinstance(value, types.ModuleType):
                    scopes += [] if any(vars(value) is each for each in scopes) else [vars(value)]


def _slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [
        name for name, x in members if type(x) is types.MemberDescriptorType and name[:2] != "__"
    ]


def _is_library(package: str) -> bool:
    return package == "torch" or package in sys.stdlib_module_names


def _dynamo_patches(kind: type) -> tuple[str, ...]:
    return ("__init__", "__setstate__") if kind is torch.nn.Module else ()
