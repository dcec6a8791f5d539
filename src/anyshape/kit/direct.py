"""Calls an operator on arrays. It is compiled once for each mix of ranks, dtypes and attributes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.backends.base import Backend
from anyshape.backends.cpu.backend import CpuBackend
from anyshape.compiler import Options, compile_module, without_collections
from anyshape.dims import Facts, symbol
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.graph import Array, DType, Module, TensorType
from anyshape.graph.dtypes import INT64
from anyshape.kit.declarations import Attribute
from anyshape.kit.expansion import expand
from anyshape.kit.operator import Operator
from anyshape.primitives import GraphBuilder
from anyshape.runtime.arguments import as_array, dense
from anyshape.runtime.executable import Executable
from anyshape.runtime.system.cores import default_threads
from anyshape.tiling.targets import Target

if TYPE_CHECKING:
    from anyshape.runtime.cuda.driver import Gpu
    from anyshape.runtime.cuda.executable import CudaExecutable

_MOST_PROGRAMS = 256
_VARIES = ...  # in a signature, for an attribute that the program takes as an input
TRANSPOSED = "transposed"  # after the rank of an input that comes with its last two axes swapped

# For each input its dtype and rank, or None; then the attributes.
Signature = tuple[Any, ...]


def signature_of(definition: Operator, arguments: Mapping[str, Any]) -> Signature:
    """That of the direct calls that are like a call in a graph, whose `arguments` are by name."""
    inputs = [arguments[declared.name] for declared in definition.inputs]
    attributes = [(each, arguments[each.name]) for each in definition.attributes]
    return (
        *(None if x is None else (x.dtype, x.rank) for x in inputs),
        *(_VARIES if each.varies and x is not None else x for each, x in attributes),
    )


def module_for(definition: Operator, signature: Signature) -> Module:
    """Builds the module of one call. Its inputs are the tensors, then the attributes that vary."""
    b = GraphBuilder(Facts(optimistic=False))
    b.facts.origin = definition.name
    types: dict[str, TensorType] = {}
    arguments: dict[str, Any] = {}
    for declared, entry in zip(definition.parameters(), signature, strict=True):
        name = declared.name
        if entry is _VARIES:
            types[name] = TensorType(INT64, ())
            entry = b.item(b.input(types[name], name))
        elif entry is not None and declared in definition.inputs:
            dtype, rank, *is_transposed = entry
            types[name] = TensorType(dtype, tuple(symbol(f"{name}_{axis}") for axis in range(rank)))
            entry = b.input(types[name], name)
            entry = b.moveaxis(entry, -1, -2) if is_transposed else entry
        arguments[name] = entry
    graph = b.finish(expand(definition, b, arguments))
    return Module(graph, tuple(types), tuple(types.values()), definition.outputs)


def _image(definition: Operator, signature: Signature, backend: Backend, options: Options) -> Any:
    try:
        return compile_module(module_for(definition, signature), backend, options)
    except ModelError as error:  # there is no model here, only a call
        raise InputError(str(error)) from None


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(
    definition: Operator, signature: Signature, target: Target | None, checked: bool, threads: int
) -> Executable:
    backend, options = CpuBackend(), Options(tiling=target, check_bounds=checked)
    with without_collections():
        return backend.load(
            _image(definition, signature, backend, options), threads or default_threads()
        )


def run(
    definition: Operator,
    arguments: Sequence[Any],
    target: Target | None = None,
    checked: bool = False,
    threads: int = 0,
) -> list[Array]:
    """`arguments` are all the inputs and attributes, in order. Plans may be for any `target`."""
    arrays: list[Array] = []
    signature: list[Any] = []
    for declared, given in zip(definition.inputs, arguments, strict=False):
        if given is None:
            signature.append(None)
            continue
        layout: tuple[str, ...] = ()
        if type(given) is not np.ndarray or not (given.flags.carray and given.dtype.isnative):
            if len(signature) in definition._transposable and _is_transposed(given):
                given, layout = given.swapaxes(-1, -2), (TRANSPOSED,)
            given = _dense(declared.name, given)
        arrays.append(given)
        signature.append((given.dtype, given.ndim, *layout))
    attributes, numbers = split_attributes(definition, arguments)
    arrays += [np.array(number, INT64) for number in numbers]
    return _compiled(definition, (*signature, *attributes), target, checked, threads).run(arrays)


def split_attributes(definition: Operator, arguments: Sequence[Any]) -> tuple[Signature, list[int]]:
    """Returns the attributes' part of a call's signature, and the numbers of those that vary."""
    signature, numbers = list(arguments[len(definition.inputs) :]), []
    for position, attribute in _to_parse(definition, *map(type, signature)):
        value = signature[position] = attribute.parse(signature[position])
        if attribute.varies and value is not None:
            if not -(2**63) <= value < 2**63:
                raise InputError(f"attribute {attribute.name} does not fit in 64 bits")
            numbers.append(value)
            signature[position] = _VARIES
    return tuple(signature), numbers


@functools.lru_cache(_MOST_PROGRAMS)
def _to_parse(definition: Operator, *types: type) -> list[tuple[int, Attribute]]:
    """Lists the attributes that cannot be a cache key as given, with their positions."""
    return [
        (position, attribute)
        for position, (attribute, given) in enumerate(
            zip(definition.attributes, types, strict=True)
        )
        if attribute.varies or attribute.kind is list or given is not attribute.kind
    ]


@functools.lru_cache(_MOST_PROGRAMS)
def compiled_for_gpu(definition: Operator, signature: Signature, gpu: Gpu) -> CudaExecutable:
    from anyshape.backends.triton.cuda_backend import CudaBackend

    backend = CudaBackend("cuda", gpu)
    with without_collections():
        image = _image(definition, signature, backend, Options())
        if image.layout.fallbacks:
            raise UnsupportedError(f"{definition.name} has no body, so it runs only on the CPU")
        return backend.load(image, 1)


def _is_transposed(x: Any) -> bool:
    is_strided = type(x) is np.ndarray and x.ndim > 1 and not x.flags.c_contiguous
    return is_strided and x.swapaxes(-1, -2).flags.c_contiguous


def _dense(name: str, given: Any) -> Array:
    array = as_array(name, given)
    if array.dtype.kind in "OSUMmc":
        raise InputError(f"the dtype of {name} cannot be {array.dtype}")
    dtype: DType = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return dense(name, array, dtype)
