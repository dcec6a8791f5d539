#!/usr/bin/env python3
"""Show how a call's time falls with the number of threads, beside onnxruntime's.

A case is MODEL/FEED in a folder written by make_zoo.py. The engines take turns, and a time is the
median of a turn's calls.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import anyshape

CASES = [
    "bert/b1_s7",
    "bert/b1_s128",
    "bert/b8_s64",
    "minilm/b1_s128",
    "gpt2/decode_b1_s1_p511",
    "resnet50/b1_224x224",
    "resnet50/b8_224x224",
]
TURN_SECONDS, FEWEST_CALLS = 0.15, 3


def open_session(engine: Any, model: Path, threads: int) -> Any:
    options = engine.SessionOptions()
    options.intra_op_num_threads = threads
    return engine.InferenceSession(str(model), options)


def milliseconds(session: Any, feed: dict[str, np.ndarray]) -> float:
    session.run(None, feed)
    times: list[float] = []
    while sum(times) < TURN_SECONDS or len(times) < FEWEST_CALLS:
        began = time.perf_counter()
        session.run(None, feed)
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times)


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    powers = sorted({cores, *(2**n for n in range(cores.bit_length()))})
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int, nargs="+", default=powers)
    args = parser.parse_args()
    print(f"| anyshape / onnxruntime (ms) | {' | '.join(map(str, args.threads))} |")
    for name in dict.fromkeys(case.split("/")[0] for case in args.cases):
        folder = args.zoo / name
        labels = [case.split("/")[1] for case in args.cases if case.startswith(f"{name}/")]
        feeds = {label: dict(np.load(folder / "feeds" / f"{label}.npz")) for label in labels}
        rows: dict[str, list[str]] = {label: [] for label in labels}
        for threads in args.threads:
            times = []
            for engine in (anyshape, onnxruntime):
                session = open_session(engine, folder / "model.onnx", threads)
                times.append([milliseconds(session, feed) for feed in feeds.values()])
                del session  # its workers would go on spinning
            for label, ours, theirs in zip(labels, *times, strict=True):
                rows[label].append(f"{ours:.3g} / {theirs:.3g}")
        for label, cells in rows.items():
            print(f"| {name} {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
