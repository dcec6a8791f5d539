"""The tiling plan of MoE routing on an NPU. Sizes may be numbers or symbolic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anyshape import kit
from anyshape.dims import Size
from anyshape.kit import Shares, Stage
from anyshape.ops.routing.modes import COPY, DYNAMIC, Modes
from anyshape.tiling.blocks import fitting_elements

CHUNK = 32  # assignments, which a block of CHUNK x CHUNK ranks among themselves
SUMMED_CHUNKS, SUMMED_EXPERTS = 512, 256  # at a time

# The least work that is worth launching a core for.
_CHUNKS_PER_CORE, _COUNTS_PER_CORE, _BYTES_PER_CORE = 4, 512, 32 * 1024


class NpuPlan(NamedTuple):
    chunks: Shares
    experts: Shares
    tokens: Shares
    padded_experts: Shares
    piece: int  # the elements of a token that a core holds at once
    workspace_bytes: Size


def table_lengths(call: kit.Call, chunks: Size) -> tuple[Size, ...]:
    """The int32 workspaces: ranks, counts by expert and chunk, totals, and first rows."""
    experts = Modes.of(call).experts
    return call.expert_idx.count, experts * chunks, experts, experts


def plan_for_npu(call: kit.Call, target: kit.Target) -> NpuPlan:
    (tokens, hidden), count = call.x.shape, call.expert_idx.count
    experts, chunks = Modes.of(call).experts, kit.ceildiv(count, CHUNK)

    def shares(units: Size, work: Size, per_core: int) -> Shares:
        return Shares.of(
            units, kit.minimum(kit.maximum(kit.floordiv(work, per_core), 1), target.cores)
        )

    # A row's bookkeeping costs about as much as 512 bytes of it.
    row_bytes = hidden * call.x.dtype.itemsize + 512
    padded = call.expert_num * call.drop_pad_mode
    return NpuPlan(
        shares(chunks, chunks, _CHUNKS_PER_CORE),
        shares(experts, experts * (chunks + 1), _COUNTS_PER_CORE),
        shares(kit.minimum(tokens, count), count * row_bytes, _BYTES_PER_CORE),
        shares(padded, padded * call.expert_capacity * row_bytes, _BYTES_PER_CORE),
        fitting_elements(target.budget, 64 if call.quant_mode == COPY else 128),
        4 * sum(table_lengths(call, chunks)),
    )


def npu_stages(call: kit.Call, plan: NpuPlan) -> Iterator[Stage]:
    count, experts = call.expert_idx.count, Modes.of(call).experts
    counting = {
        "ids": CHUNK * call.expert_idx.dtype.itemsize,
        "ranks": 4 * CHUNK,
        "counts": 4 * CHUNK,
    }
    yield Stage(f"count, by chunks of {CHUNK}", kit.ceildiv(count, CHUNK), plan.chunks, 1, counting)
    yield Stage("sum chunks, by experts", experts, plan.experts, 1, {"counts": 4 * SUMMED_CHUNKS})
    totals = {"totals": 4 * SUMMED_EXPERTS}
    yield Stage("sum experts", experts, Shares.of(experts, 1), SUMMED_EXPERTS, totals)
    token = plan.piece * call.x.dtype.itemsize
    row = {"row": token if call.quant_mode == COPY else plan.piece}
    scales = 4 * plan.piece * (call.quant_mode == DYNAMIC and call.scale is not None)
    copying = {"token": token, "scales": scales, **row}
    yield Stage("copy, by tokens", call.x.shape[0] if count else 0, plan.tokens, 1, copying)
    if call.drop_pad_mode:
        yield Stage("pad, by experts", call.expert_num, plan.padded_experts, 1, row)
