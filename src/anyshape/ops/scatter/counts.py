"""`scatter_count`: the counts that scatter mean divides by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anyshape import kit
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import FLOAT32, INT64
from anyshape.kit import Attribute, Input
from anyshape.ops.scatter.layout import INDICES, positions, resolve_dim
from anyshape.primitives.indexing import NotNegative


class ScatterCount(kit.Operator):
    """How many entries of `index` point at each row of `like`: what `scatter_mean_grad` needs."""

    name = "scatter_count"
    inputs = (Input("like"), Input("index", INDICES))
    attributes = (Attribute("dim", int),)

    def validate(self, call: kit.Call) -> None:
        resolve_dim(call, call.like, "like")

    def body(self, call: kit.Call) -> Sequence[Value]:
        b, index = call.builder, call.builder.cast(call.index, INT64)
        dim, shape = call.dim % index.rank, call.like.shape[: index.rank]
        places = [b.iota(size, axis, index.rank) for axis, size in enumerate(index.shape)]
        places[dim] = b.emit(NotNegative(), index)
        counts = b.scatter(b.full(shape, 0, INT64), places, b.full(index.shape, 1, INT64), "add")
        return [b.cast(counts, FLOAT32)]

    def reference(self, like: Array, index: Array, dim: int) -> Array:
        counts = np.zeros(like.shape[: index.ndim], INT64)
        np.add.at(counts, positions(index, dim), 1)
        return counts.astype(FLOAT32)

    def gradient(self, output_gradients: Sequence[Any], *inputs: Any, **_: Any) -> Sequence[Any]:
        return None, None  # `like` gives only its shape

    def examples(self, random: np.random.Generator, size: int) -> Iterator[dict[str, Any]]:
        like = np.zeros((2, 6, 3, 4), FLOAT32)
        yield {"like": like, "index": random.integers(0, 5, (2, size, 3)), "dim": 1}


scatter_count = kit.register(ScatterCount)
