"""Reads and refills mutable containers (*holders*): lists, dicts and plain objects."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import types
from typing import Any

import torch
from torch.utils import _pytree as pytree

from anyshape.pytorch.watch.attributes import refill

_CONSTRUCTORS = (object.__new__, types.SimpleNamespace.__new__, dict.__new__, list.__new__)


class _Attribute(str):
    """The key of an attribute, in an object that has items too."""


def is_holder(value: Any) -> bool:
    """Whether its items and attributes are all there is to it."""
    kind: Any = type(value)
    if kind in (list, dict):
        return True
    if isinstance(value, torch.nn.Module | enum.Enum) or kind.__new__ not in _CONSTRUCTORS:
        return False
    if isinstance(value, dict | list):
        return kind not in pytree.SUPPORTED_NODES
    return hasattr(value, "__dict__") or dataclasses.is_dataclass(value) or bool(_slots(value))


def _slots(holder: Any) -> list[str]:
    names: list[str] = copyreg._slotnames(type(holder))  # type: ignore[attr-defined]
    return names


def contents(holder: Any) -> tuple[Any, list[Any]]:
    """The keys, which a plain list does not have, and the values."""
    if type(holder) is list:
        return None, list(holder)
    if type(holder) is dict:
        return list(holder), list(holder.values())
    attributes = getattr(holder, "__dict__", {})
    if slots := _slots(holder):
        attributes = attributes | {n: getattr(holder, n) for n in slots if hasattr(holder, n)}
    if not isinstance(holder, dict | list):
        return list(attributes), list(attributes.values())
    items = dict(holder if isinstance(holder, dict) else enumerate(holder))
    return [*items, *map(_Attribute, attributes)], [*items.values(), *attributes.values()]


def fill(holder: Any, keys: Any, values: list[Any]) -> None:
    if type(holder) is list:
        holder[:] = values
        return
    attributes: Any = zip(keys, values, strict=True)
    if isinstance(holder, dict | list):
        count = sum(type(key) is not _Attribute for key in keys)
        refill(
            holder, values[:count] if isinstance(holder, list) else keys[:count] + values[:count]
        )
        attributes = zip(map(str, keys[count:]), values[count:], strict=True)
    table = getattr(holder, "__dict__", {})
    if table is not holder:
        table.clear()
    if _slots(holder):
        for name, value in attributes:
            object.__setattr__(holder, name, value)
    else:
        table.update(attributes)
