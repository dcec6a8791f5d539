"""The definition of `gather`, which is TensorFlow's GatherV2."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape.errors import InputError
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import INT32, INT64
from anyshape.kit import Attribute, Call, Input, Operator, direct, register
from anyshape.runtime.arguments import as_array, as_input, dense


class _Gather(Operator):
    name = "gather"
    inputs = (Input("params"), Input("indices", ("int32", "int64")))
    attributes = (Attribute("axis", int, 0), Attribute("batch_dims", int, 0))

    def body(self, call: Call) -> list[Value]:
        return [call.builder.gather(call.params, call.indices, call.axis, call.batch_dims)]

    def reference(self, params: Array, indices: Array, axis: int, batch_dims: int) -> Array:
        table, shape = _flattened(params.shape, indices.shape, axis, batch_dims)
        places = indices.reshape(table[0], 1, math.prod(shape[1]), 1)
        taken = np.take_along_axis(params.reshape(table), places, 2)
        return taken.reshape([size for part in shape for size in part])

    def saved_for_gradient(self, results: Sequence[Any], *inputs: Any, **_: Any) -> Sequence[Any]:
        return tuple(inputs[0].shape), inputs[1]

    def gradient(self, output_gradients: Sequence[Any], *saved: Any, **attributes: Any) -> Any:
        (grad,), (shape, indices) = output_gradients, saved
        table, (_, own, _) = _flattened(shape, indices.shape, **attributes)
        rows = grad.reshape(*table[:2], math.prod(own), table[3])
        rows = rows if rows.itemsize >= 4 else rows.float()
        places = indices.long().reshape(table[0], 1, math.prod(own), 1)
        places = places.where(places >= 0, places + table[2]).expand(rows.shape)
        return rows.new_zeros(table).scatter_add(2, places, rows).reshape(shape), None

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        params = random.standard_normal((2, 3, 5, 4), np.float32)
        indices = random.integers(-5, 5, (2, size))
        yield {"params": params, "indices": indices, "axis": -2, "batch_dims": 1}
        yield {"params": params[0, 0], "indices": indices}


def _flattened(params: Any, indices: Any, axis: int, batch_dims: int) -> tuple[Any, Any]:
    """Returns `[batch, before, axis, after]`, and the result's sizes before, at and after axis."""
    params = params or (1,)
    axis, shared = axis % len(params), batch_dims + len(indices) * (batch_dims < 0)
    parts = params[:shared], params[shared:axis], params[axis : axis + 1], params[axis + 1 :]
    return tuple(map(math.prod, parts)), (params[:axis], indices[shared:], params[axis + 1 :])


_GATHER = register(_Gather).definition


def gather(params: Any, indices: Any, axis: int = 0, batch_dims: int = 0) -> Array:
    """The slices of `params` along `axis` at `indices`.

    The first `batch_dims` axes of both are a batch, and must have equal sizes; a negative number
    counts from the rank of `indices`. The result has the shape
    `params.shape[:axis] + indices.shape[batch_dims:] + params.shape[axis + 1:]`. Scalar params are
    read as shape (1,). A negative index counts from the end; one out of range raises `InputError`.
    """
    table, places = as_array("params", params), as_array("indices", indices)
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
    bits = dense("params", table, table.dtype).view(f"u{table.itemsize}")
    return direct.run(_GATHER, [bits, places, axis, batch_dims])[0].view(table.dtype)
