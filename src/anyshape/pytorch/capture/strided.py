"""Writes `as_strided` and `as_strided_scatter`, which address a storage and not a tensor.

Lowering knows no strides. So the storage is spelled out: it is a dense tensor with its axes in the
order of its memory, and offsets count from that tensor's first element.
"""

from __future__ import annotations

import math
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from anyshape.errors import UnsupportedError
from anyshape.pytorch.capture.layouts import inverse, memory_order
from anyshape.pytorch.capture.sizes import SizeWriter
from anyshape.pytorch.capture.views import view_chain

if TYPE_CHECKING:
    from anyshape.pytorch.capture.graphs import GraphWriter

OPERATORS = ("as_strided", "as_strided_copy", "as_strided_scatter")


def write(writer: GraphWriter, sizes: SizeWriter, op: str, args: list[Any], origin: str) -> Any:
    x, *source, shape, strides, offset = args
    # A scatter gives a new value to `x` alone, so its window must lie within `x`.
    storage = x if source else _storage_of(x)
    traced, whole = x.meta["val"], storage.meta["val"]
    if not _is_dense(whole):
        raise UnsupportedError(f"{origin}: {op} on a tensor with gaps is not supported")
    if offset is None:
        start = sizes.computed(traced.storage_offset() - whole.storage_offset(), origin)
    else:
        first = sizes.computed(whole.storage_offset(), origin)
        start = writer.add("number.sub", [writer.encode(offset), first], [None], origin)
    order, dtypes = memory_order(whole), [str(traced.dtype).removeprefix("torch.")]
    window = [writer.permuted(storage, order), *writer.encode([*source, shape, strides]), start]
    if not source:
        return writer.add("as_strided", window, [*dtypes], origin)
    return writer.add(
        "permute", [writer.add(op, window, [*dtypes], origin), inverse(order)], [*dtypes], origin
    )


def _storage_of(x: fx.Node) -> fx.Node:
    """The tensor that `x` is a view of, as far back as the dtype stays the same."""
    tensors = (node for node in reversed(view_chain(x)) if torch.is_tensor(node.meta["val"]))
    *_, base = takewhile(lambda node: node.meta["val"].dtype == x.meta["val"].dtype, tensors)
    return base


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has no gaps or overlaps at any size, and not just in the example."""
    order, shape = memory_order(tensor), tensor.shape
    return statically_known_true(tensor.numel() == 0) or all(
        statically_known_true(shape[axis] == 1)
        or any(
            statically_known_true(tensor.stride(axis) == math.prod(inner))
            for inner in (
                [shape[a] for a in order[at + 1 :]],
                [torch.sym_max(shape[a], 1) for a in order[at + 1 :]],  # type: ignore[no-untyped-call]
            )
        )
        for at, axis in enumerate(order)
    )
