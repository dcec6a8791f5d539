"""Expert parallelism: each process of a group holds a range of the experts."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from anyshape.errors import InputError, ModelError
from anyshape.moe.collectives import Peers
from anyshape.moe.layer import MoELayer
from anyshape.ops import moe_init_routing, moe_unpermute
from anyshape.ops.experts.definition import ChooseExperts, RunExperts
from anyshape.ops.experts.steps import choose_experts, run_experts
from anyshape.ops.routing.modes import COPY, SIZES

_RANKS: Any = {"dtype": torch.int32, "device": "cpu"}
_COUNTED = {"quant_mode": COPY, "expert_tokens_num_flag": True, "expert_tokens_num_type": SIZES}


class _State(enum.IntEnum):
    """What a rank tells the others about its call, with the number of rows that it will send."""

    REFUSED = enum.auto()
    CANNOT_TRAIN = enum.auto()
    CAN_TRAIN = enum.auto()
    TRAINS = enum.auto()
    TRAINS_ROUTER = enum.auto()


def expert_range(num_experts: int, group: dist.ProcessGroup | None = None) -> tuple[int, int]:
    """This rank's `active_expert_range`, when the experts are split evenly."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks > num_experts:
        raise ModelError(f"{num_experts} experts are too few for {ranks} ranks")
    return rank * num_experts // ranks, (rank + 1) * num_experts // ranks


class ExpertParallel(nn.Module):
    """The whole layer, from each rank's part of it. Construction and both passes are collective.

    Every rank gives its own tokens, any number of them, and chooses their experts. A token goes
    once to each rank that holds any of those, and its owner adds the parts that come back.
    """

    def __init__(self, layer: MoELayer, group: dist.ProcessGroup | None = None) -> None:
        super().__init__()
        self.layer, self.group, self._peers = layer, group, Peers(group)
        sizes = layer.hidden_size, layer.num_experts, layer.top_k, int(layer.norm_topk_prob)
        own = *layer.active_expert_range, layer.shared_intermediate_size, *sizes
        layers = self._peers.from_all(*own)
        if any(tuple(other[3:]) != sizes for other in layers):
            raise ModelError(
                "all ranks must agree on hidden_size, num_experts, top_k and norm_topk_prob"
            )
        spans = sorted(other[:2] for other in layers)
        starts, ends = zip(*spans, strict=True)
        if [*starts, layer.num_experts] != [0, *ends]:
            raise ModelError(f"each expert must be in one rank's active_expert_range: {spans}")
        self._ranks, self._owners = len(layers), torch.empty(layer.num_experts, **_RANKS)
        for rank, (start, end, *_) in enumerate(layers):
            self._owners[start:end] = rank
        self._shared = torch.tensor([n for n, other in enumerate(layers) if other[2]], **_RANKS)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Maps `[..., hidden_size]` to the same shape, dtype and device."""
        # Data decides the sizes of the messages. As a decorator, `disable` would import Dynamo.
        run: Callable[[Tensor], Tensor] = self._forward
        if "torch._dynamo" in sys.modules:
            run = torch.compiler.disable(run)  # type: ignore[no-untyped-call]
        return run(hidden_states)

    def _forward(self, x: Tensor) -> Tensor:
        layer, peers = self.layer, self._peers
        try:
            self._refuse_replicas()
            tokens = layer._tokens(x.cpu() if isinstance(x, Tensor) else x)
            state, (router, *weights) = self._state(tokens), layer._weights()
            experts, k, renorm, span = layer._routing()
            if state >= _State.TRAINS:
                layer._check_training(tokens.device)
                shares, chosen = choose_experts(tokens, peers.replicated(router), k, renorm)
            else:
                shares, chosen = layer._runner(ChooseExperts)(tokens)
                run = layer._runner(RunExperts)
            # The ids travel as floats, which hold them exactly, so that one message has it all.
            payload, ranks = torch.cat([tokens, shares, chosen], 1), self._destinations(chosen)
            rows, row_of, counts, _ = moe_init_routing(
                payload, ranks, expert_num=self._ranks, **_COUNTED
            )
        except Exception:
            peers.from_all(0, _State.REFUSED)  # or the others would wait for this rank
            raise
        to_each = counts.tolist()
        from_each, states = zip(*peers.swap([[count, state] for count in to_each]), strict=True)
        trains, rows = _agree_to_train(states), rows[: sum(to_each)]
        if trains and not rows.requires_grad:  # the others' gradients pass through this rank
            rows.requires_grad_()
        received = torch.split(peers.exchange(rows, to_each, from_each), [x.shape[-1], k, k], 1)
        routed = received[0].contiguous(), received[1].contiguous(), received[2].int()
        parts = run_experts(*routed, weights, experts, span) if trains else run(*routed)
        parts = peers.exchange(parts, from_each, to_each)
        result: Tensor = moe_unpermute(parts, row_of, tokens.new_ones(ranks.shape))
        return result.view(x.shape).to(x.device, x.dtype)

    def _state(self, tokens: Tensor) -> _State:
        layer = self.layer
        if layer._needs_gradients(tokens):
            return _State.TRAINS_ROUTER if layer._weights()[0].requires_grad else _State.TRAINS
        can_train = torch.is_grad_enabled() and layer.precision == "full"
        return _State.CAN_TRAIN if can_train else _State.CANNOT_TRAIN

    def _destinations(self, chosen: Tensor) -> Tensor:
        """The ranks that each token goes to, in order, with -1 in place of a repeated one."""
        ranks = torch.cat([self._owners[chosen], self._shared.expand(len(chosen), -1)], 1)
        ranks = ranks.sort(1).values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], -1)
        return ranks

    def _refuse_replicas(self) -> None:
        """DistributedDataParallel takes weights of one name on different ranks to be the same."""
        wrapper: Any = DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-untyped-call]
        if wrapper is None:
            return
        groups = wrapper.process_group, self.group or dist.group.WORLD
        replicas, holders = (set(dist.get_process_group_ranks(group)) for group in groups)
        experts = set(map(id, self.layer._weights()[1:]))
        if len(replicas & holders) > 1 and experts.intersection(
            map(id, wrapper._module_parameters)
        ):
            raise ModelError(
                "DistributedDataParallel has given all ranks the experts of its first: "
                "have it ignore the parameters of each ExpertParallel"
            )


def _agree_to_train(states: Sequence[int]) -> bool:
    """Whether a backward pass may follow. All ranks see the same states, so all raise or none."""
    if _State.REFUSED in states:
        raise InputError(f"rank {states.index(_State.REFUSED)} refused the call")
    if max(states) < _State.TRAINS:
        return False
    if _State.CANNOT_TRAIN in states:
        raise InputError(
            f"rank {states.index(max(states))} needs gradients, which rank "
            f"{states.index(_State.CANNOT_TRAIN)} cannot give: it is under no_grad, or rounded"
        )
    if min(states) < max(states) == _State.TRAINS_ROUTER:
        raise InputError("the router must need a gradient on all ranks, or on none")
    return True
