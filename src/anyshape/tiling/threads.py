"""The cost model of threading: how many threads a kernel's work is worth. Sizes may be symbolic."""

from __future__ import annotations

from anyshape.dims import Size, Symbol, floordiv, maximum, minimum
from anyshape.runtime.abi import MOST_THREADS

# The thread count of a call is a size like any other. The space keeps it apart from a model's own.
THREADS = Symbol.named("thread count", 1, MOST_THREADS)

# Waking a thread costs about as much as this many vector instructions.
_WORK_PER_THREAD = 12_000
TASKS_PER_THREAD = 4  # so that a thread that ends early finds some to steal


def useful_threads(work: Size, threads: Size) -> Size:
    return maximum(minimum(floordiv(work, _WORK_PER_THREAD), threads), 1)
