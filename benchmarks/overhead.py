#!/usr/bin/env python3
"""Measure the fixed costs: what a call costs besides its kernels, and a cold compilation.

The call is to a model of one Relu on four numbers. Each compilation runs in a new process with
an empty cache, and is timed from the model's path to a model that is ready to run.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx.parser

import anyshape

ONE_NODE = """
<ir_version: 8, opset_import: ["" : 17]>
one_node (float[n] x) => (float[n] y) { y = Relu(x) }
"""
CALLS, BATCHES = 10_000, 15


def microseconds(call: Callable[[], object]) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, number=CALLS, repeat=BATCHES)) / CALLS


def report_calls(engines: list[str]) -> None:
    source = onnx.parser.parse_model(ONE_NODE).SerializeToString()
    x = np.ones(4, np.float32)
    model = anyshape.compile(source)
    calls = {"anyshape model(x=x)": lambda: model(x=x)}
    for engine in engines:
        session = importlib.import_module(engine).InferenceSession(source)
        calls[f"{engine} session.run"] = lambda run=session.run: run(None, {"x": x})
    for label, call in calls.items():
        print(f"{label:<28}{microseconds(call):>8.2f} us per call")


def compile_cold(path: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYSHAPE_CACHE_DIR"] = cache
        began = time.perf_counter()
        model = anyshape.compile(path)
        return time.perf_counter() - began, model.stats.kernels


def report_compilation(path: Path, repeats: int) -> None:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        seconds, kernels = zip(*pool.map(compile_cold, [path] * repeats), strict=True)
    print(
        f"{path}: cold compile {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f}), {kernels[0]} kernels"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="ONNX files to compile")
    parser.add_argument("--engines", default="anyshape,onnxruntime")
    parser.add_argument("--repeats", type=int, default=3, help="compilations of each model")
    args = parser.parse_args()
    report_calls(args.engines.split(","))
    for path in args.models:
        report_compilation(path, args.repeats)


if __name__ == "__main__":
    main()
