"""Times and errors, measured the same way by every command."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from anyshape.cli.composites import as_arrays
from anyshape.cli.feeds import Feed
from anyshape.errors import printable
from anyshape.graph import Array

if TYPE_CHECKING:
    from anyshape.api import Model
    from anyshape.frontends.onnx import OnnxSource

_FEWEST_CALLS = 3


def compile_timed(
    source: Any, target: str, threads: int | None, precision: str = "full"
) -> tuple[Model, float]:
    """The model takes and gives arrays by name, even if it is an exported program."""
    from anyshape.api.entry import compile_flat
    from anyshape.compiler import Options

    began = time.perf_counter()
    model = compile_flat(source, target, threads, Options.of(None, False, precision=precision))
    return model, time.perf_counter() - began


def compilation_report(model: Model, seconds: float) -> dict[str, Any]:
    stats = model.stats
    return {
        "compile_seconds": seconds,
        "compilations": stats.compilations,
        "origin": stats.origin,
        "kernels": stats.kernels,
        "fallbacks": list(stats.fallbacks),
    }


def compilation_summary(model: Model, seconds: float) -> str:
    stats = model.stats
    times = "once" if stats.compilations == 1 else f"{stats.compilations} times"
    fallbacks = f"; Python runs {printable(', '.join(stats.fallbacks))}" if stats.fallbacks else ""
    how = {"loaded": "Loaded", "cached": f"Compiled {times}, from the cache,"}
    start = how.get(stats.origin, f"Compiled {times},")
    return f"{start} in {seconds:.2f} s. Kernels: {stats.kernels}{fallbacks}."


def milliseconds_of_calls(call: Callable[[], object], seconds: float) -> list[float]:
    """Calls for about `seconds`, after one call that warms the caches."""
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or len(times) < _FEWEST_CALLS:
        call()
        times.append(1e3 * (time.perf_counter() - began))
    return times


def interpreted(source: OnnxSource, feed: Feed) -> Feed:
    """The outputs by the NumPy interpreter, for a feed that the compiled model has accepted."""
    from anyshape.frontends.source import NeedsValuesError
    from anyshape.primitives import BrokenAssumptionError, interpret

    pinned: Feed = {}
    general, ones = False, set[str]()
    while True:
        try:
            module = source.to_module(
                general=general, overridden=feed.keys(), pinned=pinned, ones=ones
            )
            inputs = zip(module.input_names, module.input_types, strict=True)
            outputs = interpret(module, [np.asarray(feed[name], x.dtype) for name, x in inputs])
            return dict(zip(module.output_names, outputs, strict=True))
        except NeedsValuesError as error:
            if pinned.keys() >= set(error.names):
                raise
            pinned.update((name, feed[name]) for name in error.names)
        except BrokenAssumptionError as error:
            if error.choice:
                ones ^= {error.choice}
            elif general:
                raise
            else:
                general, ones = True, set()


def output_errors(got: Feed, want: Feed) -> dict[str, float]:
    """The relative error of each output in `want`. That of a sequence or a map is its worst."""
    errors = {}
    for name in want:
        ours, theirs = (as_arrays({name: side[name]}) for side in (got, want))
        errors[name] = math.inf
        if ours.keys() == theirs.keys():
            errors[name] = max((relative_error(ours[k], y) for k, y in theirs.items()), default=0)
    return errors


def relative_error(got: Array, want: Array) -> float:
    """The L2 norm of the difference over that of `want`. NaN and infinities must be equal."""
    if want.dtype.kind == "U":
        return 0 if np.array_equal(got, want) else math.inf
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return math.inf
    if got.dtype.kind in "biu" and (got != want).any():
        return math.inf
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    distance, norm = (float(np.linalg.norm(x)) for x in (got[finite] - want[finite], want[finite]))
    return distance / norm if norm else distance
