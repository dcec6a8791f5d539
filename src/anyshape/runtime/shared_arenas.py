"""Arenas that programs pass on to each other, as the graphs of a training step take turns.

Each would otherwise keep its own, and the peak would be their sum.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from anyshape.runtime.memory import Block

is_on = ContextVar("shares_arenas", default=False)
spare: list[Block] = []


@contextlib.contextmanager
def sharing_arenas() -> Iterator[None]:
    token = is_on.set(True)
    try:
        yield
    finally:
        is_on.reset(token)


def take(size: int) -> Block | None:
    """Returns the smallest spare block that fits. If none does, all go, to make room for a new."""
    blocks: list[Block] = []
    with contextlib.suppress(IndexError):  # other threads may take some meanwhile
        while is_on.get():
            blocks.append(spare.pop())
    blocks.sort(key=lambda block: block.array.size)
    for place, block in enumerate(blocks):
        if block.array.size >= size:
            spare.extend(blocks[:place] + blocks[place + 1 :])
            return block
    return None
