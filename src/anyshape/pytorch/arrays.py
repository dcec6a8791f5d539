"""Lets NumPy arrays stand for tensors in a call of a compiled module."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from anyshape.graph import Array
from anyshape.pytorch.capture.holders import contents_of, refill
from anyshape.pytorch.capture.structure import Arguments, leaves
from anyshape.pytorch.tensors import as_tensor


def tensors_for_arrays(arguments: Arguments) -> dict[int, torch.Tensor]:
    """By the identities of the arrays."""
    others = [value for value in arguments.values() if type(value) is not torch.Tensor]
    found = leaves(others) if others else ()
    return {id(x): _tensor_from(x) for _, x in found if isinstance(x, np.ndarray)}


@contextlib.contextmanager
def with_tensors(arguments: Arguments, tensors: dict[int, torch.Tensor]) -> Iterator[Arguments]:
    """Yields a copy of the arguments, and then repeats in them what was changed in the copy."""
    old = {id(x): x for _, x in leaves(arguments)}
    copies: dict[int, Any] = old | tensors
    converted = copy.deepcopy(arguments, copies)
    before = [(path, id(x)) for path, x in leaves(converted)]
    yield converted
    if before != [(path, id(x)) for path, x in leaves(converted)]:
        holders = copies[id(copies)]  # deepcopy keeps here all that it has copied
        originals = {id(copies[id(x)]): x for x in (*holders, *old.values())}
        for holder in holders:
            refill(holder, contents_of(copies[id(holder)]), lambda x: originals.get(id(x), x))


def _tensor_from(array: Array) -> torch.Tensor:
    """The array is copied only if torch cannot view it, so that writes to the tensor reach it."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    is_plain = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return as_tensor(np.require(array, None, ["A", "W"]) if is_plain else array.copy())
