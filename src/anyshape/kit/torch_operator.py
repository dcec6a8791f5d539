"""Defines `torch.ops.anyshape.NAME`, with a fake implementation and autograd."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anyshape.errors import Error, InputError
from anyshape.kit import direct
from anyshape.kit.declarations import REQUIRED, Attribute
from anyshape.kit.operator import Operator, overrides
from anyshape.kit.torch_shapes import empty_results
from anyshape.pytorch.tensors import as_array, as_tensor
from anyshape.runtime.cuda.arrays import Torch, torch_on
from anyshape.runtime.dtypes import numpy_dtype

if TYPE_CHECKING:
    from anyshape.runtime.cuda.executable import CudaExecutable

_library: Any = torch.library.Library("anyshape", "FRAGMENT")  # type: ignore[no-untyped-call]
_MOST_PREPARED = 256
_KINDS = {int: "int", float: "float", bool: "bool", str: "str", list: "int[]"}


def _parameter(attribute: Attribute) -> str:
    kind = "SymInt" if attribute.varies else _KINDS[attribute.kind]
    if attribute.default is None:
        return f"{kind}? {attribute.name}=None"
    default = REQUIRED if attribute.default is REQUIRED else attribute.parse(attribute.default)
    # A schema has no way to spell infinity or NaN.
    if default is REQUIRED or (attribute.kind is float and not math.isfinite(default)):
        return f"{kind} {attribute.name}"
    return f"{kind} {attribute.name}={list(default) if attribute.kind is list else default!r}"


def schema_of(definition: Operator) -> str:
    inputs = [
        f"Tensor? {x.name}=None" if x.optional else f"Tensor {x.name}" for x in definition.inputs
    ]
    spelled = [*inputs, *map(_parameter, definition.attributes)]
    # torch allows no default before a parameter that has none.
    last = max((n for n, text in enumerate(spelled) if "=" not in text), default=0)
    parameters = ", ".join([*(text.partition("=")[0] for text in spelled[:last]), *spelled[last:]])
    count = len(definition.outputs)
    results = "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"
    return f"{definition.name}({parameters}) -> {results}"


def _packed(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _run(definition: Operator, arguments: Sequence[Any]) -> Any:
    count = len(definition.inputs)
    arrays = [x if x is None else as_array(x) for x in arguments[:count]]
    return _packed(list(map(as_tensor, direct.run(definition, [*arrays, *arguments[count:]]))))


def _run_on_gpu(definition: Operator, arguments: Sequence[Any]) -> Any:
    """A small call takes the GPU a few microseconds, so all that can be is looked up at once."""
    tensors = arguments[: len(definition.inputs)]
    kinds = tuple([None if x is None else (x.dtype, x.ndim, x.device) for x in tensors])
    attributes, numbers = direct.split_attributes(definition, arguments)
    arrays, executable = _prepared(definition, kinds, attributes)
    inputs = [arrays.dense(x) for x in tensors if x is not None]
    return _packed(executable.run_with(arrays, [*inputs, *numbers]))


@functools.lru_cache(_MOST_PREPARED)
def _prepared(
    definition: Operator, kinds: tuple[Any, ...], attributes: direct.Signature
) -> tuple[Torch, CudaExecutable]:
    devices = {kind[2] for kind in kinds if kind}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise InputError(f"{definition.name}: the inputs must be on one device, not on {listed}")
    arrays, signature = torch_on(devices.pop()), [k and (numpy_dtype(k[0]), k[1]) for k in kinds]
    return arrays, direct.compiled_for_gpu(definition, (*signature, *attributes), arrays.gpu)


def _define(definition: Operator) -> None:
    """This may run inside `import torch`, far from the definition that is at fault."""
    refusal = (
        f"torch cannot define the operator {definition.name!r} of {type(definition).__qualname__}: "
        "its name and those of its inputs and attributes must be ASCII identifiers"
    )
    if not (definition.name.isascii() and definition.name.isidentifier()):
        raise Error(refusal)
    try:
        _library.define(schema_of(definition))
    except RuntimeError as error:
        if all(x.name.isascii() and x.name.isidentifier() for x in definition.parameters()):
            raise
        raise Error(refusal) from error


@functools.cache
def torch_operator(definition: Operator) -> Any:
    name, defaults = definition.name, definition.defaults()
    _define(definition)

    def complete(given: Sequence[Any]) -> list[Any]:
        """torch leaves off the last arguments if they have their defaults."""
        return [*given, *defaults[len(given) :]]

    _library.impl(name, lambda *given: _run(definition, complete(given)), "CPU")
    _library.impl(name, lambda *given: _run_on_gpu(definition, complete(given)), "CUDA")
    torch.library.register_fake(
        f"anyshape::{name}",
        lambda *given: _packed(empty_results(definition, complete(given))),
        lib=_library,
    )
    if overrides(definition, "gradient"):
        _register_gradient(definition)
    return getattr(torch.ops.anyshape, name).default


def _register_gradient(definition: Operator) -> None:
    count = len(definition.inputs)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.attributes = {
            a.name: given for a, given in zip(definition.attributes, inputs[count:], strict=True)
        }

    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[Any, ...]:
        results = definition.gradient(gradients, *ctx.saved_tensors, **ctx.attributes)
        return (*results, *[None] * len(definition.attributes))[: len(ctx.needs_input_grad)]

    torch.library.register_autograd(
        f"anyshape::{definition.name}", backward, setup_context=setup_context, lib=_library
    )


def call_on_tensors(definition: Operator, arguments: Sequence[Any]) -> Any:
    """Skips torch's dispatcher when nothing could be watching: it costs more than a small call."""
    count = len(definition.inputs)
    is_on_gpu = arguments[0].is_cuda
    for x in arguments[:count]:
        if x is not None and (
            type(x) is not torch.Tensor or x.requires_grad or not (is_on_gpu or x.is_cpu)
        ):
            break
    else:
        if not is_watched():
            return (_run_on_gpu if is_on_gpu else _run)(definition, arguments)
    inputs = [x if x is None else torch.as_tensor(x) for x in arguments[:count]]
    return torch_operator(definition)(*inputs, *arguments[count:])


def is_watched() -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )
