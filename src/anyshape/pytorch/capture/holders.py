"""Reads and refills mutable objects (*holders*): containers, cells, classes and plain objects."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import types
from collections.abc import Callable
from typing import Any, NamedTuple


class Contents(NamedTuple):
    items: list[Any] | None  # pairs, for a dict
    attributes: dict[str, Any]


def attributes_of(holder: Any) -> dict[str, Any]:
    found = dict(getattr(holder, "__dict__", {}))
    is_cell = isinstance(holder, types.CellType)
    for name in ["cell_contents"] if is_cell else copyreg._slotnames(type(holder)):  # type: ignore[attr-defined]
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            found[name] = getattr(holder, name)
    return found


def contents_of(holder: Any) -> Contents:
    if isinstance(holder, dict | list | set | collections.deque):
        items = list(holder.items() if isinstance(holder, dict) else holder)
        return Contents(items, attributes_of(holder))
    return Contents(None, attributes_of(holder))


def is_same(first: Contents, second: Contents) -> bool:
    def identities(contents: Contents) -> list[Any]:
        items = [*(contents.items or ()), *contents.attributes.items()]
        return [tuple(map(id, x)) if type(x) is tuple else id(x) for x in items]

    return identities(first) == identities(second)


def refill(holder: Any, contents: Contents, convert: Callable[[Any], Any] = lambda x: x) -> None:
    if contents.items is not None:
        holder.clear()
        if isinstance(holder, dict):
            for key, value in contents.items:
                holder[key] = convert(value)
        else:
            (holder.update if isinstance(holder, set) else holder.extend)(
                map(convert, contents.items)
            )
    kind: Any = type if isinstance(holder, type) else object  # past any `__setattr__` of its own
    present = attributes_of(holder)
    for name in present.keys() - contents.attributes.keys():
        kind.__delattr__(holder, name)
    for name, value in contents.attributes.items():
        if present.get(name, present) is not convert(value):
            kind.__setattr__(holder, name, convert(value))
