"""Names the symbolic sizes of a traced program's inputs, and collects the tracer's guards."""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Min
from torch.utils._sympy.printers import PythonPrinter

from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.program import Input
from anyshape.pytorch.capture.graphs import dtype_name

_RESERVED = ("min", "max", "abs", "math", "float", "round", "bcast")


class Dimensions:
    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self._taken: set[str] = set()
        self._ties: list[str] = []  # integers that equal a size or a number
        self._names: dict[Any, str] = {}  # by sympy expression
        self._environment: Any = None

    def declare(self, name: str, traced: Any, is_free: bool = False) -> None:
        """A tensor that `is_free` may have any sizes, whatever it has now."""
        if isinstance(traced, torch.Tensor):
            shape = [
                self._new_name(f"{name}_{axis}") if is_free else self._size(size, f"{name}_{axis}")
                for axis, size in enumerate(traced.shape)
            ]
            dtype = dtype_name(traced, f"input '{name}'")
            self.inputs.append(Input(name=name, dtype=dtype, shape=shape))
            return
        size = self._size(traced, name) if isinstance(traced, torch.SymInt) else None
        own = size if size == name else self._new_name(name)
        self.inputs.append(Input(name=name, dtype="int64", shape=[], holds=str(own)))
        if size not in (None, own):
            self._ties.append(f"{own} == {size}")

    def _size(self, size: int | torch.SymInt, wanted: str) -> int | str:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        expression, self._environment = size.node.expr, size.node.shape_env
        if expression not in self._names:
            self._names[expression] = self._new_name(wanted)
        return self._names[expression]

    def _new_name(self, wanted: str) -> str:
        name = re.sub(r"\W+|^(?=\d)", "_", wanted, flags=re.ASCII)
        while name in self._taken or name in _RESERVED or keyword.iskeyword(name):
            name += "_"
        self._taken.add(name)
        return name

    def guards(self) -> list[str]:
        """All that the trace takes for granted about the sizes, as Python expressions."""
        if (environment := self._environment) is None:
            return self._ties
        symbols = self._solved()
        conditions = []
        for symbol in environment.var_to_sources:
            size, bounds = environment.replace(symbol), environment.var_to_range[symbol]
            for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
                conditions += [relation(size, bound, evaluate=False)] if bound.is_Integer else []
        conditions += [
            sympy.Eq(sympy.Symbol(name), expression, evaluate=False)
            for expression, name in self._names.items()
            if not expression.is_symbol
        ]
        conditions += [_as_bound(environment.replace(guard.expr)) for guard in environment.guards]
        parts = [
            part for each in conditions for part in sympy.And.make_args(each) if part.free_symbols
        ]
        known = {*symbols, *map(sympy.Symbol, self._names.values())}
        if unknown := [part for part in parts if not part.free_symbols <= known]:
            raise UnsupportedError(f"the trace needs {unknown[0]}, which is not about its inputs")
        return list(dict.fromkeys([*self._ties, *map(_Printer(symbols).doprint, parts)]))

    def _solved(self) -> dict[Any, str]:
        """How to compute each symbol, also one that is only seen in a size such as `2*n + 1`."""
        symbols = {e: name for e, name in self._names.items() if e.is_symbol}
        for expression, name in self._names.items():
            for symbol in expression.free_symbols.difference(symbols):
                rest, term = expression.as_independent(symbol, as_Add=True)
                slope = term / symbol
                if slope.is_Integer and rest.free_symbols <= symbols.keys():
                    value = FloorDiv(sympy.Symbol(name, integer=True) - rest, slope)
                    symbols[symbol] = f"({_Printer(symbols).doprint(value)})"
        return symbols


def _as_bound(condition: Any) -> Any:
    """A slice of a table of 512 positions gives `min(512, n) == n`, which is `n <= 512`."""
    if isinstance(condition, sympy.Or):
        return sympy.Or(*map(_as_bound, condition.args))
    if isinstance(condition, sympy.Eq):
        for size, other in (condition.args, condition.args[::-1]):
            if isinstance(other, Min) and size in other.args:
                return sympy.And(*(size <= bound for bound in other.args))
    return condition


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[Any, str]) -> None:
        super().__init__()
        self._symbol_names = names

    def _print_Symbol(self, expr: Any) -> str:
        return self._symbol_names.get(expr, str(expr.name))
