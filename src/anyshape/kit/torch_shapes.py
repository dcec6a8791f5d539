"""An operator's result types for torch's fake and meta tensors, from its one definition."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyshape import dims
from anyshape.dims import Atom, Call, Facts, Size, Symbol
from anyshape.errors import InputError, ModelError
from anyshape.graph import TensorType
from anyshape.kit.expansion import result_types, validated
from anyshape.kit.operator import Operator
from anyshape.primitives import GraphBuilder
from anyshape.pytorch.tensors import torch_dtype
from anyshape.runtime.dtypes import numpy_dtype

_min: Callable[..., Any] = torch.sym_min
_max: Callable[..., Any] = torch.sym_max
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "min": _min,
    "max": _max,
    "bcast": lambda a, b: a * b // _max(_min(a, b), 1),
    "if_zero": lambda test, a, b: b + (a - b) * (1 - _min(abs(test), 1)),
    "if_nonnegative": lambda test, a, b: b + (a - b) * _max(_min(test + 1, 1), 0),
}


def empty_results(definition: Operator, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """torch's symbolic sizes become ours and back, so that they stay symbolic."""
    sizes = _Sizes()
    b = GraphBuilder(Facts(optimistic=False))
    b.facts.origin = definition.name
    named: dict[str, Any] = {}
    for declared, tensor in zip(definition.inputs, arguments, strict=False):
        named[declared.name] = None
        if tensor is not None:
            shape = tuple(map(sizes.ours, tensor.shape))
            kind = TensorType(numpy_dtype(tensor.dtype), shape)
            named[declared.name] = b.input(kind, declared.name)
    for attribute, given in zip(definition.attributes, arguments[len(named) :], strict=True):
        is_symbolic = attribute.varies and isinstance(given, torch.SymInt)
        named[attribute.name] = (
            sizes.ours(given, lower=None) if is_symbolic else attribute.parse(given)
        )
    try:
        call = validated(definition, b, named)
        types = result_types(definition, call) or [y.type for y in definition.body(call) or ()]
    except ModelError as error:
        raise InputError(str(error)) from None
    device = next(x.device for x in arguments if isinstance(x, torch.Tensor))
    # What could not be decided here is checked when the operator runs.
    return [
        torch.empty(
            [sizes.theirs(b.facts.simplify(size)) for size in result.shape],
            dtype=torch_dtype(result.dtype),
            device=device,
        )
        for result in types
    ]


class _Sizes:
    def __init__(self) -> None:
        self._theirs: dict[Atom, Any] = {}
        self._from_data: dict[Size, Any] = {}

    def ours(self, size: Any, lower: int | None = 0) -> Size:
        if isinstance(size, int):
            return size
        symbol = Symbol.named(str(size), lower)
        self._theirs[symbol] = size
        return symbol.size

    def theirs(self, size: Size) -> Any:
        if any(symbol.born for symbol in dims.symbols_of(size)):
            if size not in self._from_data:
                self._from_data[size] = torch.library.get_ctx().new_dynamic_size()
            return self._from_data[size]
        return sum(
            math.prod(map(self._atom, atoms), start=factor) for atoms, factor in dims.terms_of(size)
        )

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Call):
            return _FUNCTIONS[atom.function](*map(self.theirs, atom.args))
        return self._theirs[atom]
