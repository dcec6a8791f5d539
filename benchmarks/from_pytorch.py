#!/usr/bin/env python3
"""Compile models from their PyTorch modules, and time them against other ways to run them.

Usage: from_pytorch.py ZOO [NAME...]

ZOO is a folder written by make_zoo.py. bert, gpt2, vit, resnet50 and sage are each compiled with
live and with frozen weights, compared with the eager module on every feed, and timed against
anyshape's own ONNX path. `inductor` times MiniLM against torch.compile(dynamic=True), each started
in a fresh process with empty caches. `memory` measures what compiling BERT adds to a fresh process.
The sides take turns, every call has another shape than the one before, and a feed's time is its
median. Ends with status 1 if a result differs.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache
from transformers import AutoModelForImageClassification as AutoClassifier

import anyshape

Feed = dict[str, Any]
Times = dict[str, list[float]]
TOLERANCE = 1e-4  # relative L2 error


def sage() -> torch.nn.Module:
    from torch_geometric.nn import GraphSAGE

    return GraphSAGE(128, 256, num_layers=3, out_channels=40, aggr="mean")


# How to get each module, and the feed that is its example.
MODULES: dict[str, tuple[Callable[[], torch.nn.Module], str]] = {
    "bert": (lambda: AutoModel.from_pretrained("google-bert/bert-base-uncased"), "b1_s7"),
    "gpt2": (
        lambda: AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"),
        "chunk_b2_s13_p29",
    ),
    "vit": (lambda: AutoClassifier.from_pretrained("google/vit-base-patch16-224"), "b1_224x224"),
    "resnet50": (lambda: AutoClassifier.from_pretrained("microsoft/resnet-50"), "b1_224x224"),
    "sage": (sage, "n34_e157"),
}


def read_feeds(folder: Path) -> dict[str, Feed]:
    feeds = {path.stem: dict(np.load(path)) for path in sorted(folder.glob("feeds/*.npz"))}
    if folder.name == "vit":  # the zoo has only four
        feeds["b4_224x224"] = {name: x[:4] for name, x in feeds["b5_224x224"].items()}
    return feeds


def as_arguments(feed: Feed) -> Feed:
    """As a user of the module passes them: tensors, and a decoder's past as a cache."""
    arguments: Feed = {name: torch.from_numpy(array) for name, array in feed.items()}
    if past := [arguments.pop(name) for name in feed if name.startswith("past_key_values")]:
        arguments["cache"] = DynamicCache(zip(past[::2], past[1::2], strict=True))
    return arguments


def fresh(arguments: Feed) -> Feed:
    """A call extends its cache, so each gets its own. The tensors are shared."""
    if "cache" not in arguments:
        return arguments
    cache = copy.copy(arguments["cache"])
    cache.layers = list(map(copy.copy, cache.layers))
    return {**arguments, "cache": cache}


def tensors_of(result: Any) -> list[torch.Tensor]:
    if isinstance(result, DynamicCache):
        return [x for layer in result.layers for x in (layer.keys, layer.values)]
    if isinstance(result, Mapping):
        return [x for part in result.values() for x in tensors_of(part)]
    return [result]


def error_of(got: Any, wanted: Any) -> float:
    pairs = list(zip(tensors_of(got), tensors_of(wanted), strict=True))
    if any(x.shape != y.shape for x, y in pairs):
        return float("inf")
    return float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())


def one_turn(run: Callable[..., Any], feeds: Mapping[str, Feed], seconds: float) -> Times:
    times: Times = {label: [] for label in feeds}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for label, feed in feeds.items():
            arguments = fresh(feed)
            began = time.perf_counter()
            run(**arguments)
            times[label].append(time.perf_counter() - began)
    return times


def take_turns(sides: Mapping[str, Callable[[], Times]], turns: int) -> None:
    """Prints each feed's times, and the ratio of each side's to the next one's."""
    times: dict[str, Times] = {side: {} for side in sides}
    for _ in range(turns):
        for side, turn in sides.items():
            for label, samples in turn().items():
                times[side].setdefault(label, []).extend(samples)
            time.sleep(0.05)  # lets spinning workers fall asleep
    medians = {side: {k: statistics.median(v) for k, v in t.items()} for side, t in times.items()}
    print(f"  {'ms':24}" + "".join(f"{side:>10}" for side in sides))
    for label in next(iter(medians.values())):
        print(f"  {label:24}" + "".join(f"{1e3 * each[label]:10.2f}" for each in medians.values()))
    for first, second in itertools.pairwise(sides):
        ratios = [seconds / medians[second][label] for label, seconds in medians[first].items()]
        mean = statistics.geometric_mean(ratios)
        print(
            f"  {first} / {second}: {mean:.3f}, from {min(ratios):.2f} to {max(ratios):.2f}",
            flush=True,
        )


@torch.no_grad()
def against_onnx(folder: Path, turns: int) -> bool:
    load, example = MODULES[folder.name]
    module, feeds = load().eval(), read_feeds(folder)
    calls = {label: as_arguments(feed) for label, feed in feeds.items()}
    live, frozen = (anyshape.compile(module, calls[example], frozen=f) for f in (False, True))
    errors = [
        error_of(model(**fresh(call)), module(**fresh(call)))
        for call in calls.values()
        for model in (live, frozen)
    ]
    exported = anyshape.compile(folder / "model.onnx")
    print(
        f"{folder.name}: {len(calls)} shapes, error at most {np.max(errors):.1e}, "
        f"{live.stats.compilations} compilations, {live.stats.kernels} kernels "
        f"({frozen.stats.kernels} frozen, {exported.stats.kernels} from ONNX)"
    )
    sides = {
        "live": lambda: one_turn(live, calls, 0.5),
        "frozen": lambda: one_turn(frozen, calls, 0.5),
        "ONNX": lambda: one_turn(exported, feeds, 0.5),
    }
    take_turns(sides, turns)
    return bool(np.max(errors) <= TOLERANCE)


engine: tuple[Callable[..., Any], dict[str, Feed]]  # lives in an engine's process


@torch.no_grad()
def start(name: str, folder: Path, cache: str) -> tuple[float, float, float]:
    """The seconds until the first answer and until every feed has one, and the largest error."""
    global engine
    os.environ["ANYSHAPE_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    module = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    calls = {label: as_arguments(feed) for label, feed in read_feeds(folder).items()}
    calls = {"b3_s37": calls["b3_s37"], **calls}
    began = time.perf_counter()
    if name == "anyshape":
        model = anyshape.compile(module, calls["b3_s37"])
    else:
        model = torch.compile(module, dynamic=True)
    answers, seconds = [], []
    for call in calls.values():
        answers.append(model(**call))
        seconds.append(time.perf_counter() - began)
    engine = model, calls
    errors = [error_of(y, module(**call)) for y, call in zip(answers, calls.values(), strict=True)]
    return seconds[0], seconds[-1], float(np.max(errors))


@torch.no_grad()
def engine_turn() -> Times:
    return one_turn(*engine, 1.0)


def against_inductor(folder: Path, turns: int) -> bool:
    spawn, agrees = multiprocessing.get_context("spawn"), True
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, spawn) as theirs,
        ProcessPoolExecutor(1, spawn) as ours,
    ):
        pools = {"Inductor": theirs, "anyshape": ours}
        for name, pool in pools.items():
            first, every, error = pool.submit(start, name, folder, cache).result()
            print(
                f"minilm, {name}: first answer after {first:.1f} s, every feed after "
                f"{every:.1f} s, error at most {error:.1e}",
                flush=True,
            )
            agrees &= error <= TOLERANCE
        take_turns({k: lambda p=p: p.submit(engine_turn).result() for k, p in pools.items()}, turns)
    return agrees


@torch.no_grad()
def measure_memory(folder: Path) -> bool:
    """How far the peak of resident memory rises: for a first, tiny module, and then for BERT."""

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    module = MODULES["bert"][0]().eval()
    call = as_arguments(read_feeds(folder)["b1_s7"])
    weights = sum(p.nbytes for p in module.parameters() if p.sum().isfinite())  # it reads them in
    wanted, eager = module(**call), peak()
    anyshape.compile(torch.nn.Linear(8, 8), torch.ones(2, 8))
    loaded = peak()
    error = error_of(anyshape.compile(module, call)(**call), wanted)
    print(
        f"bert: {weights / 1e6:.0f} MB of weights; the compiler itself takes "
        f"{loaded - eager:.0f} MB, and compiling adds {peak() - loaded:.0f} MB",
        flush=True,
    )
    return error <= TOLERANCE


def run(name: str, zoo: Path, turns: int) -> bool:
    if name == "memory":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
            return fresh_process.submit(measure_memory, zoo / "bert").result()
    if name == "inductor":
        return against_inductor(zoo / "minilm", turns)
    return against_onnx(zoo / name, turns)


def main() -> int:
    names = ["memory", *MODULES, "inductor"]
    parser = argparse.ArgumentParser(description="Time models compiled from PyTorch modules.")
    parser.add_argument("zoo", type=Path)
    parser.add_argument("names", nargs="*", help=f"default: {' '.join(names)}")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in names]:
        parser.error(f"unknown models: {' '.join(unknown)}")
    passed = [run(name, args.zoo, args.turns) for name in args.names or names]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
