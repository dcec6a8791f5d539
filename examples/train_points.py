"""Trains a point-cloud network on batches whose sizes never repeat, compiled and in eager mode.

python examples/train_points.py                    # both, side by side
python examples/train_points.py --only anyshape    # or eager, for the peak memory of one
"""

import argparse
import copy
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import anyshape
from anyshape.ops import scatter_mean

FEATURES, NEIGHBOURS, GRID, CLASSES = 32, 16, 8, 3
TOLERANCE = 0.01  # of the loss; rounding differences grow a little with each step


class PointNetwork(nn.Module):
    """Labels each point, from its neighbours and from the mean over its voxel."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.own, self.other = (nn.Linear(n, FEATURES) for n in (3, FEATURES, FEATURES))
        self.voxel, self.head = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, CLASSES)

    def forward(self, points: Tensor, neighbours: Tensor, voxels: Tensor) -> Tensor:
        x = self.embed(points).relu()
        x = x + (self.own(x)[:, None] + self.other(x)[neighbours]).relu().mean(1)
        context = self.voxel(scatter_mean(x, voxels, dim_size=GRID**3))
        return self.head((x + context[voxels]).relu())


def cloud(count: int) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Points in a cube, labelled by the shell around its centre that they lie in."""
    points = torch.rand(count, 3)
    voxels, order = ((points * GRID).long() @ torch.tensor([GRID**2, GRID, 1])).sort()
    points = 2 * points[order] - 1
    # Points that are near in this order are mostly near in space, which spares a search.
    offsets = torch.randint(-NEIGHBOURS, NEIGHBOURS + 1, (count, NEIGHBOURS))
    neighbours = (torch.arange(count)[:, None] + offsets).clamp(0, count - 1)
    labels = torch.bucketize(points.norm(dim=1), torch.tensor([0.85, 1.1]))
    return (points, neighbours, voxels), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--points", type=int, default=50_000, help="a batch has 1 to 2 times these")
    parser.add_argument("--only", choices=["anyshape", "eager"])
    args = parser.parse_args()
    if args.steps > args.points:
        parser.error("there are too few sizes for each step to have its own")

    torch.manual_seed(0)
    network = PointNetwork()
    models = {name: copy.deepcopy(network) for name in ("anyshape", "eager")}
    models = {args.only: models[args.only]} if args.only else models
    if "anyshape" in models:
        anyshape.accelerate(models["anyshape"])
    optimizers = {name: torch.optim.Adam(m.parameters(), 3e-3) for name, m in models.items()}

    counts = (args.points + torch.randperm(args.points)[: args.steps]).tolist()
    for step, count in enumerate(counts, 1):
        (inputs, labels), losses = cloud(count), {}
        for name, model in models.items():
            # From the second step on, it is an error if anything has to be compiled again.
            with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
                loss = F.cross_entropy(model(*inputs), labels)
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
            losses[name] = loss.item()
        if step == 1 or step % 20 == 0:
            listed = ", ".join(f"{name} {loss:.5f}" for name, loss in losses.items())
            print(f"step {step}: {count} points, loss {listed}")
        if max(losses.values()) > (1 + TOLERANCE) * min(losses.values()):
            sys.exit(f"the losses have parted in step {step}: {losses}")
    if args.only and sys.platform == "linux":
        import resource

        print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    main()
