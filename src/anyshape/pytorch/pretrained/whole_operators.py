"""Keeps a few composite operators one node each, in a trace whose strides nothing will see.

torch takes them apart by their operands' strides. That is most of a trace's time, and gives it
guards on sizes of 1, which a batch and a step often have.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._prims_common import infer_size, is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import _config

from anyshape.pytorch.capture.corrections import composite_kernels
from anyshape.pytorch.capture.stand_ins import stand_in_for

aten = torch.ops.aten


def _linear(x: torch.Tensor, weights: torch.Tensor, bias: Any = None) -> torch.Tensor:
    assert x.shape[-1] == weights.shape[-1] and x.dtype == weights.dtype
    return x.new_empty(*x.shape[:-1], *weights.shape[:-1])


def _reshape(x: torch.Tensor, shape: Any) -> torch.Tensor:
    return x.new_empty(infer_size(shape, math.prod(x.shape)))


def _attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any
) -> torch.Tensor:
    return q.new_empty(*q.shape[:-1], v.shape[-1])


def _is_plain_attention(
    q: Any, k: Any, v: Any, mask: Any = None, dropout: float = 0, *_: Any, **named: Any
) -> bool:
    return bool(
        q.ndim == k.ndim == v.ndim == 4
        and not dropout
        and q.shape[0] == k.shape[0]
        and q.shape[1] >= k.shape[1]
    )


# For each, the shape function, and for which arguments it holds.
_OPERATORS: dict[Any, tuple[Callable[..., Any], Callable[..., bool]]] = {
    aten.linear.default: (_linear, lambda *_: True),
    # `size_one.check_graph` refuses the trace if a copy in place of a view could matter.
    aten.reshape.default: (_reshape, lambda x, _: not is_contiguous_or_false(x)),
    aten.scaled_dot_product_attention.default: (_attention, _is_plain_attention),
}


@contextlib.contextmanager
def operators_kept_whole() -> Iterator[None]:
    kernels = {
        op: functools.partial(_call, op, stand_in_for(op, shape_function), holds)
        for op, (shape_function, holds) in _OPERATORS.items()
    }
    with (
        composite_kernels(kernels),
        mock.patch.object(FakeTensor, "contiguous", _contiguous),
        mock.patch.object(FunctionalTensor, "contiguous", _contiguous),
    ):
        yield


def _contiguous(x: torch.Tensor, **options: Any) -> torch.Tensor:
    if options or not _config.backed_size_oblivious:
        return torch.Tensor.contiguous(x, **options)
    return x if is_contiguous_or_false(x) else x.clone(memory_format=torch.contiguous_format)


def _call(own: Any, stand_in: Any, holds: Callable[..., bool], *args: Any, **kwargs: Any) -> Any:
    if _config.backed_size_oblivious and holds(*args, **kwargs):
        return stand_in(*args, **kwargs)
    return own._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
