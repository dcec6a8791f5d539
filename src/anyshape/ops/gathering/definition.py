"""The definition of `gather`, which is TensorFlow's GatherV2."""

from __future__ import annotations

import operator
from typing import Any

from anyshape.errors import InputError
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import INT32, INT64
from anyshape.kit import Attribute, Call, Input, Operator, direct
from anyshape.runtime.arguments import as_array, as_input, dense


class _Gather(Operator):
    name = "gather"
    inputs = (Input("params"), Input("indices"))
    attributes = (Attribute("axis", int), Attribute("batch_dims", int))

    def body(self, call: Call) -> list[Value]:
        return [call.builder.gather(call.params, call.indices, call.axis, call.batch_dims)]


_GATHER = _Gather()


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
