"""The collective operations of expert parallelism, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyshape.errors import UnsupportedError


@dataclass(frozen=True)
class Peers:
    """The ranks of a group. Tensors come and go on the CPU."""

    group: dist.ProcessGroup | None

    def from_all(self, *numbers: int) -> list[list[int]]:
        """Gives all ranks the same numbers, and returns each rank's."""
        return self.swap([list(numbers)] * dist.get_world_size(self.group))

    def swap(self, numbers: list[list[int]]) -> list[list[int]]:
        """Gives each rank its own list of numbers, and returns the one from each."""
        ones = [1] * len(numbers)
        return self._all_to_all(torch.tensor(numbers, device="cpu"), ones, ones).tolist()

    def exchange(self, rows: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        """All-to-all. A row's gradient goes back to the rank that sent it."""
        received: Tensor = _Exchange.apply(rows, self, to_each, from_each)  # type: ignore[no-untyped-call]
        return received

    def replicated(self, weight: Tensor) -> Tensor:
        """A weight of which each rank has a copy. Its gradient is the sum over the ranks."""
        return _Replicated.apply(weight, self)  # type: ignore[no-untyped-call,no-any-return]

    @property
    def _wire(self) -> torch.device:
        """NCCL moves only what is on a GPU, so tensors travel through the current one."""
        backend = dist.get_backend(self.group)
        is_nccl = "nccl" in backend and "gloo" not in backend
        return torch.device(f"cuda:{torch.cuda.current_device()}" if is_nccl else "cpu")

    def _all_to_all(self, rows: Tensor, to_each: Sequence[int], from_each: Sequence[int]) -> Tensor:
        sent = rows.to(self._wire).contiguous()
        received = sent.new_empty(sum(from_each), rows.shape[1])
        dist.all_to_all_single(received, sent, list(from_each), list(to_each), self.group)
        return received.cpu()


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Peers, *counts: Sequence[int]) -> Tensor:
        ctx.peers, ctx.counts = peers, counts
        return peers._all_to_all(rows, *counts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        _refuse_second_order()
        return ctx.peers._all_to_all(*gradients, *reversed(ctx.counts)), None, None, None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        dense = torch.contiguous_format
        total = gradients[0].to(ctx.peers._wire, torch.float32, copy=True, memory_format=dense)
        dist.all_reduce(total, group=ctx.peers.group)
        return total.cpu(), None


def _refuse_second_order() -> None:
    """Which exchanges a second pass would reach may differ between ranks, which would then hang."""
    if torch.is_grad_enabled():
        raise UnsupportedError("ExpertParallel's gradients have no gradients: drop create_graph")
