#!/usr/bin/env python3
"""Time a new process from its first import to its first answer, on a zoo from make_zoo.py.

NumPy and the feed are loaded before the clock starts. Every file is in the page cache. The ways
to start take turns, and each figure is a median.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROCESS = """
import json, os, sys, time, numpy
feed = dict(numpy.load(sys.argv[2]))
began = time.perf_counter()
import {engine} as engine
options = engine.SessionOptions()
options.intra_op_num_threads = len(os.sched_getaffinity(0))
engine.InferenceSession(sys.argv[1], options).run(None, feed)
print(json.dumps([time.perf_counter() - began, sorted({{"onnx", "torch"}} & set(sys.modules))]))
"""


def start(engine: str, model: Path, feed: Path, **variables: str) -> tuple[float, list[str]]:
    command = [sys.executable, "-c", PROCESS.format(engine=engine), model, feed]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def measure(folder: Path, scratch: Path, turns: int) -> None:
    model, saved = folder / "model.onnx", scratch / "model.anyshape"
    feed = min(folder.glob("feeds/*.npz"), key=lambda path: path.stat().st_size)
    compiling = [sys.executable, "-m", "anyshape.cli", "compile", model, "-o", saved]
    subprocess.check_output(compiling, env=os.environ | {"ANYSHAPE_CACHE_MB": "0"})
    runs: dict[str, list[tuple[float, list[str]]]] = {}
    for turn in range(turns):
        cache = str(scratch / f"cache{turn}")
        ways = {
            "no cache": start("anyshape", model, feed, ANYSHAPE_CACHE_MB="0"),
            "empty cache": start("anyshape", model, feed, ANYSHAPE_CACHE_DIR=cache),
            "warm cache": start("anyshape", model, feed, ANYSHAPE_CACHE_DIR=cache),
            "saved": start("anyshape", saved, feed, ANYSHAPE_CACHE_MB="0"),
            "onnxruntime": start("onnxruntime", model, feed),
        }
        for way, run in ways.items():
            runs.setdefault(way, []).append(run)
    print(f"{folder.name}, feed {feed.stem}")
    for way, results in runs.items():
        seconds = statistics.median(seconds for seconds, _ in results)
        print(f"  {way:<12}{seconds:>7.2f} s   {' '.join(results[0][1])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            measure(args.zoo / name, Path(scratch), args.turns)


if __name__ == "__main__":
    main()
