"""Memory is kept while large calls recur, and given back when they do not."""

import contextlib
import gc
import mmap
import sys
import time
import weakref

import numpy as np
import pytest
from serving.children import in_child
from serving.models import OUTER, compiled, outer_feed
from systems import linux_only

import anyshape
from anyshape.dims import expr
from anyshape.runtime import loader, memory, retention
from anyshape.runtime.system import available_memory, cgroups, cores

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


def test_calls_at_random_shapes_leave_nothing_behind(blocks):
    """A third of the calls are refused, and most results are too large to be copied out."""
    model = compiled(OUTER, threads=1, shapes={"a": ["1~160", 1]})

    def objects_after_calls():
        for n, m in np.random.default_rng(0).integers(1, 240, (600, 2)):
            with contextlib.suppress(anyshape.InputError):
                model(outer_feed(n, m))
        gc.collect()
        return sys.getallocatedblocks() - 2 * len(blocks)

    before = objects_after_calls()
    assert objects_after_calls() - before < 100
    assert blocks and alive(blocks) <= 9


VERSION_1 = {
    "memory/memory.limit_in_bytes": 300 << 20,
    "memory/memory.usage_in_bytes": 290 << 20,
    "cpu/cpu.cfs_quota_us": 250_000,
    "cpu/cpu.cfs_period_us": 100_000,
}
VERSION_2 = {"./memory.max": 300 << 20, "./memory.current": 290 << 20, "./cpu.max": "250 100"}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
@pytest.mark.parametrize("limited", ["", "slice", "slice/service"])
def test_the_limits_of_any_cgroup_around_the_process_hold(tmp_path, monkeypatch, files, limited):
    for name, contents in files.items():
        controller, file = name.split("/")
        (folder := tmp_path / controller / limited).mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(f"{contents}\n")
    lines = [f"{tree}:/slice/service\n" for tree in ("2:cpu,cpuacct", "1:memory", "0:")]
    (tmp_path / "membership").write_text("".join(lines))
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(available_memory, "_PROC", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.default_threads() == 3
    model = compiled(OUTER, threads=1)
    with pytest.raises(anyshape.InputError, match="more than can be allocated"):
        model(outer_feed(5000))
    with pytest.raises(anyshape.InputError, match="'a' must be copied"):
        model(np.broadcast_to(np.float32(1), (1 << 25, 1)), [[1.0]])
    assert model(outer_feed(1))["y"].tolist() == [[1]]


def load_between_distant_holes():
    def pages(count):
        return [mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) for _ in range(count)]

    text = "g (float[n, m] x) => (y) { t = Transpose(x) p = MatMul(x, t) y = Softmax(p) }"
    model = compiled(text)
    held = [pages(40_000), mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, prot=0), pages(2000)]
    for page in held[0][:200:2]:
        page.close()
    again = compiled(text)
    print(np.array_equal(model(np.eye(3, dtype="f4"))["y"], again(np.eye(3, dtype="f4"))["y"]))


@linux_only
def test_code_loads_where_the_free_addresses_lie_gigabytes_apart():
    assert in_child(load_between_distant_holes) == "True\n"
