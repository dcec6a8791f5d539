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
from torch import Tensor, fx
from torch._C import DispatchKey
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshape.graph.dtypes import FLOAT64
from anyshape.primitives.random_bits import DropoutScales, RandomBits
from anyshape.pytorch.capture.corrections import composite_kernels
from anyshape.pytorch.capture.fallbacks import is_random
from anyshape.pytorch.capture.stand_ins import STAND_INS

aten = torch.ops.aten
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@torch.library.custom_op(
    f"{STAND_INS}::random_keys", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def random_keys(count: int, device: torch.device) -> Tensor:
    """The CPU's generator gives the same keys one by one as all at once."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_().to(device)


_RANDOM_KEYS = getattr(torch.ops, STAND_INS).random_keys.default


@random_keys.register_fake
def _(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.int64, device=device)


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
        return x * dropout_scales(random_keys(1, x.device), x.shape, p, x.dtype)

    def bernoulli(x: Tensor, p: float = 0.5, *, generator: Any = None) -> Tensor:
        """Dropout of whole channels, and stochastic depth."""
        if generator is not None or not 0 < p < 1:
            return x.copy_(aten.bernoulli.p(x, p, generator=generator))
        return x.copy_(dropout_scales(random_keys(1, x.device), x.shape, 1 - p, torch.float32) > 0)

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
        key = random_keys(1, q.device) if p else None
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


def _operators(module: fx.GraphModule) -> Iterator[Any]:
    """Those of its regions too."""
    graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
    return (node.target for graph in graphs for node in graph.nodes if hasattr(node.target, "tags"))


def has_dropout(module: fx.GraphModule) -> bool:
    return _RANDOM_KEYS in _operators(module)


def join_keys(joint: fx.GraphModule) -> None:
    """Makes one draw of all keys, unless other draws come between them."""
    graph = joint.graph
    draws = graph.find_nodes(op="call_function", target=_RANDOM_KEYS)
    if not draws or sum(map(is_random, _operators(joint))) > len(draws):
        return
    like = draws[0].meta["val"]
    with graph.inserting_before(draws[0]), like.fake_mode:
        keys = graph.call_function(_RANDOM_KEYS, (len(draws), like.device))
        keys.meta.update(val=like.new_empty(len(draws)), are_all_keys=True)
    for number, draw in enumerate(draws):
        draw.target, draw.args = aten.slice.Tensor, (keys, 0, number, number + 1)


def take_keys_as_argument(forward: fx.GraphModule) -> tuple[Any, ...] | None:
    """Makes the joined keys the last argument. Returns what to call `random_keys` with."""
    graph = forward.graph
    for draw in graph.nodes:
        if draw.meta.get("are_all_keys"):
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                keys = graph.placeholder("keys")
            keys.meta, arguments = draw.meta, draw.args
            draw.replace_all_uses_with(keys)
            graph.erase_node(draw)
            forward.recompile()
            return tuple(arguments)
    return None
