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
from anyshape.pytorch.capture.graphs import STAND_INS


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


# By name: the shape function, and for which arguments it holds.
_OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., bool]]] = {
    "linear": (_linear, lambda *_: True),
    # `size_one.check_graph` refuses the trace if a copy in place of a view could matter.
    "reshape": (_reshape, lambda x, _: not is_contiguous_or_false(x)),
    "scaled_dot_product_attention": (_attention, _is_plain_attention),
}


@contextlib.contextmanager
def operators_kept_whole() -> Iterator[None]:
    _define_stand_ins()
    kernels = {getattr(torch.ops.aten, n).default: functools.partial(_call, n) for n in _OPERATORS}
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


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    if _config.backed_size_oblivious and _OPERATORS[name][1](*args, **kwargs):
        return getattr(getattr(torch.ops, STAND_INS), name).default(*args, **kwargs)
    own = getattr(torch.ops.aten, name).default
    return own._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _define_stand_ins() -> Any:
    library: Any = torch.library.Library(STAND_INS, "FRAGMENT")  # type: ignore[no-untyped-call]
    for name, (shape_function, _) in _OPERATORS.items():
        operator = getattr(torch.ops.aten, name).default
        library.define(str(operator._schema).removeprefix("aten::").replace("(a)", ""))
        library.impl(name, shape_function, "Meta")
        library.impl(name, operator, "CompositeExplicitAutograd")
    return library
