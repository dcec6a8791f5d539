"""What a training graph has in place of dropout and attention.

A dropout draws one key from torch's generator, and its mask is a pure function of that key. So no
mask is saved, and neither are attention's weights: the backward pass computes both again.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshape.graph.dtypes import FLOAT64
from anyshape.primitives.random_bits import DropoutScales, RandomBits
from anyshape.pytorch.capture.corrections import composite_kernels
from anyshape.pytorch.capture.stand_ins import STAND_INS
from anyshape.pytorch.training.keys import next_key

aten = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@torch.library.custom_op(f"{STAND_INS}::dropout_scales", mutates_args=())
def dropout_scales(key: Tensor, shape: Sequence[int], p: float, dtype: torch.dtype) -> Tensor:
    """0 with the probability `p`, and otherwise `1 / (1 - p)`."""
    *rows, length = shape or [1]
    bits = RandomBits().evaluate(key.cpu().numpy(), np.arange(math.prod(rows)))
    scales = DropoutScales(length, p, FLOAT64).evaluate(bits)
    return torch.from_numpy(scales).reshape(shape).to(key.device, dtype)


@dropout_scales.register_fake
def _(key: Tensor, shape: Sequence[int], p: float, dtype: torch.dtype) -> Tensor:
    return key.new_empty(shape, dtype=dtype)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    key: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """On `[batch, heads, sequence, size]`. `k` and `v` may have fewer heads."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).to(wide) for x in (k, v))
    scores = q.to(wide) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores + (mask.to(wide).log() if mask.dtype == torch.bool else mask)
    weights = aten._safe_softmax(scores, -1)
    if key is not None:
        weights = weights * dropout_scales(key, weights.shape, p, wide)
    result: Tensor = (weights @ v).to(dtype)
    return result


def _heads_inside(like: Tensor, size: int) -> Tensor:
    """In the layout that merging the heads again needs no copy for."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, size).transpose(1, 2)


_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float p, bool c, float? scale"
)


@torch.library.custom_op(
    f"{STAND_INS}::attention", mutates_args=(), schema=f"({_ATTENTION}) -> Tensor"
)
def attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    return _heads_inside(q, v.shape[3]).copy_(_attend(q, k, v, *options))


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return _heads_inside(q, v.shape[3])


@torch.library.custom_op(
    f"{STAND_INS}::attention_backward",
    mutates_args=(),
    schema=f"(Tensor gradient, Tensor result, {_ATTENTION}) -> (Tensor, Tensor, Tensor)",
)
def attention_backward(
    gradient: Tensor, _: Tensor, q: Tensor, k: Tensor, v: Tensor, *options: Any
) -> Any:
    pull_back = torch.func.vjp(lambda *given: _attend(*given, *options), q, k, v)[1]
    return tuple(_heads_inside(x, x.shape[3]).copy_(x) for x in pull_back(gradient))


@attention_backward.register_fake
def _(gradient: Tensor, result: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Any:
    return tuple(_heads_inside(x, x.shape[3]) for x in (q, k, v))


def _save_for_attention(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:5])
    ctx.options = inputs[5:]


attention.register_autograd(
    lambda ctx, gradient: (
        *attention_backward(gradient, *ctx.saved_tensors, *ctx.options),
        *[None] * 5,
    ),
    setup_context=_save_for_attention,
)


@contextlib.contextmanager
def training_operators(is_traced: bool) -> Iterator[None]:
    """Puts them in place for the Python dispatcher. Untraced, they have gradients of any order."""

    def dropout(x: Tensor, p: float, train: bool) -> Any:
        if not (train and 0 < p < 1 and x.dtype in _FLOATS):
            return aten.dropout.default._op_dk(DispatchKey.CompositeImplicitAutograd, x, p, train)
        return x * dropout_scales(next_key(x.device), x.shape, p, x.dtype)

    def bernoulli(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
        """Dropout of whole channels, and stochastic depth."""
        if generator is not None or not 0 < p < 1:
            return x.copy_(aten.bernoulli.p(x, p, generator=generator))
        return x.copy_(dropout_scales(next_key(x.device), x.shape, 1 - p, torch.float32) > 0)

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **named: Any,
    ) -> Any:
        mask, p = attn_mask, dropout_p
        if not _is_plain(q, k, v, mask, named.get("enable_gqa", False)) or not (
            0 <= p < 1 and (mask is None or not is_causal)
        ):
            with sdpa_kernel(SDPBackend.MATH):
                return aten.scaled_dot_product_attention.default._op_dk(
                    DispatchKey.CompositeImplicitAutograd, q, k, v, mask, p, is_causal, **named
                )
        key = next_key(q.device) if p else None
        function = attention if is_traced else _attend
        return function(q, k, v, mask, key, p, is_causal, named.get("scale"))

    kernels = {
        aten.dropout.default: dropout,
        aten.bernoulli_.float: bernoulli,
        aten.scaled_dot_product_attention.default: attend,
    }
    with composite_kernels(kernels):
        yield


def _is_plain(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, may_share: bool) -> bool:
    return bool(
        q.ndim == k.ndim == v.ndim == 4
        and q.shape[0] == k.shape[0]
        and k.shape[:3] == v.shape[:3]
        and (may_share or q.shape[1] == k.shape[1])
        and not (mask is not None and mask.requires_grad)
    )
