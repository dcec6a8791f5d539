"""Reads the memory layout of traced tensors, without adding guards."""

from __future__ import annotations

import torch


def hint(size: int | torch.SymInt) -> int | None:
    """The size in the example, read without a guard. None if it depends on data."""
    found = size if isinstance(size, int) else size.node.hint
    return None if found is None else int(found)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost. Those that have no stride of their own stay put."""
    strides = list(map(hint, tensor.stride()))
    moving = [a for a, size in enumerate(tensor.shape) if strides[a] and hint(size) != 1]
    ordered = iter(sorted(moving, key=lambda axis: -(strides[axis] or 0)))
    return [next(ordered) if axis in moving else axis for axis in range(tensor.ndim)]


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in sorted(order)]


def storage_of(tensor: torch.Tensor) -> int:
    """Equal for tensors that are views of one another."""
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else id(tensor)
