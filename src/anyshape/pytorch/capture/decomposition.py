"""Applies torch's own decompositions to the operators that have no lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table

from anyshape.frontends.aten.lowering import is_supported
from anyshape.pytorch.capture.corrections import refuse_unfold_backward
from anyshape.pytorch.capture.fallbacks import is_random
from anyshape.pytorch.capture.graphs import operator_name

aten = torch.ops.aten

# These are written by `strided`, which needs their arguments as they are.
_NOT_DECOMPOSED = frozenset(["as_strided_copy", "as_strided_scatter"])


def decompositions(preferred: Mapping[Any, Any] | None = None) -> dict[Any, Any]:
    return {**_usable(preferred or {}), **_default_table()}


@functools.cache
def _default_table() -> dict[Any, Any]:
    """A random operator is left whole, since its decomposition would draw other numbers."""
    table = {op: rule for op, rule in _usable(decomposition_table).items() if not is_random(op)}
    for op, rule in table.items():
        if op.overloadpacket in (aten.linspace, aten.logspace):
            table[op] = _floats_only(rule)
    table[aten.unfold_backward.default] = refuse_unfold_backward
    return table


def _floats_only(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For integers, eager mode truncates the bounds first."""

    def decompose(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        is_float = dtype is None or dtype.is_floating_point
        return rule(*args, dtype=dtype, **kwargs) if is_float else NotImplemented

    return decompose


def _usable(table: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, torch._ops.OpOverload)
        and not is_supported(operator_name(op))
        and op._schema.name.removeprefix("aten::") not in _NOT_DECOMPOSED
    }
