#!/usr/bin/env python3
"""Runs the tests marked `gpu`, checks attention, and times BERT, routing and scatter mean.

It downloads nothing, and needs Triton, transformers, PyTorch Geometric and pytest. A time is the
median wall time of a call and a synchronisation. The status is 1 if anything misses its goal.
"""

import argparse
import importlib.util
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import anyshape
from anyshape import ops

DEVICE = "cuda"
BERT_GOALS = {(1, 128): 4.0, (8, 128): 2.5, (32, 384): 1.0}
BERT_OPTIONS: dict[str, int] = {}  # none: BERT-base
FRESH_SHAPES = 40
HIDDEN, CHOICES, EXPERTS, FEW_TOKENS, MANY_TOKENS = 7168, 8, 256, 16, 8192
TEST_SECONDS = 300  # half of the ten minutes that a whole run should take
SOURCES, FEATURES, TARGETS = 2_000_000, 128, 200_000

missed: list[str] = []


def seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    run()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def median(run: Callable[[], Any], calls: int = 50) -> float:
    times = [seconds(run) for _ in range(calls + 10)]
    return statistics.median(times[10:])


def verdict(label: str, holds: bool, figures: str) -> None:
    print(f"{'ok  ' if holds else 'MISS'}  {label}: {figures}", flush=True)
    if not holds:
        missed.append(label)


def race(label: str, goal: float, ours: float, **peers: float) -> None:
    listed = ", ".join(f"{name} {1e3 * each:.3f} ms" for name, each in peers.items())
    ratio = min(peers.values()) / ours
    verdict(label, ratio >= goal, f"{1e3 * ours:.3f} ms; {listed}; {ratio:.2f}x, goal {goal}x")


def relative_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got.float() - want.float()).norm() / want.float().norm())


def tests() -> None:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/devices"]
    if importlib.util.find_spec("xdist"):  # they start Triton's compiler some hundred times
        command += ["-n", "auto", "--maxprocesses", "8"]
    root = Path(__file__).parents[1]
    status = subprocess.run(command, cwd=root, check=False, timeout=TEST_SECONDS).returncode
    verdict("the tests marked gpu", status == 0, f"status {status}")


class Attend(torch.nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[Any, ...]:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v), attend(q, k, v, is_causal=True)


@torch.no_grad()
def attention() -> None:
    """Chained dots of float16 with narrow heads resemble known miscompilations on Hopper."""
    for size in (16, 32):
        calls = [
            tuple(torch.randn(2, 3, length, size, device=DEVICE).half() for _ in range(3))
            for length in (5, 64, 129, 700)
        ]
        ours = anyshape.compile(
            Attend(), calls[0], target="cuda", shapes={"q": ["b", 3, "s", size]}
        )
        error = max(
            relative_error(*pair)
            for call in calls
            for pair in zip(ours(*call), Attend()(*(x.float() for x in call)), strict=True)
        )
        verdict(f"attention, heads of {size}", error < 2e-3, f"relative error {error:.1e}")


@torch.no_grad()
def bert() -> None:
    from transformers import BertConfig, BertModel

    config = BertConfig(**BERT_OPTIONS)
    eager = BertModel(config).eval().to(DEVICE, torch.float16)

    def feed(batch: int, length: int) -> dict[str, torch.Tensor]:
        ids = torch.randint(config.vocab_size, (batch, length), device=DEVICE)
        mask = torch.ones_like(ids)
        mask[-1, length - length // 4 :] = 0
        return {"input_ids": ids, "attention_mask": mask}

    began = time.perf_counter()
    ours = anyshape.compile(eager, feed(2, 40), target="cuda")
    compiling = time.perf_counter() - began
    models = {"ours": ours, "eager": eager, "compiled": torch.compile(eager, dynamic=True)}
    for shape, goal in sorted(BERT_GOALS.items(), key=lambda item: item[0][0] == 1):
        given, label = feed(*shape), f"BERT {shape[0]}x{shape[1]}"
        error = relative_error(ours(**given)[0], eager(**given)[0])
        verdict(f"{label} agrees", error < 1e-2, f"relative error {error:.1e}")
        times = {name: median(lambda m=m, x=given: m(**x)) for name, m in models.items()}
        race(label, goal, times.pop("ours"), **times)

    unseen = [(batch, length) for batch in range(1, 9) for length in range(16, 128)]
    feeds = [feed(*shape) for shape in random.Random(0).sample(unseen, FRESH_SHAPES)]
    times = {
        name: statistics.median(seconds(lambda m=m, x=x: m(**x)) for x in feeds)
        for name, m in models.items()
    }
    race("BERT, the first call of each shape", 2.0, times.pop("ours"), **times)
    count = ours.stats.compilations
    verdict("BERT compiles", count == 1 and compiling < 20, f"{count} time, in {compiling:.1f} s")


def routing() -> None:
    for tokens in (FEW_TOKENS, MANY_TOKENS):
        x = torch.randn(tokens, HIDDEN, device=DEVICE).bfloat16()
        ids = torch.rand(tokens, EXPERTS, device=DEVICE).topk(CHOICES).indices.int()
        for name, quant_mode in (("bfloat16", -1), ("int8", 1)):
            _route(f"routing, {tokens} tokens, {name}", x, ids, quant_mode)


def _route(label: str, x: torch.Tensor, ids: torch.Tensor, quant_mode: int) -> None:
    options = {
        "expert_num": EXPERTS,
        "expert_tokens_num_type": 1,
        "expert_tokens_num_flag": True,
        "quant_mode": quant_mode,
    }
    results, on_cpu = (ops.moe_init_routing(x.to(d), ids.to(d), **options) for d in (DEVICE, "cpu"))
    defined = zip(results, on_cpu[: 3 + (quant_mode == 1)], strict=False)
    verdict(f"{label} agrees", all(torch.equal(a.cpu(), b) for a, b in defined), "bit for bit")
    ours = median(lambda: ops.moe_init_routing(x, ids, **options), 300)
    if len(x) == FEW_TOKENS:
        dispatched = median(lambda: torch.ops.anyshape.moe_init_routing(x, ids, **options), 300)
        figures = f"{1e6 * ours:.1f} us, goal 25; {1e6 * dispatched:.1f} us through torch.ops"
        verdict(label, ours <= 25e-6, figures)
        return
    source, target = results[0], torch.empty_like(results[0])
    copy_speed = 2 * source.nbytes / median(lambda: target.copy_(source))
    speed = (x.nbytes + source.nbytes) / ours
    figures = f"{1e6 * ours:.0f} us, {speed / 1e9:,.0f} GB/s, {speed / copy_speed:.0%} of a copy"
    verdict(label, speed >= 0.8 * copy_speed, f"{figures}, goal 80%")


def scatter_mean() -> None:
    from torch_geometric.utils import scatter

    src = torch.randn(SOURCES, FEATURES, device=DEVICE, requires_grad=True)
    index = torch.randint(TARGETS, (SOURCES,), device=DEVICE)
    gradient = torch.randn(TARGETS, FEATURES, device=DEVICE)
    forwards = (
        lambda: torch.ops.anyshape.scatter_mean(src, index, dim_size=TARGETS),
        lambda: scatter(src, index, dim_size=TARGETS, reduce="mean"),
    )
    backwards = [
        lambda y=y: torch.autograd.grad(y, src, gradient, retain_graph=True)[0]
        for y in (forward() for forward in forwards)
    ]
    for direction, (ours, peer) in (("forward", forwards), ("backward", backwards)):
        error = relative_error(ours().detach(), peer().detach())
        verdict(f"scatter mean {direction} agrees", error < 1e-5, f"relative error {error:.1e}")
        race(f"scatter mean {direction}", 2.0, median(ours), PyG=median(peer))


def run(parts: Iterable[Callable[[], None]]) -> None:
    for part in parts:
        try:
            part()
        except Exception:  # the other parts can still be measured
            verdict(part.__name__, False, traceback.format_exc())


def main() -> int:
    parts = {part.__name__: part for part in (tests, attention, routing, scatter_mean, bert)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, action="append", help="can be repeated")
    chosen = parser.parse_args().only or parts
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as cache:  # empty, so that compiling is timed
        os.environ["ANYSHAPE_CACHE_DIR"] = cache
        run(parts[name] for name in chosen)
    print(f"Missed: {'; '.join(missed)}" if missed else "Every goal is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
