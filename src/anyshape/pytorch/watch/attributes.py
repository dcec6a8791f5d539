"""Notices changes to a module's attributes, and to the lists, dicts and objects among them."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch

from anyshape.pytorch.watch.words import FIELDS, WORD, Words, word_at, words_from

Table: TypeAlias = dict[Any, Any] | list[Any]

# These versions of CPython stamp a dict anew with each change (PEP 509), after its length.
_HAS_STAMPS = sys.implementation.name == "cpython" and sys.version_info < (3, 13)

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
    """Yields a module's tables with their paths, but not those of its submodules."""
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
    """Notices entries that are replaced, added or removed."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._tables = list({id(table): table for table in tables}.values())
        self._words = self._current_words()
        self._entries = list(map(entries_of, self._tables))

    def _current_words(self) -> Words | None:
        """After its length, a dict has its stamp and a list the address of its items."""
        if not _HAS_STAMPS:
            return None
        lists = [table for table in self._tables if isinstance(table, list)]
        lengths = [id(table) + FIELDS for table in lists]
        items = (words_from(word_at(id(table) + FIELDS + WORD), len(table)) for table in lists)
        seconds = [id(table) + FIELDS + WORD for table in self._tables]
        return Words([*lengths, *seconds], itertools.chain.from_iterable(items))

    def has_changed(self) -> bool:
        if self._words and self._words.are_unchanged():
            return False
        words = self._current_words()
        if not all(map(are_same, map(entries_of, self._tables), self._entries)):
            return True
        # An equal number may have replaced another. It is kept, so that its address stays its own.
        self._words, self._entries = words, list(map(entries_of, self._tables))
        return False


def watch_modules(*modules: torch.nn.Module) -> EntryWatch:
    """Watches modules' parameters, buffers, submodules, hooks and attributes (`training` too)."""
    everywhere = torch.nn.modules.module
    tables = (table for m in modules for part in m.modules() for _, table in own_tables(part))
    return EntryWatch(
        [*tables, everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    )
