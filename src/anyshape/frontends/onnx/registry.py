"""The registry of converters, which decompose ONNX operators into primitives."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from anyshape.dims import Size
from anyshape.frontends.onnx import operators
from anyshape.graph import Value

if TYPE_CHECKING:
    from anyshape.frontends.onnx.context import NodeContext
    from anyshape.primitives import GraphBuilder


@dataclass(frozen=True)
class TensorList:
    """An ONNX sequence. Its length is fixed, so it exists only while the graph is converted."""

    tensors: tuple[Value, ...]


@dataclass(frozen=True)
class TensorStack:
    """A sequence whose length is known only at run time.

    Its tensors share a shape, and are stacked.
    """

    stack: Value


@dataclass(frozen=True)
class TensorSequence:
    """A sequence whose length is known only at run time, and whose tensors may differ in shape."""

    length: Size
    at: Callable[[GraphBuilder, Size], Value]  # builds the tensor at a position that exists


@dataclass(frozen=True)
class Strings:
    """A tensor of strings. Equal strings have equal codes."""

    codes: Value


@dataclass(frozen=True)
class Maps:
    """One map or, if there are rows of values, a sequence of maps that have the same keys."""

    keys: Value | Strings
    values: Value | Strings


Sequences: TypeAlias = TensorList | TensorStack | TensorSequence
Entry: TypeAlias = Value | Strings | Maps | Sequences
# Outputs that the node does not ask for may be None or left off, or given all the same.
Results: TypeAlias = Entry | Sequence[Entry | None]
Convert: TypeAlias = Callable[["NodeContext"], Results]
ConvertT = TypeVar("ConvertT", bound=Convert)

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


@dataclass(frozen=True)
class Converter:
    convert: Convert
    since: int
    limits: str


_table: dict[tuple[str, str], list[Converter]] = {}


def converter(
    *names: str, domain: str = "", since: int = 1, limits: str = ""
) -> Callable[[ConvertT], ConvertT]:
    """Registers a function for the operators `names`, from opset `since` to the next entry's.

    `limits` tells readers of the operator table what is refused or falls back.
    """

    def register(convert: ConvertT) -> ConvertT:
        for name in names:
            versions = _table.setdefault((domain, name), [])
            assert all(known.since != since for known in versions), f"{name} has two converters"
            versions.append(Converter(convert, since, limits))
            versions.sort(key=lambda entry: entry.since)
        return convert

    return register


@functools.cache
def converters() -> Mapping[tuple[str, str], Sequence[Converter]]:
    """The converters of each (domain, operator), oldest first."""
    for family in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{family.name}")
    return _table


def find_converter(domain: str, name: str, opset: int) -> Converter | None:
    versions = converters().get((domain, name), ())
    return next((entry for entry in reversed(versions) if entry.since <= opset), None)
