"""The serialized ATen program. Saved models carry it as JSON, so it may only ever be added to.

docs/pytorch.md describes the format.
"""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict

VERSION = 1


class Node(TypedDict):
    """An argument is JSON, or `{"value": name}`, `{"float": "-inf"}` or `{"graph": ...}`."""

    name: str
    op: str
    args: list[Any]
    dtypes: list[str | None]  # of the results; None for what is not a tensor
    origin: str


class Graph(TypedDict):
    parameters: list[str]
    nodes: list[Node]
    results: list[Any]


class Input(TypedDict):
    """Axes of one name must be equal. `holds` is how guards name the value of an integer."""

    name: str
    dtype: str
    shape: list[int | str]
    holds: NotRequired[str]


class Trace(TypedDict):
    """A graph, and the calls that it holds for."""

    inputs: list[Input]
    guards: list[str]
    graph: Graph


class Program(Trace):
    version: int
    outputs: list[str]
    alternatives: NotRequired[list[Trace]]  # for calls that break the program's own guards
