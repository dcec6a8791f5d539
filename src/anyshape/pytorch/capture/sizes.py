"""Writes the tracer's size expressions, which are in SymPy, as nodes over the graph's values."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from anyshape.errors import UnsupportedError

_FUNCTIONS = {
    "Add": "add", "Mul": "mul", "Pow": "pow", "PowByNatural": "pow", "Max": "max", "Min": "min",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
}  # fmt: skip


class SizeWriter:
    """`written` holds the reference to each FX node so far, and `add` appends a node."""

    def __init__(self, written: Mapping[fx.Node, Any], add: Callable[..., Any]) -> None:
        self._written, self._add = written, add
        self._sources: dict[Any, tuple[fx.Node, int | None]] = {}
        self._searched = 0

    def known(self, size: int | torch.SymInt) -> Any:
        """The size, if it is a number or an earlier value has it. Otherwise None."""
        return size if isinstance(size, int) else self._find(size.node.expr)

    def computed(self, size: int | torch.SymInt, origin: str) -> Any:
        def visit(expression: Any) -> Any:
            if (found := self._find(expression)) is not None:
                return found
            if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
                raise UnsupportedError(f"{origin}: a stride or offset of {size} is not supported")
            return functools.reduce(
                lambda *pair: self._add(f"number.{function}", list(pair), [None], origin),
                map(visit, expression.args),
            )

        return size if isinstance(size, int) else visit(size.node.expr)

    def _find(self, expression: Any) -> Any:
        if expression.is_Integer:
            return int(expression)
        for node in itertools.islice(self._written, self._searched, None):
            traced = node.meta.get("val")
            sizes = enumerate(traced.shape) if torch.is_tensor(traced) else [(None, traced)]
            for axis, size in sizes:
                if isinstance(size, torch.SymInt) and self._written[node] is not None:
                    self._sources.setdefault(size.node.expr, (node, axis))
        self._searched = len(self._written)
        if expression not in self._sources:
            return None
        node, axis = self._sources[expression]
        source = self._written[node]
        return source if axis is None else self._add("sym_size.int", [source, axis], [None])
