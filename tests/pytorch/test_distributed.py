"""Compiled modules under DistributedDataParallel, against eager mode in one process."""

import copy
import warnings
from unittest import mock

import torch
from ranks import on_ranks, posix_only, run_script
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import anyshape
from anyshape.pytorch.compiled_graph import CompiledGraph


class Network(nn.Module):
    """`wide` fills the first bucket, so Dynamo cuts the graph before it."""

    def __init__(self):
        super().__init__()
        self.first, self.wide = nn.Linear(8, 512), nn.Linear(512, 520)
        self.never_called, self.not_in_the_loss = nn.Linear(2, 2), nn.Linear(512, 2)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.wide(hidden), self.not_in_the_loss(hidden)


def parallel(module):
    return DistributedDataParallel(module, find_unused_parameters=True)


def compiled(module):
    return torch.compile(module, backend="anyshape", dynamic=True)


def loss_of(module, rank, step):
    x = torch.randn(2 + 5 * rank + 3 * step, 8, generator=torch.Generator().manual_seed(step))
    return module(x)[0].square().mean()


def train(rank, ranks):
    """The two ranks wrap their modules in opposite orders."""
    for compile in anyshape.accelerate, compiled:
        torch.manual_seed(0)
        alone = Network()
        ours = copy.deepcopy(alone)
        wrapped = compile(parallel(ours)) if rank else parallel(compile(ours))
        optimizers = [torch.optim.SGD(module.parameters(), 0.5) for module in (ours, alone)]
        counted = mock.patch.object(
            CompiledGraph, "_compile", autospec=True, side_effect=CompiledGraph._compile
        )
        with counted as compilations:
            for step in 0, 2, 4:
                with wrapped.no_sync():
                    loss_of(wrapped, rank, step).backward()
                own = torch.autograd.grad(loss_of(alone, rank, step), alone.first.bias)
                assert_close(ours.first.bias.grad, *own)
                loss_of(wrapped, rank, step + 1).backward()
                losses = (loss_of(alone, r, s) for r in range(ranks) for s in (step, step + 1))
                (sum(losses) / ranks).backward()
                assert_close(*([w.grad for w in module.parameters()] for module in (ours, alone)))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        graphs = [call.args[0] for call in compilations.call_args_list]
        assert [graph.models[0].stats.fallbacks for graph in graphs] == [[]] * 4


@posix_only
def test_a_compiled_module_trains_in_two_processes():
    run_script(__file__)


if __name__ == "__main__":
    warnings.filterwarnings("error", "anyshape leaves")
    on_ranks(2, train)
