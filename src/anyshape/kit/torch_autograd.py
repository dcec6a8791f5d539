"""Joins an operator to torch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anyshape.kit.operator import Operator, overrides
from anyshape.kit.torch_shapes import empty_results

Complete = Callable[[Sequence[Any]], list[Any]]


def register_autograd(definition: Operator, library: Any, complete: Complete) -> None:
    """Also without a gradient, where torch would only warn, and take it to be zero."""
    if overrides(definition, "_in_steps"):
        _register_steps(definition, library, complete)
    else:
        _register_gradient(definition, library)


def _split(definition: Operator, arguments: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    count, names = len(definition.inputs), (a.name for a in definition.attributes)
    return arguments[:count], dict(zip(names, arguments[count:], strict=True))


def _register_gradient(definition: Operator, library: Any) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors, ctx.attributes = _split(definition, inputs)
        results = output if isinstance(output, tuple) else (output,)
        saved = definition.saved_for_gradient(results, *tensors, **ctx.attributes)
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in saved))
        ctx.others = [None if torch.is_tensor(x) else x for x in saved]

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        saved = [other if tensor is None else tensor for tensor, other in pairs]
        results = definition.gradient(gradients, *saved, **ctx.attributes)
        return (*results, *[None] * len(definition.attributes))[: len(ctx.needs_input_grad)]

    torch.library.register_autograd(
        f"anyshape::{definition.name}", backward, setup_context=setup_context, lib=library
    )


def _register_steps(definition: Operator, library: Any, complete: Complete) -> None:
    """A trace keeps the operator whole, until it is run with gradients."""
    operator = getattr(torch.ops.anyshape, definition.name).default

    def run(keys: Any, *given: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*given):
            empty_results(definition, complete(given))  # which validates the call
            inputs, attributes = _split(definition, complete(given))
            return definition._in_steps(*inputs, **attributes)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *given)

    library.impl(definition.name, run, "Autograd", with_keyset=True)
