#!/usr/bin/env python3
"""Times routing and scatter mean beside eager PyTorch and PyTorch Geometric, on torch tensors."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch_geometric.utils import scatter

from anyshape import ops

ROUTINGS = [
    (4, 256, 2, 8),
    (16, 7168, 8, 256),
    (256, 2048, 4, 64),
    (2048, 4096, 8, 256),
    (4096, 7168, 8, 256),
]
SCATTERS = [
    (16, 8, 4),
    (1000, 64, 100),
    (100_000, 1, 1000),
    (100_000, 128, 10_000),
    (1_000_000, 128, 100_000),
]


def race(*runs: Callable[[], Any]) -> list[float]:
    """The median seconds of each. They take turns, with a pause for spinning threads to sleep."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(3):
        for run, seconds in zip(runs, times, strict=True):
            run()
            end = time.perf_counter() + 0.05
            while (began := time.perf_counter()) < end:
                run()
                seconds.append(time.perf_counter() - began)
            time.sleep(0.02)
    return [statistics.median(seconds) for seconds in times]


def eager_routing(
    x: torch.Tensor, ids: torch.Tensor, experts: int, quantise: bool
) -> tuple[torch.Tensor, ...]:
    flat = ids.flatten()
    order = flat.argsort(stable=True)
    rows, where = x[order // ids.shape[1]], torch.empty_like(order)
    where[order] = torch.arange(len(order))
    counts = torch.bincount(flat, minlength=experts)
    if not quantise:
        return rows, where.int(), counts
    rows = rows.float()
    scale = rows.abs().amax(1) / 127
    return (rows / scale[:, None]).round().to(torch.int8), where.int(), counts, scale


def routing(tokens: int, hidden: int, k: int, experts: int, quantise: bool) -> float:
    x = torch.randn(tokens, hidden).bfloat16()
    ids = torch.rand(tokens, experts).topk(k).indices.int()
    options = {"expert_num": experts, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}

    def ours() -> Any:
        return ops.moe_init_routing(x, ids, quant_mode=1 if quantise else -1, **options)

    assert all(map(torch.equal, ours(), eager_routing(x, ids, experts, quantise)))
    source = torch.ones_like(ours()[0])
    target = source.clone()
    mine, peer, copy = race(
        ours, lambda: eager_routing(x, ids, experts, quantise), lambda: target.copy_(source)
    )
    label = f"N={tokens} H={hidden} K={k} {'int8' if quantise else 'bfloat16'}"
    return report(label, source.nbytes, mine, peer, f"{mine / copy:6.2f} of a copy's time")


def scatter_mean(rows: int, width: int, targets: int) -> tuple[float, float]:
    src, index = torch.randn(rows, width).squeeze(1), torch.randint(targets, (rows,))
    leaf = src.clone().requires_grad_()
    theirs = scatter(leaf, index, 0, targets, "mean")
    gradient = torch.randn_like(theirs)
    count = ops.scatter_count(gradient, index, 0)
    pairs = {
        "forward": (
            lambda: ops.scatter_mean(src, index, dim_size=targets),
            lambda: scatter(src, index, 0, targets, "mean"),
        ),
        "backward": (
            lambda: ops.scatter_mean_grad(gradient, index, count, 0),
            lambda: torch.autograd.grad(theirs, leaf, gradient, retain_graph=True)[0],
        ),
    }
    ratios = []
    for direction, (ours, peer) in pairs.items():
        torch.testing.assert_close(ours(), peer())
        ratios.append(
            report(f"{rows}x{width} into {targets} {direction}", src.nbytes, *race(ours, peer))
        )
    return ratios[0], ratios[1]


def report(label: str, size: int, ours: float, peer: float, remark: str = "") -> float:
    print(
        f"{label:<36}{size / 1e6:9.2f} MB{ours * 1e3:10.3f} ms"
        f"{peer * 1e3:10.3f} ms{peer / ours:7.2f}x {remark}",
        flush=True,
    )
    return peer / ours


def main() -> None:
    print(f"{'':<36}{'size':>12}{'anyshape':>13}{'peer':>13}")
    ratios = {
        "routing": [routing(*case, quantise) for case in ROUTINGS for quantise in (False, True)]
    }
    ratios["scatter mean"], ratios["its gradient"] = map(
        list, zip(*(scatter_mean(*case) for case in SCATTERS), strict=True)
    )
    for name, values in ratios.items():
        print(
            f"{name}: {statistics.geometric_mean(values):.2f}x in geometric mean, "
            f"{min(values):.2f}x at worst"
        )


if __name__ == "__main__":
    main()
