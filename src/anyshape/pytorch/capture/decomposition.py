"""Applies torch's own decompositions to the operators that have no lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from anyshape.frontends.aten.lowering import is_supported
from anyshape.pytorch.capture.corrections import refuse_unfold_backward
from anyshape.pytorch.capture.encoder_layer import encoder_layer
from anyshape.pytorch.capture.fallbacks import is_random
from anyshape.pytorch.capture.graphs import operator_name

aten = torch.ops.aten

_NOT_DECOMPOSED = frozenset(
    [
        # These are written by `strided`, which needs their arguments as they are.
        "as_strided_copy",
        "as_strided_scatter",
        # Eager mode skips a term that is NaN, where their decompositions add it.
        "multi_margin_loss",
        "multilabel_margin_loss_forward",
    ]
)
# A backward pass would have to save their operand, of which they read only the shape.
_SHAPED_LIKE = frozenset(
    [f"{fill}_like" for fill in ("empty", "full", "ones", "zeros")]
    + [f"new_{fill}" for fill in ("empty", "full", "ones", "zeros")]
)


@functools.cache
def decompositions(trains: bool = False) -> dict[Any, Any]:
    """A random operator is left whole, since its decomposition would draw other numbers."""
    table = {
        op: _floats_only(rule) if op.overloadpacket in (aten.linspace, aten.logspace) else rule
        for op, rule in decomposition_table.items()
        if isinstance(op, torch._ops.OpOverload)
        and (not is_supported(name := operator_name(op)) or (trains and name in _SHAPED_LIKE))
        and not is_random(op)
        and op._schema.name.removeprefix("aten::") not in _NOT_DECOMPOSED
    }
    return table | {
        aten.unfold_backward.default: refuse_unfold_backward,
        aten._transformer_encoder_layer_fwd.default: encoder_layer,
    }


def _floats_only(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For integers, eager mode truncates the bounds first."""

    def decompose(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        is_float = dtype is None or dtype.is_floating_point
        return rule(*args, dtype=dtype, **kwargs) if is_float else NotImplemented

    return decompose
