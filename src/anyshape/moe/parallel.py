"""Expert parallelism: each process of a group holds a range of the experts."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn

from anyshape.errors import InputError, ModelError
from anyshape.moe.layer import MoELayer

_REFUSED = -1  # in place of a number of tokens


def expert_range(num_experts: int, group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    """This rank's `active_expert_range`, when the experts are split evenly."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks > num_experts:
        raise ModelError(f"{num_experts} experts are too few for {ranks} ranks")
    return rank * num_experts // ranks, (rank + 1) * num_experts // ranks


class ExpertParallel(nn.Module):
    """The whole layer, from each rank's part of it. Construction and calls are collective.

    Every rank gives its own tokens, any number of them, and gets their results. All ranks see all
    tokens and compute their own experts' part; a token's owner adds the parts in the ranks' order.
    """

    def __init__(self, layer: MoELayer, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.layer, self.group = layer, group
        # NCCL moves only what is on a GPU, so tensors travel through this process's current one.
        is_nccl = "nccl" in dist.get_backend(group) and "gloo" not in dist.get_backend(group)
        self._wire = torch.device(f"cuda:{torch.cuda.current_device()}" if is_nccl else "cpu")
        sizes = layer.hidden_size, layer.num_experts, layer.top_k, int(layer.norm_topk_prob)
        layers = sorted(self._from_all(*layer.active_expert_range, *sizes))
        if any(tuple(other[2:]) != sizes for other in layers):
            raise ModelError(
                "all ranks must agree on hidden_size, num_experts, top_k and norm_topk_prob"
            )
        starts, ends = ([other[side] for other in layers] for side in (0, 1))
        if [*starts, layer.num_experts] != [0, *ends]:
            spans = [other[:2] for other in layers]
            raise ModelError(f"each expert must be in one rank's active_expert_range: {spans}")

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps `[..., hidden_size]` to the same shape, dtype and device."""
        try:
            tokens = self.layer._tokens(
                hidden_states.cpu() if isinstance(hidden_states, Tensor) else hidden_states
            )
            run = self.layer._runner()
        except Exception:
            self._from_all(_REFUSED)  # or the others would wait for this rank
            raise
        counts = [count for (count,) in self._from_all(len(tokens))]
        if _REFUSED in counts:
            raise InputError(f"rank {counts.index(_REFUSED)} refused the call")
        own = [len(tokens)] * len(counts)
        everyones = self._exchange(tokens.repeat(len(counts), 1), own, counts)
        parts = self._exchange(run(everyones.cpu()), counts, own)
        result = parts.view(len(counts), *hidden_states.shape).sum(0)
        return result.to(hidden_states.device, hidden_states.dtype)

    def _from_all(self, *numbers: int) -> list[list[int]]:
        own = torch.tensor(numbers, device=self._wire)
        gathered = [torch.empty_like(own) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(gathered, own, self.group)
        return torch.stack(gathered).tolist()

    def _exchange(self, rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        received = rows.new_empty(sum(from_each), rows.shape[1], device=self._wire)
        dist.all_to_all_single(received, rows.to(self._wire), from_each, to_each, self.group)
        return received
