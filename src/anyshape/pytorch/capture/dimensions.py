"""Names the symbolic sizes of a traced program's inputs, and collects the tracer's guards."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from anyshape.frontends.aten.program import Input
from anyshape.pytorch.capture.conditions import is_zero_one_guard
from anyshape.pytorch.capture.graphs import dtype_name
from anyshape.pytorch.capture.intercepts import Comparison

_ANY_SIZE = 8
_RESERVED = ("min", "max", "abs", "math", "float", "round", "bcast")


class Dimensions:
    """The input sizes of a trace, and the conditions on them.

    `guards` must hold. `zero_one_guards` come from torch's 0/1 specialization: they only exclude a
    size of 0 or 1, which seldom matters.
    """

    def __init__(self) -> None:
        self.inputs: list[Input] = []
        self.examples: dict[str, int | None] = {}  # by name, the size that was traced
        self.guards: list[str] = []
        self.zero_one_guards: list[str] = []
        self._names: dict[Any, str] = {}  # by sympy expression
        self._environment: Any = None

    def declare(self, name: str, traced: Any) -> None:
        if isinstance(traced, torch.Tensor):
            shape = [self._size(size, f"{name}_{axis}") for axis, size in enumerate(traced.shape)]
            dtype = dtype_name(traced, f"input '{name}'")
            self.inputs.append(Input(name=name, dtype=dtype, shape=shape))
            return
        own, size = self._new_name(name), self._size(traced, name, is_new=True)
        self.inputs.append(Input(name=name, dtype="int64", shape=[], holds=own))
        self.examples.setdefault(own, None)
        self.guards.append(f"{own} >= 0" if size == own else f"{own} == {size}")

    def _size(self, size: int | torch.SymInt, wanted: str, is_new: bool = False) -> int | str:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        expression, self._environment = size.node.expr, size.node.shape_env
        if expression not in self._names:
            name = self._new_name(wanted if is_new else self._given_name(expression) or wanted)
            self._names[expression], self.examples[name] = name, size.node.hint
        return self._names[expression]

    def _given_name(self, expression: Any) -> str | None:
        """Returns the name that the user gave the size with a `torch.export.Dim`, if any."""
        given = self._environment.source_name_to_debug_name
        sources = self._environment.var_to_sources.get(expression, ()) if given else ()
        names = (given.get(s.name() if callable(s.name) else s.name, "") for s in sources)
        return next((name for name in names if name.isidentifier()), None)

    def _new_name(self, wanted: str) -> str:
        name = re.sub(r"\W+|^(?=\d)", "_", wanted, flags=re.ASCII)
        while name in self.examples or name in _RESERVED or keyword.iskeyword(name):
            name += "_"
        return name

    def collect(
        self, ranges: Mapping[Any, Any], written: Iterable[str], inner_sizes: Iterable[Any]
    ) -> None:
        """`written` are more guards, as text. `inner_sizes` are those of all tensors."""
        symbols = self._solved()
        for name in self._names.values():
            self.zero_one_guards += [f"{name} != 0", f"{name} != 1"]
        conditions = []
        for expression, name in self._names.items():
            if not expression.is_symbol:
                conditions.append(sympy.Eq(sympy.Symbol(name), expression, evaluate=False))
        for expression, bounds in ranges.items():
            # As in torch, a lower bound of 2 is the tracer's and not the user's.
            if bounds.lower.is_Integer and bounds.lower > 2:
                conditions.append(sympy.Ge(expression, bounds.lower, evaluate=False))
            if bounds.upper.is_Integer:
                conditions.append(sympy.Le(expression, bounds.upper, evaluate=False))
        traced = self._environment.guards if self._environment else []
        conditions += [self._environment.replace(guard.expr) for guard in traced]
        known = {*symbols, *map(sympy.Symbol, self._names.values())}
        printer = _Printer(symbols)
        texts = [
            printer.doprint(part)
            for condition in conditions
            for whole in sympy.And.make_args(condition)
            for part in _without_common_factor(whole)
            if part.free_symbols and part.free_symbols <= known  # the rest are nodes of the graph
        ]
        sizes = list(self._texts(inner_sizes).values())
        ties = [text for text in texts if re.match(r"\w+ == ", text)]
        example = {name: size or _ANY_SIZE for name, size in self.examples.items()}
        for text in dict.fromkeys([*texts, *written]):
            is_zero_one = is_zero_one_guard(text, example, sizes, ties)
            kept = self.zero_one_guards if is_zero_one else self.guards
            kept += [] if text in kept else [text]

    def collect_branches(self, comparisons: Sequence[Comparison]) -> list[str]:
        """Returns the comparisons as text, and adds them to the 0/1 guards.

        One that the tracer has a guard for never fails alone.
        """
        sizes = self._texts({comparison.size for comparison in comparisons})
        texts = [
            f"{sizes[size]} {how} {number}" for size, how, number in comparisons if size in sizes
        ]
        self.zero_one_guards = list(dict.fromkeys([*self.zero_one_guards, *texts]))
        return list(dict.fromkeys(texts))

    def _texts(self, expressions: Iterable[Any]) -> dict[Any, str]:
        """Prints the expressions that depend only on the sizes of the inputs."""
        if self._environment is None:
            return {}
        symbols = self._solved()
        printer, current = _Printer(symbols), {e: self._environment.replace(e) for e in expressions}
        return {
            expression: printer.doprint(now)
            for expression, now in current.items()
            if now.free_symbols and now.free_symbols <= symbols.keys()
        }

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


def _without_common_factor(condition: Any) -> list[Any]:
    """The tracer compares strides, as in `n*h*w > n`, where it means `h*w > 1`."""
    if isinstance(condition, sympy.Ne | sympy.Gt | sympy.Lt):
        sides = condition.args
        for large, small in (
            (sides, sides[::-1])
            if isinstance(condition, sympy.Ne)
            else [(condition.gts, condition.lts)]
        ):
            if large.is_integer and small.is_nonnegative and small.free_symbols:
                ratio = sympy.cancel(large / small)
                if ratio.free_symbols and ratio.as_numer_denom()[1] == 1:
                    relation = sympy.Ne if isinstance(condition, sympy.Ne) else sympy.Gt
                    return [relation(ratio, 1, evaluate=False), sympy.Ne(small, 0, evaluate=False)]
    return [condition]


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[Any, str]) -> None:
        super().__init__()
        self._symbol_names = names

    def _print_Symbol(self, expr: Any) -> str:
        return self._symbol_names.get(expr, str(expr.name))
