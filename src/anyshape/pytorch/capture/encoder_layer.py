"""Decomposes the fused operator that `nn.TransformerEncoderLayer` becomes in inference."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1  # the kind of mask whose shape is [batch, keys]


def encoder_layer(
    x: Tensor, width: int, heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor,
    is_gelu: bool, is_pre_norm: bool, eps: float,
    norm1_weight: Tensor, norm1_bias: Tensor, norm2_weight: Tensor, norm2_bias: Tensor,
    up_weight: Tensor, up_bias: Tensor, down_weight: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attention(x: Tensor) -> Tensor:
        projected = torch.unflatten(
            F.linear(x, qkv_weight, qkv_bias), -1, (3, heads, width // heads)
        )
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)
        scores = (queries * (width // heads) ** -0.5) @ keys.mT
        if mask is not None:  # the operator takes any number but 0 to mean masked
            hidden = (mask[:, None, None] if mask_type == _KEY_PADDING else mask).bool()
            scores = scores.masked_fill(hidden, -torch.inf)
        mixed = (scores.softmax(-1) @ values).transpose(1, 2).flatten(2)
        return F.linear(mixed, out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        inner = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(inner) if is_gelu else inner.relu(), down_weight, down_bias)

    blocks = (attention, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)
    for block, weight, bias in blocks:
        if is_pre_norm:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
