"""Prints a kernel as text, with its arguments named by position.

Kernels with equal text can share their code: the layers of a model differ only in arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from anyshape.dims import Atom, Call, Expr, Size
from anyshape.loops.access import is_flag, is_local
from anyshape.loops.kernels import Kernel, Nest, Rows
from anyshape.loops.statements import Bind, For, OnlyIf, Phase, Prefetch
from anyshape.loops.terms import Buffer, Failure, Indirect, Term, walk
from anyshape.loops.views import Axis, View


@dataclass(frozen=True)
class Listing:
    text: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Atom, ...]
    failures: tuple[Failure, ...]


def listing_of(kernel: Kernel, spell: Callable[[int], str] = str) -> Listing:
    """`spell` writes the numbers in extents and offsets, other than those inside a call."""
    printer = _Printer(kernel, spell)
    for term in walk(kernel.stores):
        printer.define(term)
    parts = [f"{name} = {printer.field(name, value)}" for name, value in vars(kernel).items()]
    text = "\n".join([type(kernel).__name__, *printer.lines, *parts])
    return Listing(text, tuple(printer.buffers), tuple(printer.sizes), tuple(printer.failures))


class _Printer:
    def __init__(self, kernel: Kernel, spell: Callable[[int], str]) -> None:
        self._spell = spell
        self.lines: list[str] = []
        self.buffers: dict[Buffer, int] = {}
        self.sizes: dict[Atom, int] = {}
        self.failures: dict[Failure, int] = {}
        self._names: dict[Any, str] = {
            buffer: f"{buffer.name}:{buffer.dtype}" for buffer in kernel.private
        }

    def define(self, term: Term) -> None:
        parts = [self.field(f.name, getattr(term, f.name)) for f in fields(term)[1:]]
        self._names[term] = f"%{len(self._names)}"
        kind = type(term).__name__
        self.lines.append(
            f"{self._names[term]}: {term.dtype.type.__name__} = {kind} {' '.join(parts)}"
        )

    def field(self, name: str, value: Any) -> str:
        is_size = name in ("extent", "offset", "stride", "inner") and not isinstance(value, Axis)
        return self._polynomial(value, self._spell) if is_size else self.show(value)

    def _polynomial(self, size: Size, spell: Callable[[int], str]) -> str:
        if isinstance(size, int):
            return spell(size)
        return " + ".join("*".join([spell(n), *map(self.show, m)]) for m, n in size.terms)

    def show(self, value: Any) -> str:
        match value:
            case tuple():
                return f"({', '.join(map(self.show, value))})"
            case Term() | Buffer() | Axis() if value in self._names:
                return self._names[value]
            case Expr():
                return self._polynomial(value, str)
            case View():
                return self.show(value.axes)
            case Axis():
                extent = self.field("extent", value.extent)
                self._names[value] = f"i{len(self._names)}"
                self.lines.append(f"{self._names[value]} < {extent}")
                return self._names[value]
            case Indirect():
                return self._names[value.term]
            case Call() if is_local(value):
                return value.function + self.show(value.args)
            case Atom():
                kind = "flag" if is_flag(value.size) else "size"  # code may rely on its range
                return f"{kind}{self.sizes.setdefault(value, len(self.sizes))}"
            case Buffer():
                return f"buffer{self.buffers.setdefault(value, len(self.buffers))}:{value.dtype}"
            case Failure():
                return f"failure{self.failures.setdefault(value, len(self.failures))}"
            case Nest():
                ordered = self.show(tuple(axis for axis in value.axes if axis in value.ordered))
                return f"for {self.show(value.axes)} ordered {ordered}: {self.show(value.stores)}"
            case Rows() | Phase() | For() | OnlyIf() | Bind() | Prefetch():
                parts = ", ".join(self.field(*item) for item in vars(value).items())
                return f"{type(value).__name__}({parts})"
        return str(value)
