"""`moe_block` on torch tensors, in steps that have gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from anyshape.ops.gating.definition import moe_gating_top_k
from anyshape.ops.grouped_gemm.definition import grouped_matmul
from anyshape.ops.routing.definition import moe_init_routing
from anyshape.ops.routing.modes import COPY
from anyshape.ops.unpermute.definition import moe_unpermute


def choose_experts(x: Tensor, router: Tensor, k: int, renorm: bool) -> tuple[Tensor, Tensor]:
    """Returns the gating weights, in float32, and the experts' ids."""
    with torch.autocast(x.device.type, enabled=False):
        logits = linear(x.float(), router.float()).to(router.dtype)
    shares, chosen = moe_gating_top_k(logits.float(), k=k, renorm=int(renorm))
    return shares, chosen


def run_experts(
    x: Tensor,
    shares: Tensor,
    chosen: Tensor,
    weights: Sequence[Tensor],
    expert_num: int,
    active_expert_range: Sequence[int],
) -> Tensor:
    """`weights` are those of `moe_block` after the router. Rows are kept in their dtype."""
    gate_up, down, *shared = weights
    rows, row_of, ends, _ = moe_init_routing(
        x.to(gate_up.dtype),
        chosen,
        expert_num=expert_num,
        active_expert_range=active_expert_range,
        expert_tokens_num_flag=True,
        quant_mode=COPY,
    )
    gate, up = grouped_matmul(rows, gate_up.mT, ends).chunk(2, 1)
    rows = grouped_matmul((silu(gate) * up).to(down.dtype), down.mT, ends)
    result: Tensor = moe_unpermute(rows, row_of, shares)
    if shared:
        with torch.autocast(x.device.type, enabled=False):
            gate, up, share = (linear(x.to(shared[n].dtype), shared[n]) for n in (0, 1, 3))
            own = linear((silu(gate) * up).to(shared[2].dtype), shared[2])
        result = result + share.sigmoid() * own
    return result.to(x.dtype)
