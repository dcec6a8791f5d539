"""Calls an operator on arrays. It is compiled once for each mix of ranks, dtypes and attributes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.compiler import host_program, load_program, without_collections
from anyshape.dims import Facts, symbol
from anyshape.errors import InputError, ModelError, UnsupportedError
from anyshape.graph import Array, DType, Module, TensorType
from anyshape.graph.dtypes import INT64
from anyshape.kit.declarations import Attribute
from anyshape.kit.nesting import planning_for
from anyshape.kit.operator import Operator, expand
from anyshape.primitives import GraphBuilder
from anyshape.runtime.arguments import as_array, dense
from anyshape.runtime.executable import Executable
from anyshape.runtime.pool import default_threads
from anyshape.target import building_for, host_target
from anyshape.tiling.targets import Target

if TYPE_CHECKING:
    from anyshape.runtime.cuda.driver import Gpu
    from anyshape.runtime.cuda.executable import CudaExecutable

_MOST_PROGRAMS = 256
_VARIES = ...  # in a signature, for an attribute that the program takes as an input

# For each input its dtype and rank, or None; then the attributes.
Signature = tuple[Any, ...]


def module_for(
    definition: Operator, signature: Signature, target: Target | None = None, checked: bool = False
) -> Module:
    """Its inputs are the tensors that are present, then the attributes that vary."""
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
            types[name] = TensorType(
                entry[0], tuple(symbol(f"{name}_{axis}") for axis in range(entry[1]))
            )
            entry = b.input(types[name], name)
        arguments[name] = entry
    with planning_for(target, checked):
        graph = b.finish(expand(definition, b, arguments, target, checked))
    return Module(graph, tuple(types), tuple(types.values()), definition.outputs)


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(
    definition: Operator, signature: Signature, target: Target | None, checked: bool
) -> Executable:
    with without_collections():
        try:
            module = module_for(definition, _parsed(definition, signature), target, checked)
        except ModelError as error:
            raise InputError(str(error)) from None
        return load_program(host_program(module, host_target()), host_target(), default_threads())


def run(
    definition: Operator,
    arguments: Sequence[Any],
    target: Target | None = None,
    checked: bool = False,
) -> list[Array]:
    """`arguments` are all the inputs and attributes, in order. Plans may be for any `target`."""
    arrays: list[Array] = []
    signature: list[Any] = []
    for declared, given in zip(definition.inputs, arguments, strict=False):
        if given is None:
            signature.append(None)
            continue
        if type(given) is not np.ndarray or not (given.flags.carray and given.dtype.isnative):
            given = _dense(declared.name, given)
        arrays.append(given)
        signature.append((given.dtype, given.ndim))
    key, numbers = with_attributes(definition, signature, arguments)
    arrays += [np.array(number, INT64) for number in numbers]
    return _compiled(definition, key, target, checked).run(arrays)


def with_attributes(
    definition: Operator, signature: list[Any], arguments: Sequence[Any]
) -> tuple[Signature, list[int]]:
    """The whole signature, given that of the inputs; and the attributes that vary."""
    signature += arguments[len(signature) :]
    numbers = []
    for position, attribute in _unhashed(definition):
        value = signature[position] = attribute.parse(signature[position])
        if attribute.varies and value is not None:
            if not -(2**63) <= value < 2**63:
                raise InputError(f"attribute {attribute.name} does not fit in 64 bits")
            numbers.append(value)
            signature[position] = _VARIES
    key = tuple(signature)
    try:
        hash(key)
    except TypeError:  # some attribute may not be hashable until it is parsed
        key = _parsed(definition, key)
    return key, numbers


@functools.lru_cache(_MOST_PROGRAMS)
def compiled_for_gpu(definition: Operator, signature: Signature, gpu: Gpu) -> CudaExecutable:
    from anyshape.api.cuda import CudaBackend

    backend = CudaBackend("cuda", gpu)
    with without_collections(), building_for(backend.device):
        try:
            program = backend.lower(module_for(definition, _parsed(definition, signature)))
        except ModelError as error:
            raise InputError(str(error)) from None
        if program.layout.fallbacks:
            raise UnsupportedError(f"{definition.name} has no body, so it runs only on the CPU")
        return backend.load(backend.build(program), 1)


@functools.cache
def _unhashed(definition: Operator) -> list[tuple[int, Attribute]]:
    """The attributes that each call must look at, with their positions. The rest are a key."""
    placed = enumerate(definition.attributes, len(definition.inputs))
    return [(position, a) for position, a in placed if a.varies or a.kind is list]


def _parsed(definition: Operator, signature: Sequence[Any]) -> Signature:
    first = len(definition.inputs)
    attributes = zip(definition.attributes, signature[first:], strict=True)
    return (*signature[:first], *(x if x is _VARIES else a.parse(x) for a, x in attributes))


def _dense(name: str, given: Any) -> Array:
    array = as_array(name, given)
    if array.dtype.kind in "OSUMmc":
        raise InputError(f"the dtype of {name} cannot be {array.dtype}")
    dtype: DType = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return dense(name, array, dtype)
