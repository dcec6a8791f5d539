#!/usr/bin/env python3
"""Show how time and memory grow from each model's largest feed to one ten times as large.

Arithmetic is the kernels' own count of operations, which for attention grows with the square of
the length. Memory is the arena, which holds every intermediate tensor, plus the threads' scratch.
"""

from __future__ import annotations

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from zoo_feeds import FeedMaker

import anyshape
from anyshape.cli.profiling import ProfiledModel
from anyshape.host.program import Record
from anyshape.runtime.abi import Header

# The largest feed, and the sizes that grow. Positions limit the length of the others.
CASES = {
    "bert": ({"batch": 8, "seq": 64}, ["batch"]),
    "glue": ({"batch": 16, "seq": 1021, "kept": 515}, ["seq", "kept"]),
    "gpt2": ({"batch": 1, "seq": 257, "past": 0}, ["batch"]),
    "minilm": ({"batch": 16, "seq": 251}, ["batch"]),
    "minilm_int8": ({"batch": 16, "seq": 251}, ["batch"]),
    "moe": ({"batch": 8, "seq": 509}, ["seq"]),
    "resnet50": ({"batch": 8, "height": 224, "width": 224}, ["batch"]),
    "sage": ({"nodes": 19717, "edges": 88651}, ["nodes", "edges"]),
    "smollm": ({"batch": 1, "seq": 257, "past": 0}, ["seq"]),
    "vit": ({"batch": 5}, ["batch"]),
    "whisper_encoder": ({"batch": 3}, ["batch"]),
}


def measured(model: ProfiledModel, feed: dict) -> tuple[float, int, int]:
    """The seconds, operations and bytes of memory of a call."""
    probed, times = model.latest, []
    for _ in range(3):
        before = probed.executable.last_frame
        began = time.perf_counter()
        model(feed)
        times.append(time.perf_counter() - began)
    after = probed.executable.last_frame
    cells = [probe.cell + Record.OPERATIONS for probe in probed.probes]
    memory = model.stats.arena_bytes + after[Header.SCRATCH + 1]
    return min(times[1:]), sum(after[cell] - before[cell] for cell in cells), memory


def growth(folder: Path) -> list[float]:
    sizes, growing = CASES[folder.name]
    large = {name: size * (10 if name in growing else 1) for name, size in sizes.items()}
    model = ProfiledModel(anyshape.compile(folder / "model.onnx")._provider, None)
    feeds = list(map(FeedMaker(folder), (sizes, large)))
    small, big = (measured(model, feed) for feed in feeds)
    return [after / before for before, after in zip(small, big, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*", default=list(CASES))
    args = parser.parse_args()
    print(f"{'':<18}{'ten times the':<16}{'time':>12}{'arithmetic':>12}{'memory':>12}")
    for name in args.models:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            ratios = pool.submit(growth, args.zoo / name).result()
        cells = "".join(f"{ratio:>11.1f}x" for ratio in ratios)
        print(f"{name:<18}{', '.join(CASES[name][1]):<16}{cells}", flush=True)


if __name__ == "__main__":
    main()
