"""Prints a kernel as text, with its arguments named by position.

Kernels with equal text can share their code: the layers of a model differ only in arguments.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from anyshape.dims import Atom, Call, Expr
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


def listing_of(kernel: Kernel) -> Listing:
    printer = _Printer(kernel)
    for term in walk(kernel.stores):
        printer.define(term)
    parts = [f"{name} = {printer.show(value)}" for name, value in vars(kernel).items()]
    text = "\n".join([type(kernel).__name__, *printer.lines, *parts])
    return Listing(text, tuple(printer.buffers), tuple(printer.sizes), tuple(printer.failures))


class _Printer:
    def __init__(self, kernel: Kernel) -> None:
        self.lines: list[str] = []
        self.buffers: dict[Buffer, int] = {}
        self.sizes: dict[Atom, int] = {}
        self.failures: dict[Failure, int] = {}
        self._names: dict[Any, str] = {
            buffer: f"{buffer.name}:{buffer.dtype}" for buffer in kernel.private
        }

    def define(self, term: Term) -> None:
        parts = [self.show(getattr(term, f.name)) for f in fields(term) if f.name != "dtype"]
        self._names[term] = f"%{len(self._names)}"
        kind = type(term).__name__
        self.lines.append(
            f"{self._names[term]}: {term.dtype.type.__name__} = {kind} {' '.join(parts)}"
        )

    def show(self, value: Any) -> str:
        match value:
            case tuple():
                return f"({', '.join(map(self.show, value))})"
            case Term() | Buffer() | Axis() if value in self._names:
                return self._names[value]
            case Expr():
                return " + ".join("*".join([str(n), *map(self.show, m)]) for m, n in value.terms)
            case View():
                return self.show(value.axes)
            case Axis():
                extent = self.show(value.extent)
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
                return type(value).__name__ + self.show(tuple(vars(value).values()))
        return str(value)
