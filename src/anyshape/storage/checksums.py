"""Checksums of weights, at the speed of memory. They find accidents, not forgeries."""

from __future__ import annotations

import mmap

import xxhash

from anyshape.runtime.system.background import BackgroundWork
from anyshape.runtime.system.pages import drop_pages

# Part of the saved format.
CHUNK_BYTES = 16 << 20


def checksum(data: bytes | mmap.mmap | memoryview, skip: int = 0, threads: int = 1) -> bytes:
    """XXH3-128 over the XXH3-128 of each chunk. The first `skip` bytes of chunk 0 are left out."""
    starts = range(0, len(data), CHUNK_BYTES)
    digests = [b""] * len(starts)
    unclaimed = iter(enumerate(starts))

    def work() -> None:
        for number, start in unclaimed:
            state = xxhash.xxh3_128()
            state.update(memoryview(data)[max(start, skip) : start + CHUNK_BYTES])  # frees the GIL
            digests[number] = state.digest()
            if isinstance(data, mmap.mmap):
                drop_pages(data, start, CHUNK_BYTES)

    with BackgroundWork(threads) as helpers:
        shares = [helpers.submit(work) for _ in range(min(threads, len(starts)) - 1)]
        work()
        for share in shares:
            share.result()
    return xxhash.xxh3_128_digest(b"".join(digests))
