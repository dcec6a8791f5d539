"""Notices changes to a module's attributes, and to the lists, dicts and objects among them."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

Table: TypeAlias = dict[Any, Any] | list[Any]

# These versions of CPython stamp a dict anew with each change (PEP 509), after its length.
_HAS_STAMPS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
_WORD = 8
_STAMP_FIELD = object.__basicsize__ + _WORD

_PLAIN = (bool, int, float, str, type(None))
_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_BUILT_IN = frozenset(vars(torch.nn.Module()))
_DEPTH, _LONGEST_LIST = 3, 256


def entries_of(table: Table) -> list[Any]:
    return list(table) if isinstance(table, list) else [*table, *table.values()]


def are_same(entries: list[Any], others: list[Any]) -> bool:
    return len(entries) == len(others) and all(
        new is old or (type(new) is type(old) and type(new) in _PLAIN and new == old)
        for new, old in zip(entries, others, strict=True)
    )


def own_tables(module: torch.nn.Module) -> Iterator[tuple[str, Table]]:
    """With their paths. Those of its submodules are not among them."""
    attributes = vars(module)
    yield "", attributes
    yield from ((name, attributes[name]) for name in _MODULE_TABLES if _is_table(attributes[name]))
    for name, value in attributes.items():
        if name not in _BUILT_IN:
            yield from _tables_in(value, name, _DEPTH)


def _is_table(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and len(value) <= _LONGEST_LIST)


def _is_settings(value: Any) -> bool:
    """Any other object may be a logger or a trainer, which changes all the time."""
    is_record = dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace)
    is_named = type(value).__name__.endswith(("Config", "Namespace", "Args"))
    return (is_record or is_named) and isinstance(getattr(value, "__dict__", None), dict)


def _tables_in(value: Any, path: str, depth: int) -> Iterator[tuple[str, Table]]:
    table = vars(value) if _is_settings(value) and not isinstance(value, torch.nn.Module) else value
    if _is_table(table):
        yield path, table
    if depth > 1 and (_is_table(table) or type(table) is tuple):
        for entry in table.values() if isinstance(table, dict) else table:
            if type(entry) not in _PLAIN:
                yield from _tables_in(entry, path, depth - 1)


def refill(table: Table, entries: list[Any]) -> None:
    if isinstance(table, list):
        table[:] = entries
        return
    kind: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    kind.clear(table)
    kind.update(table, zip(entries, entries[len(entries) // 2 :], strict=False))


class EntryWatch:
    """Notices entries that are replaced, added or removed.

    After a large model has run, every Python object is out of the cache, and visiting BERT's took
    a millisecond. So the stamps of all dicts are read in one gather, whose misses overlap.
    """

    def __init__(self, tables: Iterable[Table]) -> None:
        distinct = {id(table): table for table in tables}.values()
        self._stamped = [t for t in distinct if _HAS_STAMPS and isinstance(t, dict)]
        self._others = [t for t in distinct if not (_HAS_STAMPS and isinstance(t, dict))]
        self._stamped_entries = list(map(entries_of, self._stamped))
        self._other_entries = list(map(entries_of, self._others))
        words = sorted((id(table) + _STAMP_FIELD) // _WORD for table in self._stamped)
        first, count = (words[0], words[-1] + 1 - words[0]) if words else (1, 0)
        span = (ctypes.c_int64 * count).from_address(first * _WORD)
        self._memory = np.frombuffer(memoryview(span), np.int64)
        self._places, self._stamps = np.array(words, np.intp) - first, b""

    def has_changed(self) -> bool:
        if (stamps := self._memory.take(self._places).tobytes()) != self._stamps:
            if _differ(self._stamped, self._stamped_entries):
                return True
            self._stamps = stamps
        return bool(self._others) and _differ(self._others, self._other_entries)


def _differ(tables: Iterable[Table], entries: list[list[Any]]) -> bool:
    return not all(map(are_same, map(entries_of, tables), entries))


def watch_module(module: torch.nn.Module) -> EntryWatch:
    """Its parameters, buffers, submodules, hooks and attributes, `training` among them."""
    everywhere = torch.nn.modules.module
    tables = (table for part in module.modules() for _, table in own_tables(part))
    return EntryWatch(
        [*tables, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    )
