"""A mixture of experts spread over processes, checked against the whole layer in one.

torchrun --nproc-per-node 2 examples/expert_parallel.py
"""

import torch
import torch.distributed as dist

from anyshape.moe import ExpertParallel, MoELayer, expert_range

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 256, 512, 8, 2


def checkpoint() -> dict[str, torch.Tensor]:
    """Stands in for `block.state_dict()` of a Mixtral block. It is the same on every rank."""
    torch.manual_seed(0)
    return {
        "gate.weight": torch.randn(EXPERTS, HIDDEN) / 16,
        "experts.gate_up_proj": torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) / 16,
        "experts.down_proj": torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) / 16,
    }


def main() -> None:
    dist.init_process_group("gloo")
    rank, state, own = dist.get_rank(), checkpoint(), expert_range(EXPERTS)
    threads = torch.get_num_threads()  # torchrun leaves each process one, or OMP_NUM_THREADS
    part = MoELayer.from_state_dict(state, TOP_K, active_expert_range=own, threads=threads)
    layer = ExpertParallel(part)

    torch.manual_seed(1 + rank)
    tokens = torch.randn(10 + 7 * rank, HIDDEN)  # each rank has its own, and its own number
    result = layer(tokens)

    whole = MoELayer.from_state_dict(state, TOP_K, threads=threads)
    torch.testing.assert_close(result, whole(tokens))
    print(f"rank {rank}: experts {own}, {len(tokens)} tokens, equal to one process\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
