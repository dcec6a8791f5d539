#!/usr/bin/env python3
"""Compare the first call at a shape with later calls at that shape, on random shapes.

Each engine has its own process, and first answers the model's stored feeds once, as in the race.
Then it gets its share of 200 new shapes, a few at a time, and runs through each few four times.
So the first call at a shape and its repeats all follow a call at another shape, and find the
processor's caches alike.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from race import Feed, open_model
from zoo_feeds import FeedMaker

TEXT = {"batch": (1, 4), "seq": (2, 200)}
DECODER = {"batch": (1, 2), "seq": (1, 100), "past": (0, 400)}
# whisper_encoder and vit have only a batch to vary, which gives too few shapes.
RANGES = {
    "bert": {"batch": (1, 3), "seq": (2, 128)},
    "glue": {"batch": (1, 16), "seq": (1, 1000), "kept": (0, 500)},
    "gpt2": DECODER,
    "minilm": TEXT,
    "minilm_int8": TEXT,
    "moe": TEXT,
    "resnet50": {"batch": (1, 2), "height": (33, 320), "width": (33, 320)},
    "sage": {"nodes": (10, 8000), "edges": (10, 20000)},
    "smollm": DECODER,
}
SHAPES, REPEATS, AT_A_TIME = 200, 3, 4


def random_sizes(name: str, count: int) -> list[dict[str, int]]:
    rng, found = np.random.default_rng(0), []
    while len(found) < count:
        sizes = {
            size: int(rng.integers(low, high + 1)) for size, (low, high) in RANGES[name].items()
        }
        if sizes not in found:
            found.append(sizes)
    return found


def first_over_repeated(engine: str, folder: Path, count: int) -> list[float]:
    run, make = open_model(engine, str(folder / "model.onnx")), FeedMaker(folder)
    for path in sorted(folder.glob("feeds/*.npz")):
        run(feed := dict(np.load(path)))

    def seconds(feed: Feed) -> float:
        fresh = {name: x.copy() for name, x in feed.items()}  # as warm each time
        began = time.perf_counter()
        run(fresh)
        return time.perf_counter() - began

    ratios, shapes = [], random_sizes(folder.name, count)
    for start in range(0, count, AT_A_TIME):
        feeds = [make(sizes) for sizes in shapes[start : start + AT_A_TIME]]
        run(feed)  # making feeds has emptied the caches
        first, *later = ([seconds(feed) for feed in feeds] for _ in range(1 + REPEATS))
        ratios += list(first / np.median(later, axis=0))
        feed = feeds[-1]
    return ratios


def summary(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} / {np.quantile(ratios, 0.9):.2f}".rjust(16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--engines", default="anyshape,onnxruntime,openvino")
    args = parser.parse_args()
    every: dict[str, list[float]] = {engine: [] for engine in args.engines.split(",")}
    print(f"{'median / 90th percentile':<26}" + "".join(f"{engine:>16}" for engine in every))
    for position, name in enumerate(RANGES):
        print(f"{name:<26}", end="")
        count = len(range(position, SHAPES, len(RANGES)))
        for engine, ratios in every.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                ratios += pool.submit(first_over_repeated, engine, args.zoo / name, count).result()
            print(summary(ratios[-count:]), end="", flush=True)
        print()
    print(f"{f'all {SHAPES} shapes':<26}" + "".join(map(summary, every.values())))


if __name__ == "__main__":
    main()
