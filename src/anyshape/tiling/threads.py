"""The cost model of threading: how many threads a kernel's work is worth. Sizes may be symbolic."""

from __future__ import annotations

from anyshape.dims import Size, floordiv, maximum, minimum

# Waking a thread costs about as much as this many vector instructions.
_WORK_PER_THREAD = 12_000
TASKS_PER_THREAD = 4  # so that a thread that ends early finds some to steal


def useful_threads(work: Size, threads: Size) -> Size:
    return maximum(minimum(floordiv(work, _WORK_PER_THREAD), threads), 1)
