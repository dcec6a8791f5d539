"""Handles the side effects that `forward` has on its module and its inputs while it is traced."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.graphs import hint
from anyshape.pytorch.watch.attributes import (
    Table,
    are_same,
    entries_of,
    own_tables,
    refill,
)


@contextlib.contextmanager
def attributes_restored(module: torch.nn.Module, warns: bool = False) -> Iterator[None]:
    """Restores the module's attributes, or the tracer's fake tensors would stay in it."""
    before = [
        (part, path, table, entries_of(table))
        for part in module.modules()
        for path, table in own_tables(part)
    ]
    lost = []
    try:
        yield
    finally:
        for part, path, table, entries in before:
            if not are_same(entries_of(table), entries):
                # torch's own layers only keep what they can compute again.
                if warns and not type(part).__module__.startswith("torch."):
                    names = _state_among(table, entries)
                    lost += [f"{type(part).__name__}.{path or name}" for name in names]
                refill(table, entries)
    if lost:
        warnings.warn(
            f"forward changes {', '.join(dict.fromkeys(lost))}, which a compiled model does not "
            "keep from one call to the next. State belongs in a buffer or in an argument",
            stacklevel=1,
        )


def _state_among(table: Table, old_entries: list[Any]) -> Iterator[Any]:
    """The keys of the numbers and tensors that are new. Flags and hooks are a lazy set-up."""
    if isinstance(table, list):
        old, new = dict(enumerate(old_entries)), dict(enumerate(table))
    else:
        old, new = dict(zip(old_entries, old_entries[len(old_entries) // 2 :], strict=False)), table
    for key, value in new.items():
        if not are_same([value], [old.get(key)]) and any(map(_is_state, pytree.tree_leaves(value))):
            yield key


def _is_state(value: Any) -> bool:
    return torch.is_tensor(value) or type(value) in (int, float, torch.SymInt, torch.SymFloat)


@contextlib.contextmanager
def assignments_as_writes(module: torch.nn.Module) -> Iterator[None]:
    """torch would forget `self.count = self.count + 1` in any module but the outermost."""
    before = [(part._buffers, dict(part._buffers)) for part in module.modules()]
    yield
    writes = []
    for table, entries in before:
        for name, old in entries.items():
            if (new := table.get(name)) is old:
                continue
            if old is not None and new is not None and _has_type_of(new, old):
                writes.append((old, new.clone()))
            else:
                warnings.warn(
                    f"the module gives its buffer {name!r} another shape or dtype, "
                    "which a compiled model does not keep from one call to the next",
                    stacklevel=1,
                )
            table[name] = old
    for old, new in writes:
        old.copy_(new)


def _has_type_of(x: torch.Tensor, other: torch.Tensor) -> bool:
    return x.dtype == other.dtype and statically_known_true(sym_eq(x.shape, other.shape))


@contextlib.contextmanager
def refusing_new_shapes(leaves: Sequence[Any], paths: Sequence[str]) -> Iterator[None]:
    """Refuses an in-place reshape of an input, on which torch would fail later and obscurely."""

    def layout(x: Any) -> list[int | None]:
        return list(map(hint, (*x.shape, *x.stride()))) if torch.is_tensor(x) else []

    before = list(map(layout, leaves))
    yield
    for x, path, old in zip(leaves, paths, before, strict=True):
        if layout(x) != old:
            raise UnsupportedError(
                f"forward changes the shape of input {path!r} in place: "
                "write x = x.unsqueeze(0) for x.unsqueeze_(0), and so on"
            )
