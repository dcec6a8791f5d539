"""Operators that are defined above the front ends: in `anyshape.ops`, or in other packages.

The kit enters each operator here. Its module is imported only when a model names the operator.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anyshape.errors import ModelError
from anyshape.graph import Value
from anyshape.primitives import GraphBuilder

DOMAIN = "anyshape"
ENTRY_POINTS = "anyshape.operators"
_BUILT_IN = "anyshape.ops"


@dataclass(frozen=True)
class NodeCall:
    """A use of an operator in a model, before its declarations are applied."""

    name: str
    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    rule: str | None  # the JSON shape rule on the node


Extension = Callable[[GraphBuilder, NodeCall], Sequence[Value]]

extensions: dict[str, Extension] = {}


def find_extension(name: str) -> Extension | None:
    if name not in extensions:
        importlib.import_module(_BUILT_IN)
    if name not in extensions:
        _load_entry_points(name)
    return extensions.get(name)


def _load_entry_points(name: str) -> None:
    """Tries those called `name` first. A broken one matters only if no other has the operator."""
    from importlib.metadata import entry_points

    problems: list[tuple[str, Exception | None]] = []
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name != name):
        owner = f" of {entry.dist.name}" if entry.dist else ""
        label = f"the entry point '{entry.name} = {entry.value}'{owner}"
        try:
            entry.load()
        except Exception as error:  # another package's import may raise anything
            problems.append((f"{label} cannot be loaded ({type(error).__name__}: {error})", error))
        else:
            if entry.name == name and name not in extensions:
                problems.append((f"{label} does not pass it to kit.register", None))
        if name in extensions:
            return
    if problems:
        listed = "; ".join(problem for problem, _ in problems)
        raise ModelError(f"there is no operator {DOMAIN}.{name}: {listed}") from problems[0][1]
