"""Defines `torch.ops.anyshape.NAME`, with a fake implementation and autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anyshape.errors import Error, InputError
from anyshape.kit import direct
from anyshape.kit.operator import Operator
from anyshape.kit.torch_autograd import register_autograd
from anyshape.kit.torch_schema import schema_of
from anyshape.kit.torch_shapes import empty_results
from anyshape.pytorch.tensors import as_array, as_tensor
from anyshape.runtime.abi import MOST_THREADS
from anyshape.runtime.cuda.arrays import Torch, torch_on
from anyshape.runtime.dtypes import numpy_dtype

if TYPE_CHECKING:
    from anyshape.runtime.cuda.executable import CudaExecutable

_library: Any = torch.library.Library("anyshape", "FRAGMENT")  # type: ignore[no-untyped-call]
_MOST_PREPARED = 256


def _packed(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _run(definition: Operator, arguments: Sequence[Any]) -> Any:
    count = len(definition.inputs)
    arrays = [x if x is None else as_array(x) for x in arguments[:count]]
    threads = min(torch.get_num_threads(), MOST_THREADS)
    results = direct.run(definition, [*arrays, *arguments[count:]], threads=threads)
    return _packed(list(map(as_tensor, results)))


def _run_on_gpu(definition: Operator, arguments: Sequence[Any]) -> Any:
    """A small call takes the GPU a few microseconds, so all that can be is looked up at once."""
    tensors = list(arguments[: len(definition.inputs)])
    kinds: list[Any] = [None if x is None else (x.dtype, x.ndim, x.device) for x in tensors]
    for place in definition._transposable:
        x = tensors[place]
        if x is not None and x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous():
            tensors[place], kinds[place] = x.mT, (*kinds[place], direct.TRANSPOSED)
    attributes, numbers = direct.split_attributes(definition, arguments)
    arrays, executable = _prepared(definition, tuple(kinds), attributes)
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
    arrays = torch_on(devices.pop())
    signature = [k and (numpy_dtype(k[0]), k[1], *k[3:]) for k in kinds]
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
    register_autograd(definition, _library, complete)
    return getattr(torch.ops.anyshape, name).default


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
