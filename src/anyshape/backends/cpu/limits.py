"""Measures what this machine can do at best: multiply-adds in registers, and reading memory."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from anyshape.backends.native.assembler import assemble
from anyshape.backends.native.llvm import F32, I64, PTR, VOID, Module
from anyshape.runtime.loader import Library
from anyshape.runtime.memory import allocate
from anyshape.target import Target

_CHAINS = 12  # enough independent sums to keep every unit busy
_ROUNDS = 4_000_000
_BYTES = 512 << 20  # more than any cache
_TRIES = 5


class Limits(NamedTuple):
    gflops: float  # in float32
    gigabytes_per_second: float


def measure_limits(target: Target, threads: int) -> Limits:
    library, block = Library(assemble(_probes(target), target)), allocate(_BYTES)
    block.array[:] = 0
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    multiply, read = (prototype(library.address(name)) for name in ("multiply", "read"))
    share = _BYTES // threads // 4096 * 4096

    def best(run: Callable[[int], None]) -> float:
        times = []
        with ThreadPoolExecutor(threads) as pool:
            for _ in range(_TRIES):
                began = time.perf_counter()
                list(pool.map(run, range(block.address, block.address + threads * share, share)))
                times.append(time.perf_counter() - began)
        return min(times)

    operations = 2 * _ROUNDS * _CHAINS * target.lanes(4) * threads
    return Limits(
        operations / best(lambda start: multiply(start, _ROUNDS)) / 1e9,
        share * threads / best(lambda start: read(start, share // 4)) / 1e9,
    )


def _probes(target: Target) -> str:
    module, lanes = Module(target.features), target.lanes(4)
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
