#!/usr/bin/env python3
"""Time engines side by side on a folder written by make_zoo.py or make_wild.py.

Each engine has its own process, one session for a model, all cores and full float32
precision. The engines take turns. A turn cycles through the model's feeds, so every call has
another shape than the one before. A feed's time is its median over all turns; a model's ratio
is the geometric mean over its feeds of (the faster peer's time / the first engine's time).
Results are compared with onnxruntime's, and a wrong result or an error gives ratio 0.

An engine may have a precision after a colon. `anyshape:int8` is our option, `onnxruntime:int8` runs
what its dynamic quantizer makes of the matmuls, and `openvino:default` is left to choose bfloat16.
A peer with a precision is timed however large its error is.
"""

from __future__ import annotations

import argparse
import importlib
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]
THREADS = len(os.sched_getaffinity(0))
REFERENCE = "onnxruntime"
# Relative L2 error of each output. Rounding alone puts the peers 0.13 apart on a quantised model.
TOLERANCES = {"": 1e-4, "half": 3e-3, "int8": 0.06, "int4": 0.5}
LOOSER_MODELS = {"_int8": 0.2, "_qdq": 0.2, "piper": 1e-3}

run: Callable[[Feed], list[np.ndarray]]  # these two live in an engine's process
feeds: dict[str, Feed]


def open_model(engine: str, model: str) -> Callable[[Feed], list[np.ndarray]]:
    engine, _, precision = engine.partition(":")
    module = importlib.import_module(engine)
    if engine == "openvino":
        config = {"INFERENCE_NUM_THREADS": THREADS}
        config |= {} if precision else {"INFERENCE_PRECISION_HINT": "f32"}
        request = module.Core().compile_model(model, "CPU", config).create_infer_request()
        return lambda feed: list(request.infer(feed, share_inputs=True).to_tuple())
    options = module.SessionOptions()
    options.intra_op_num_threads = THREADS
    if precision and engine == "anyshape":
        options.precision = precision
    elif precision:
        quantized = Path(os.environ["ANYSHAPE_CACHE_DIR"], "int8.onnx")
        quantize = importlib.import_module("onnxruntime.quantization").quantize_dynamic
        quantize(model, quantized, op_types_to_quantize=["MatMul"], per_channel=True)
        model = str(quantized)
    session = module.InferenceSession(model, options)
    return lambda feed: session.run(None, feed)


def start(engine: str, folder: Path) -> tuple[float, dict[str, list[np.ndarray]]]:
    """Return the seconds to import, load and answer each feed once, and the answers."""
    global run, feeds
    feeds = {path.stem: dict(np.load(path)) for path in sorted(folder.glob("feeds/*.npz"))}
    began = time.perf_counter()
    run = open_model(engine, str(folder / "model.onnx"))
    answers = {label: run(feed) for label, feed in feeds.items()}
    seconds = time.perf_counter() - began
    if "int8" in folder.name:  # at padded positions, quantised engines differ by up to 30%
        answers = {k: [y[feeds[k]["attention_mask"] == 1] for y in answers[k]] for k in feeds}
    return seconds, answers


def turn(seconds: float) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {label: [] for label in feeds}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for label, feed in feeds.items():
            began = time.perf_counter()
            run(feed)
            times[label].append(time.perf_counter() - began)
    time.sleep(0.2)  # lets spinning workers fall asleep before the next engine's turn
    return times


def peak_megabytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def relative_errors(got: list[np.ndarray], want: list[np.ndarray]) -> list[float]:
    if [y.shape for y in got] != [y.shape for y in want]:
        return [math.inf]
    pairs = ((g.astype(float), w.astype(float)) for g, w in zip(got, want, strict=True))
    return [np.linalg.norm(g - w) / (np.linalg.norm(w) or 1) for g, w in pairs]


def tolerance_of(engine: str, model: str) -> float:
    name, _, precision = engine.partition(":")
    if precision and name != "anyshape":
        return math.inf
    looser = (limit for end, limit in LOOSER_MODELS.items() if model.endswith(end))
    return max(TOLERANCES[precision], next(looser, 0))


def race(folder: Path, engines: list[str], turns: int) -> float:
    """Print one model's table and return its ratio."""
    spawn = multiprocessing.get_context("spawn")
    pools = {engine: ProcessPoolExecutor(1, spawn) for engine in engines}
    startup, answers = {}, {}
    for engine, pool in pools.items():
        try:
            startup[engine], answers[engine] = pool.submit(start, engine, folder).result()
        except Exception as error:
            print(f"{folder.name}: {engine} failed: {' '.join(repr(error).split())[:300]}")
    want = answers[REFERENCE]
    times: dict[str, dict[str, list[float]]] = {}
    errors = {}
    for engine, got in answers.items():
        errors[engine] = np.max([e for k in want for e in relative_errors(got[k], want[k])])
        if errors[engine] <= tolerance_of(engine, folder.name):
            times[engine] = {label: [] for label in want}
        else:
            print(f"{folder.name}: {engine} differs from {REFERENCE} by {errors[engine]:.1e}")
    for _ in range(turns):
        for engine in times:
            for label, seconds in pools[engine].submit(turn, 0.5).result().items():
                times[engine][label] += seconds
    ms = {e: {label: 1e3 * statistics.median(t) for label, t in times[e].items()} for e in times}
    print(f"{folder.name:<28}" + "".join(f"{engine:>18}" for engine in ms))
    for label in want:
        print(f"  {label + ' (ms)':<26}" + "".join(f"{ms[e][label]:>18.3f}" for e in ms))
    print(f"  {'start + each feed once (s)':<26}" + "".join(f"{startup[e]:>18.1f}" for e in ms))
    print(f"  {'worst error':<26}" + "".join(f"{errors[e]:>18.1e}" for e in ms))
    peaks = [pools[engine].submit(peak_megabytes).result() for engine in ms]
    print(f"  {'peak memory (MB)':<26}" + "".join(f"{peak:>18}" for peak in peaks))
    for pool in pools.values():
        pool.shutdown()
    ours = ms.pop(engines[0], None)
    if ours is None or not ms:
        return 0.0
    ratios = [min(peer[label] for peer in ms.values()) / ours[label] for label in want]
    ratio = statistics.geometric_mean(ratios)
    print(f"  ratio {ratio:.2f}, worst feed {min(ratios):.2f}", flush=True)
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*", help="default: all")
    parser.add_argument("--engines", default="anyshape,onnxruntime,openvino")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--at-least", type=float, default=0.0, help="geometric mean to reach")
    parser.add_argument("--each-at-least", type=float, default=0.0, help="for every model")
    args = parser.parse_args()
    engines = args.engines.split(",")
    if REFERENCE not in engines:
        parser.error(f"--engines must include {REFERENCE}")
    names = args.models or sorted(path.parent.name for path in args.zoo.glob("*/model.onnx"))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYSHAPE_CACHE_DIR"] = cache  # start-up is measured cold
        ratios = {name: race(args.zoo / name, engines, args.turns) for name in names}
    mean = math.prod(ratios.values()) ** (1 / len(ratios))
    listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    print(f"{engines[0]} against the faster peer: {mean:.2f}x ({listed})")
    return 0 if mean > args.at_least and min(ratios.values()) >= args.each_at_least else 1


if __name__ == "__main__":
    sys.exit(main())
