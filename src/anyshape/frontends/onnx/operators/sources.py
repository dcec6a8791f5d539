"""Converters for operators that create tensors: Constant, Range, OneHot and the like."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from anyshape import dims
from anyshape.errors import ModelError
from anyshape.frontends.layers.float_sizes import truncated
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Strings, converter
from anyshape.graph import Value
from anyshape.graph.dtypes import FLOAT32, FLOAT64, INT64, is_float, widened
from anyshape.primitives.base import require_same_shape


@converter("Constant")
def constant(n: NodeContext) -> Value | Strings:
    readers = {
        "value": (n.tensor, None),
        "sparse_value": (n.sparse_tensor, None),
        "value_float": (n.real, FLOAT32),
        "value_floats": (n.reals, FLOAT32),
        "value_int": (n.integer, INT64),
        "value_ints": (n.integers, INT64),
        "value_string": (n.text, object),
        "value_strings": (n.texts, object),
    }
    for name, (read, dtype) in readers.items():
        if n.has(name):
            return n.constant(np.asarray(read(name), dtype))  # type: ignore[operator]
    raise ModelError(f"{n.facts.origin}: it has no value")


@converter("ConstantOfShape")
def constant_of_shape(n: NodeContext) -> Value:
    fill = n.tensor("value") if n.has("value") else np.zeros(1, FLOAT32)
    return n.b.broadcast_to(n.b.constant(fill.reshape(())), n.sizes(n[0]))


@converter("Range")
def range_(n: NodeContext) -> Value:
    b, dtype = n.b, n[0].dtype
    start, limit, step = (b.reshape(n[position], ()) for position in range(3))
    if is_float(dtype):
        first, last, stride = (b.cast(x, FLOAT64) for x in (start, limit, step))
        n.facts.require(dims.ne(b.item(b.apply("ne", stride, 0)), 0), "the step cannot be 0")
        count = b.item(truncated(b, b.apply("ceil", b.div(b.sub(last, first), stride)), INT64))
        wide = widened(dtype)
        places = b.cast(b.iota(dims.maximum(count, 0)), wide)
        return b.cast(b.add(b.cast(start, wide), b.mul(places, b.cast(step, wide))), dtype)
    low, high, by = map(b.item, (start, limit, step))
    n.facts.require(dims.ne(by, 0), "the step cannot be 0")
    places = b.iota(dims.maximum(n.facts.simplify(-dims.floordiv(low - high, by)), 0))
    places = places if by == 1 else b.mul(places, by)
    return b.cast(places if low == 0 else b.add(low, places), dtype)


@converter("EyeLike")
def eye_like(n: NodeContext) -> Value:
    b = n.b
    rows, columns = n[0].shape
    diagonal = b.sub(b.iota(columns, 1, 2), b.iota(rows, 0, 2))
    return b.cast(b.apply("eq", diagonal, n.integer("k", 0)), n.dtype("dtype", n[0].dtype))


@converter("OneHot")
def one_hot(n: NodeContext) -> Value:
    b = n.b
    depth = b.item(n.call("Cast", n[1], to=TensorProto.INT64))
    n.facts.require(dims.le(1, depth), "the depth must be positive")
    axis = b.axis(n.integer("axis", -1), n[0].rank + 1)
    indices = b.unsqueeze(b.cast(n[0], INT64), [axis])
    # Also before opset 11, which says nothing is set then: that is what onnxruntime does.
    indices = b.where(b.apply("lt", indices, 0), b.add(indices, depth), indices)
    off, on = (b.slice(b.reshape(n[2], (2,)), 0, position, 1) for position in (0, 1))
    return b.where(b.apply("eq", indices, b.iota(depth, axis, indices.rank)), on, off)


@converter("AffineGrid")
def affine_grid(n: NodeContext) -> Value:
    b, theta = n.b, n[0]
    batch, _, *extents = n.sizes(n[1])
    rank, wide = len(extents), widened(theta.dtype)
    require_same_shape(n.facts, theta.shape, (batch, rank, rank + 1), "theta and the grid's maps")
    maps = b.reshape(b.cast(theta, wide), (batch, *[1] * rank, rank, rank + 1))
    grid = b.squeeze(b.slice(maps, -1, rank, 1), [-1])
    for axis, extent in enumerate(extents):
        n.facts.require(dims.le(0, extent), "a size cannot be negative")
        doubled = b.mul(b.iota(extent, 1 + axis, rank + 2), 2)
        if n.flag("align_corners"):
            places = b.div(b.cast(doubled, wide), dims.maximum(extent - 1, 1))
        else:
            places = b.div(b.cast(b.add(doubled, 1), wide), extent)
        column = b.squeeze(b.slice(maps, -1, rank - 1 - axis, 1), [-1])
        grid = b.add(grid, b.mul(column, b.sub(places, 1)))
    return b.cast(grid, theta.dtype)
