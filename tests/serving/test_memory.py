"""Memory is kept while large calls recur, and given back when they do not."""

import gc
import time
import weakref

import numpy as np
import pytest
from serving.models import OUTER, compiled, outer_feed

import anyshape
from anyshape.dims import expr
from anyshape.runtime import headroom, loader, memory, retention

LARGE = 600


@pytest.fixture
def blocks(monkeypatch):
    """A weak reference to each block of over 100 kB."""
    made, allocate = [], memory.allocate

    def watched(size):
        block = allocate(size)
        if size > 100_000:
            made.append(weakref.ref(block.array))
        return block

    monkeypatch.setattr(memory, "allocate", watched)
    monkeypatch.setattr(retention, "ALWAYS_KEPT_BYTES", 200_000)
    monkeypatch.setattr(retention, "_FIRST_SECONDS", 3600)
    return made


def alive(blocks):
    return sum(block() is not None for block in blocks)


def test_one_large_call_is_forgotten_at_the_next_small_one(blocks):
    model = compiled(OUTER, threads=1)
    for _ in range(3):
        model(outer_feed(3))
    kept = model(outer_feed(LARGE))["y"]
    copy, most = kept.copy(), model.stats.arena_bytes
    assert alive(blocks) >= 2
    model(outer_feed(3))
    assert alive(blocks) == 1
    np.testing.assert_array_equal(kept, copy)
    del kept
    assert (alive(blocks), model.stats.arena_bytes) == (0, most)


def test_an_idle_model_gives_its_memory_back(blocks, monkeypatch):
    monkeypatch.setattr(retention, "_FIRST_SECONDS", 0.05)
    model = compiled(OUTER, threads=1)
    model(outer_feed(LARGE))
    assert blocks
    assert any(time.sleep(0.05) or not alive(blocks) for _ in range(600))


@pytest.mark.parametrize("sizes", [(LARGE, 3), (3, 20, 200, LARGE), (LARGE, 3, 200, *[3] * 40)])
def test_alternating_shapes_stop_allocating(blocks, sizes):
    model, counts = compiled(OUTER, threads=1), []
    for _ in range(8):
        for n in sizes:
            model(outer_feed(n))
        counts.append(len(blocks))
    assert counts[2] == counts[-1] > 0
    for _ in range(3 * len(sizes)):
        model(outer_feed(3))
    assert not alive(blocks)


def test_a_dropped_model_leaves_no_code_memory_or_symbols(blocks, monkeypatch):
    def interned():
        while gc.collect():
            pass
        return len(expr._interned)

    unloaded, unload = [], loader._unload
    compiled(OUTER, threads=1)
    before = interned()
    monkeypatch.setattr(loader, "_unload", lambda *given: unloaded.append(unload(*given)))
    model = compiled(OUTER, threads=1, shapes={"a": ["rows_of_its_own", 1]})
    model(outer_feed(LARGE))
    del model
    assert (len(unloaded), alive(blocks)) == (1, 0)
    assert interned() <= before


def test_what_a_container_cannot_back_is_refused(tmp_path, monkeypatch):
    files = {"memory.max": 300 << 20, "memory.current": 290 << 20, "memory.stat": "file 1000"}
    for name, contents in files.items():
        (tmp_path / name).write_text(f"{contents}\n")
    monkeypatch.setattr(headroom, "_CGROUP", tmp_path)
    monkeypatch.setattr(headroom, "_PROC", tmp_path)
    model = compiled(OUTER)
    with pytest.raises(anyshape.InputError, match="more than can be allocated"):
        model(outer_feed(5000))
    with pytest.raises(anyshape.InputError, match="'a' must be copied"):
        model(np.broadcast_to(np.float32(1), (1 << 25, 1)), [[1.0]])
    assert model(outer_feed(1))["y"].tolist() == [[1]]
