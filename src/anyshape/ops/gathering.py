"""TensorFlow's GatherV2."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from anyshape.compiler import host_program, load_program
from anyshape.dims import Facts, symbol
from anyshape.errors import InputError, ModelError
from anyshape.graph import Array, DType, Module, TensorType
from anyshape.graph.dtypes import INT32, INT64
from anyshape.primitives import GraphBuilder
from anyshape.runtime.arguments import as_input
from anyshape.runtime.executable import Executable
from anyshape.runtime.pool import default_threads
from anyshape.target import resolve_target

_MOST_PROGRAMS = 256


def gather(params: Any, indices: Any, axis: int = 0, batch_dims: int = 0) -> Array:
    """The slices of `params` along `axis` at `indices`.

    The first `batch_dims` axes of both are a batch, and must have equal sizes; a negative number
    counts from the rank of `indices`. The result has the shape
    `params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]`. Scalar params are
    read as shape (1,). A negative index counts from the end; one out of range raises `InputError`.
    """
    table, places = _array("params", params), _array("indices", indices)
    if table.dtype.hasobject or table.itemsize not in (1, 2, 4, 8):
        raise InputError(f"gather cannot move elements of {table.dtype}")
    if places.dtype.kind == "b":
        raise InputError("input 'indices' must hold integers, not bool")
    try:
        axis, batch_dims = operator.index(axis), operator.index(batch_dims)
    except TypeError as error:
        raise InputError(f"axis and batch_dims must be integers: {error}") from None
    places = as_input("indices", indices, INT32 if places.dtype == INT32 else INT64, places.shape)
    # Elements are only moved, so one program serves all types of a width.
    bits = np.require(table, requirements=["C", "A"]).view(f"u{table.itemsize}")
    program = _compiled(bits.dtype, bits.ndim, places.dtype, places.ndim, axis, batch_dims)
    return program.run([bits, places])[0].view(table.dtype)


def _array(name: str, given: Any) -> Array:
    try:
        return np.asarray(given.detach() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input '{name}' is not an array: {error}") from None


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(
    dtype: DType, rank: int, index_dtype: DType, index_rank: int, axis: int, batch_dims: int
) -> Executable:
    types = {
        name: TensorType(element, tuple(symbol(f"{name}_{i}") for i in range(count)))
        for name, element, count in (("params", dtype, rank), ("indices", index_dtype, index_rank))
    }
    b = GraphBuilder(Facts(optimistic=False))
    b.facts.origin = "gather"
    params, indices = (b.input(declared, name) for name, declared in types.items())
    try:
        graph = b.finish([b.gather(params, indices, axis, batch_dims)])
    except ModelError as error:
        raise InputError(str(error)) from None
    module, target = (
        Module(graph, tuple(types), tuple(types.values()), ("y",)),
        resolve_target("cpu"),
    )
    return load_program(host_program(module, target), target, default_threads())
