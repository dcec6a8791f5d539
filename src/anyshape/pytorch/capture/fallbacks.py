"""Decides which operators run in PyTorch between native segments, and writes their arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from anyshape.frontends.aten.calls import LIMITS
from anyshape.frontends.aten.lowering import is_supported
from anyshape.frontends.aten.operators.complex_numbers import takes_complex
from anyshape.frontends.aten.torch_calls import is_callable
from anyshape.pytorch.capture.layouts import memory_order
from anyshape.pytorch.capture.sizes import SizeWriter

_NUMBERS = {torch.SymInt: "int", torch.SymBool: "bool", torch.SymFloat: "float"}


@dataclass(frozen=True)
class OperatorCall:
    target: Any  # an OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    traced: Any  # the tracer's stand-ins for the results
    read: Set[Any] | None  # the positions of those that are read, or None for all

    @property
    def given(self) -> dict[str, Any]:
        names = (argument.name for argument in self.target._schema.arguments)
        return {**dict(zip(names, self.args, strict=False)), **self.kwargs}

    @property
    def arguments(self) -> list[tuple[Any, Any]]:
        """Each argument of the schema, with its value or its default."""
        given = self.given
        return [(a, given.get(a.name, a.default_value)) for a in self.target._schema.arguments]

    @property
    def tensors(self) -> list[torch.Tensor]:
        leaves = pytree.tree_leaves([list(self.args), dict(self.kwargs), self.traced])
        values = (x.meta.get("val") if isinstance(x, fx.Node) else x for x in leaves)
        return [x for x in values if isinstance(x, torch.Tensor)]

    def results_read(self) -> Any:
        if self.read is None or not isinstance(self.traced, list | tuple):
            return self.traced
        return [x if place in self.read else None for place, x in enumerate(self.traced)]


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in target.tags


def is_lowered(call: OperatorCall, op: str, args: Sequence[Any]) -> bool:
    """Whether `op` has a lowering that covers this call. `args` are as the lowering takes them."""
    if not is_supported(op):
        return False
    is_complex = any(isinstance(x, complex) for x in args)
    if (is_complex or any(x.is_complex() for x in call.tensors)) and not takes_complex(op, args):
        return False
    return op not in LIMITS or LIMITS[op](args, call.read)


def may_fall_back(call: OperatorCall) -> bool:
    """A fallback runs on the CPU, where a GPU's generator and custom kernels are not."""
    is_portable = call.target.namespace in ("aten", "prims") and not is_random(call.target)
    return (
        is_callable(call.target)
        and call.given.get("generator") is None
        and (is_portable or all(x.is_cpu for x in call.tensors))
    )


def fallback_arguments(
    call: OperatorCall, results: Sequence[Any], encode: Callable[[Any], Any], sizes: SizeWriter
) -> list[Any]:
    """Returns the arguments of `lower_fallback`."""

    def argument(value: Any) -> Any:
        match value:
            case list() | tuple():
                return list(map(argument, value))
            case complex():
                return {"complex": encode([value.real, value.imag])}
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(value).removeprefix("torch.")
        return encode(value)

    def result(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return list(map(sizes.known, x.shape))
        return None if x is None else _NUMBERS.get(type(x), type(x).__name__)

    # A random operator fills its result in the order of memory, and a custom one may read strides.
    sees_layout = is_random(call.target) or call.target.namespace not in ("aten", "prims")
    orders = {
        name: order
        for name, x in call.given.items()
        if sees_layout and isinstance(x, fx.Node) and torch.is_tensor(x.meta.get("val"))
        if (order := memory_order(x.meta["val"])) != sorted(order)
    }
    named = {name: argument(value) for name, value in call.given.items()}
    return [
        call.target._name,
        {"attributes": named},
        list(map(result, results)),
        {"attributes": orders},
    ]
