"""Real processes on loopback, against the whole layer in one. The script starts the ranks."""

import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import LOOPBACK, on_ranks, posix_only, run_script
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from anyshape import InputError, ModelError
from anyshape.errors import UnsupportedError
from anyshape.moe import ExpertParallel, MoELayer, expert_range
from anyshape.moe.blocks import SHARED

HIDDEN, WIDTH, EXPERTS, TOP_K = 24, 40, 8, 2
# The tokens of each rank, and their first number: 50 sends them to the first half of the experts,
# and -50 to the second. So some ranks have neither tokens nor chosen experts.
CALLS = [
    ((5, 33, 1, 12), 0),
    ((0, 4, 0, 7), 0),
    ((0, 0, 0, 0), 0),
    ((9, 0, 3, 0), 50),
    ((0, 8, 0, 2), -50),
]
pytestmark = posix_only


def layer_of(span=None, shared=0, **options):
    torch.manual_seed(0)
    whole = MoELayer(HIDDEN, WIDTH, EXPERTS, TOP_K, shared_intermediate_size=shared)
    for weight in whole.parameters():
        weight.normal_(std=0.15)
    whole.gate.weight[:, 0] = torch.tensor([1, -1]).repeat_interleave(EXPERTS // 2)
    options = {"active_expert_range": span, "threads": 1, "norm_topk_prob": True, **options}
    return MoELayer.from_state_dict(whole.state_dict(), TOP_K, **options)


def tokens_of(rank, counts, first):
    torch.manual_seed(rank)
    return torch.randn(counts[rank], HIDDEN).index_fill(1, torch.tensor(0), first)


def assert_near(got, want):
    assert got.shape == want.shape and (got - want).norm() <= 1e-5 * want.norm()


def check_results(rank):
    # A frozen weight gives a row the same bits, however many rows are beside it.
    layer = ExpertParallel(layer_of(expert_range(EXPERTS), frozen=True))
    for call in CALLS:
        x = tokens_of(rank, *call)
        assert_close(layer(x), FROZEN(x), rtol=0, atol=0)


def check_gradients(rank, ranks, shared, trains_weights):
    span = expert_range(EXPERTS)
    whole, part = (layer_of(s, shared).requires_grad_(trains_weights) for s in (None, span))
    layer = ExpertParallel(part)
    for call in CALLS:
        inputs = [tokens_of(other, *call).requires_grad_() for other in range(ranks)]
        results = list(map(whole, inputs))
        torch.autograd.backward(results, [x.detach().sin() for x in inputs])
        x = inputs[rank].detach().requires_grad_(len(inputs[rank]) > 0 or not any(call[0]))
        (y := layer(x)).backward(x.detach().sin())
        assert_near(y, results[rank])
        if x.requires_grad:
            assert_near(x.grad, inputs[rank].grad)
        for name, weight in part.named_parameters() if trains_weights else ():
            own = slice(*span) if name.startswith("experts") else slice(None)
            assert_near(weight.grad, whole.get_parameter(name).grad[own])
    assert (SHARED[0] in part.state_dict()) == (shared and not rank)


def check_rows_sent(rank, ranks):
    layer = ExpertParallel(layer_of(expert_range(EXPERTS)))

    def rows_sent(x):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sends:
            layer(x.requires_grad_()).sum().backward()
        return [len(call.args[1]) for call in sends.call_args_list[1:]]  # the counts come first

    idle = rows_sent(tokens_of(rank, *CALLS[3]))
    assert rank != ranks - 1 or idle == [0] * 4
    there, back, gradients_there, gradients_back = rows_sent(x := tokens_of(rank, [200] * ranks, 0))
    owners = (x @ layer.layer.gate.weight.T).topk(TOP_K).indices // (EXPERTS // ranks)
    assert there == gradients_there == sum(len(set(row)) for row in owners.tolist())
    assert there < TOP_K * len(x)
    returned = torch.tensor([back - there, gradients_back - there])
    dist.all_reduce(returned)
    assert returned.tolist() == [0, 0]


def check_refusals(rank):
    with pytest.raises(ModelError, match="each expert must be in one rank"):
        ExpertParallel(layer_of((0, 4)))
    layer, x = ExpertParallel(layer_of(expert_range(EXPERTS))), torch.ones(2, HIDDEN)
    with pytest.raises(InputError, match=["rank 1 refused", "last axis"][rank]):
        layer(torch.ones(2, HIDDEN + rank))
    layer.layer.gate.requires_grad_(rank == 0)
    with pytest.raises(InputError, match="on all ranks, or on none"):
        layer(x)
    layer.requires_grad_()
    with torch.set_grad_enabled(rank == 0), pytest.raises(InputError, match="rank 1 cannot give"):
        layer(x)
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(layer(x).sum(), layer.layer.gate.weight, create_graph=True)
    with pytest.raises(ModelError, match="the experts of its first"):
        DistributedDataParallel(layer)(x)


def check_among_replicated_weights(rank, ranks):
    first, whole = torch.nn.Linear(HIDDEN, HIDDEN), layer_of()
    moe = ExpertParallel(layer_of(expert_range(EXPERTS)).requires_grad_())
    model = torch.nn.Sequential(first, moe)
    names = [f"1.{name}" for name, _ in moe.named_parameters()]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    wrapped = DistributedDataParallel(model)
    wrapped(tokens_of(rank, *CALLS[0])).sum().backward()
    loss = sum(whole(first(tokens_of(other, *CALLS[0]))).sum() for other in range(ranks))
    assert_close(first.bias.grad, *torch.autograd.grad(loss / ranks, first.bias))


def be_a_rank(rank, ranks):
    check_gradients(rank, ranks, shared=0, trains_weights=True)
    check_gradients(rank, ranks, shared=16, trains_weights=True)
    check_rows_sent(rank, ranks)
    check_results(rank)
    if ranks == 2:
        check_gradients(rank, ranks, shared=0, trains_weights=False)
        check_refusals(rank)
        check_among_replicated_weights(rank, ranks)


def test_two_and_four_processes_give_the_results_and_gradients_of_one():
    run_script(__file__)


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
    FROZEN = layer_of(frozen=True)
    FROZEN(torch.ones(1, HIDDEN))  # these two compile once what each rank would
    layer_of().requires_grad_()(torch.ones(1, HIDDEN, requires_grad=True)).sum().backward()
    for ranks in 2, 4:
        on_ranks(ranks, be_a_rank)
