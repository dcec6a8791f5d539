"""Real processes on loopback, against the whole layer in one. Run as a script, this is a rank."""

import datetime
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from anyshape import InputError, ModelError
from anyshape.moe import ExpertParallel, MoELayer, expert_range

HIDDEN, WIDTH, EXPERTS = 24, 40, 7
# The tokens of each rank, and their first number: 50 sends them to rank 0, and -50 to rank 1.
CALLS = [((5, 33), 0), ((0, 4), 0), ((6, 0), 0), ((0, 0), 0), ((9, 3), 50), ((1, 8), -50)]
LOOPBACK = {
    **os.environ,
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


def layer_of(span=None):
    torch.manual_seed(0)
    state = {
        "gate.weight": torch.randn(EXPERTS, HIDDEN) / 4,
        "experts.gate_up_proj": torch.randn(EXPERTS, 2 * WIDTH, HIDDEN) / 8,
        "experts.down_proj": torch.randn(EXPERTS, HIDDEN, WIDTH) / 8,
    }
    state["gate.weight"][:, 0] = torch.tensor([1, 1, 1, -1, -1, -1, -1])
    # A frozen weight gives a row the same bits, however many rows are beside it.
    return MoELayer.from_state_dict(state, 2, active_expert_range=span, threads=1, frozen=True)


def tokens_of(rank, counts, first):
    torch.manual_seed(rank)
    return torch.randn(counts[rank], HIDDEN).index_fill(1, torch.tensor(0), first)


def be_a_rank(rank, folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world_size=2, rank=rank)
    with pytest.raises(ModelError, match="each expert must be in one rank"):
        ExpertParallel(layer_of((0, 4)))
    layer = ExpertParallel(layer_of(expert_range(EXPERTS)))
    with pytest.raises(InputError, match=["rank 1 refused", "last axis"][rank]):
        layer(torch.ones(2, HIDDEN + rank))
    results = [layer(tokens_of(rank, *call)) for call in CALLS]
    idle = layer.layer(tokens_of(rank, *CALLS[-1 - rank]))
    assert len(idle) and not idle.any()  # in that call, this rank's experts received no token
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_give_the_result_of_one(tmp_path):
    commands = [[sys.executable, __file__, str(rank), tmp_path] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=LOOPBACK) for command in commands]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    whole = layer_of()
    for rank in range(2):
        for call, got in zip(CALLS, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            torch.testing.assert_close(got, whole(tokens_of(rank, *call)), rtol=0, atol=0)


def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, example]
    done = subprocess.run(command, env=LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("equal to one process") == 2


if __name__ == "__main__":
    be_a_rank(int(sys.argv[1]), sys.argv[2])
