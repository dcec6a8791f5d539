"""Measures this machine's roofline: its peak multiply-add rate and its memory bandwidth."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from anyshape.backends.llvm.assembler import assemble
from anyshape.backends.llvm.ir import F32, I64, PTR, VOID, Module
from anyshape.runtime.loader import Library
from anyshape.runtime.memory import allocate
from anyshape.target import TargetMachine

_CHAINS = 12  # enough independent sums to keep every unit busy
_ROUNDS = 400_000  # about a millisecond
_BYTES = 512 << 20  # more than any cache
_BYTES_PER_CALL = 16 << 20
_SECONDS, _WINDOW_SECONDS = 1.0, 0.05


class Limits(NamedTuple):
    gflops: float  # in float32
    gigabytes_per_second: float


def measure_limits(target: TargetMachine, threads: int) -> Limits:
    library, block = Library(assemble(_probes(target), target)), allocate(_BYTES)
    block.array[:] = 0
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    multiply, read = (prototype(library.address(name)) for name in ("multiply", "read"))
    share = _BYTES // threads // 4096 * 4096

    piece = min(share, _BYTES_PER_CALL)

    def read_on(thread: int, call: int) -> None:
        read(block.address + thread * share + call % (share // piece) * piece, piece // 4)

    rounds = _best_rate(
        threads, lambda thread, _: multiply(block.address + thread * share, _ROUNDS)
    )
    operations = 2 * _ROUNDS * _CHAINS * target.lanes(4)
    return Limits(rounds * operations / 1e9, _best_rate(threads, read_on) * piece / 1e9)


def _best_rate(threads: int, work: Callable[[int, int], None]) -> float:
    """Returns the calls a second that all threads reach together, in their best short stretch.

    A new thread may share a core with another for a while, and other programs come and go.
    """
    end = time.perf_counter() + _SECONDS

    def moments(thread: int) -> list[float]:
        times = [time.perf_counter()]
        while times[-1] < end:
            work(thread, len(times))
            times.append(time.perf_counter())
        return times

    starts = end - _SECONDS + np.arange(0, _SECONDS - _WINDOW_SECONDS, _WINDOW_SECONDS / 4)
    with ThreadPoolExecutor(threads) as pool:
        calls = sum(
            np.diff(np.interp([starts, starts + _WINDOW_SECONDS], times, range(len(times))), axis=0)
            for times in pool.map(moments, range(threads))
        )
    return float(np.max(calls)) / _WINDOW_SECONDS


def _probes(target: TargetMachine) -> str:
    module, lanes = Module(target), target.lanes(4)
    for name in ("multiply", "read"):
        fn = module.function(name, VOID, [PTR, I64], exported=True)
        (memory, count), vector = fn.parameters, F32.times(lanes)
        places = [
            fn.at(memory, n * lanes, F32) for n in range(_CHAINS if name == "multiply" else 4)
        ]
        sums, factor = (
            [fn.variable(fn.load(place, vector)) for place in places],
            fn.load(memory, vector),
        )
        with fn.loop(0, count, 1 if name == "multiply" else 4 * lanes) as i:
            for total, place in zip(sums, places, strict=True):
                other = factor if name == "multiply" else fn.load(fn.at(place, i, F32), vector)
                total.set(fn.multiply_add(total.get(), factor, other))
        for total, place in zip(sums, places, strict=True):
            fn.store(place, total.get())
    return str(module)
