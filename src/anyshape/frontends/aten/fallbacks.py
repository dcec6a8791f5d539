"""Lowers an operator that has no lowering of its own to a call of PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anyshape.dims import Expr, Size, Symbol
from anyshape.frontends.aten.calls import Call, Real
from anyshape.frontends.aten.operators.complex_numbers import Complex, from_pairs, to_pairs
from anyshape.frontends.aten.torch_calls import Operand, TorchCall
from anyshape.graph import TensorType, Value
from anyshape.graph.dtypes import BOOL, FLOAT64, INT64
from anyshape.primitives.control import Fallback

FALLBACK = "fallback"

_NUMBERS = {"int": INT64, "bool": BOOL, "float": FLOAT64}


def lower_fallback(
    c: Call,
    name: str,
    arguments: Mapping[str, Any],
    results: Sequence[Sequence[Size | None] | str | None],
    orders: Mapping[str, Sequence[int]],
) -> list[Any]:
    """Each of `results` is a tensor's traced shape, a number's type, or None if it is not read.

    The tracer takes sizes to be at least 2, so its shapes are only assumed. The general program
    learns every size from the call, as any program does where a traced size is None.
    """
    operands: list[Value] = []
    learned: list[Symbol] = []

    def operand(x: Any) -> Any:
        match x:
            case list():
                return list(map(operand, x))
            case Value():
                operands.append(x)
                return Operand(len(operands) - 1, "tensor")
            case Complex():
                operands.append(to_pairs(c, x))
                return Operand(len(operands) - 1, "complex")
            case Real() | Expr():
                operands.append(c.tensor(x, FLOAT64 if isinstance(x, Real) else INT64))
                return Operand(len(operands) - 1, "number")
        return x

    def size(traced: Size | None) -> Size:
        if traced is not None and c.facts.optimistic:
            return traced
        learned.append(c.facts.fresh())
        return learned[-1].size

    read = [place for place, result in enumerate(results) if result is not None]
    types = []
    for result, dtype in ((results[place], c.dtypes[place]) for place in read):
        if isinstance(result, str):
            types.append(TensorType(_NUMBERS[result], ()))
            continue
        assert result is not None and dtype is not None
        shape = tuple(map(size, result))
        is_complex = dtype.kind == "c"
        types.append(
            TensorType(np.finfo(dtype).dtype, (*shape, 2))
            if is_complex
            else TensorType(dtype, shape)
        )
    named = {key: operand(value) for key, value in arguments.items()}
    call = TorchCall(name, named, orders, read, c.facts.origin)
    op = Fallback(
        tuple(types),
        tuple(learned),
        call.short_name,
        call,
        is_pure=False,
        assumes_sizes=c.facts.optimistic,
    )
    found: list[Any] = [None] * len(results)
    for place, y in zip(read, c.b.emit_control(op, *operands), strict=True):
        if (dtype := c.dtypes[place]) is None:
            found[place] = Real(y) if y.dtype == FLOAT64 else c.b.item(y)
        else:
            found[place] = from_pairs(c, y) if dtype.kind == "c" else y
    return found
