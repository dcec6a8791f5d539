#!/usr/bin/env python3
"""Time one decoding step, with the cache as inputs and outputs and with `anyshape.Decoder`.

The yardstick is the time that all cores need to read as many bytes as the model's files hold.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from race import THREADS, open_model
from zoo_feeds import FeedMaker

import anyshape
from anyshape.backends.cpu.limits import measure_limits
from anyshape.target import host_target


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    time.sleep(0.2)  # lets spinning workers fall asleep
    return 1e3 * statistics.median(times)


def step_again(decoding: anyshape.Decoding, past: int) -> None:
    decoding.step([[7]], last=1)
    decoding.rewind(past)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a decoder of the zoo")
    parser.add_argument("--past", default="7,511,4000")
    parser.add_argument("--engines", default="anyshape,onnxruntime,openvino")
    args = parser.parse_args()
    path, make = args.folder / "model.onnx", FeedMaker(args.folder)
    runs = {engine: open_model(engine, str(path)) for engine in args.engines.split(",")}
    decoder = anyshape.Decoder(path)
    print(f"{'past':<8}{'Decoder':>14}" + "".join(f"{engine:>14}" for engine in runs))
    for past in map(int, args.past.split(",")):
        decoding, feed = decoder.start(), make({"batch": 1, "seq": 1, "past": past})
        decoding.step(np.full((1, past), 7), last=0)
        calls = [functools.partial(step_again, decoding, past)]
        calls += [functools.partial(run, feed) for run in runs.values()]
        print(f"{past:<8}" + "".join(f"{milliseconds(call):>14.1f}" for call in calls), flush=True)
    size = sum(file.stat().st_size for file in args.folder.glob("model.onnx*"))
    rate = measure_limits(host_target(), THREADS).gigabytes_per_second * 1e9
    print(f"reading {size / 1e6:.0f} MB once, at {rate / 1e9:.0f} GB/s: {1e3 * size / rate:.1f} ms")


if __name__ == "__main__":
    main()
