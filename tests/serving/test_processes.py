"""Threads, children and the end of the interpreter."""

import atexit
import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from serving.children import in_child
from serving.models import DECODER, LOOP, OUTER, PAIRS, compiled, outer_feed, parse
from systems import IS_WINDOWS, linux_only, posix_only

import anyshape


def every_way_in(folder):
    """Functions from a size to a result, one for each public way to run."""
    model = compiled(OUTER, threads=2)
    model.save(folder / "m.anyshape")
    loaded = anyshape.load(folder / "m.anyshape", threads=3)
    session, decoder = anyshape.InferenceSession(parse(PAIRS)), anyshape.Decoder(parse(DECODER))

    def decode(n):
        decoding, x = decoder.start(4), np.arange(4 * n, dtype=np.float32).reshape(1, n, 4)
        return [decoding.step(x)["y"] for _ in range(3)]

    return [
        lambda n: model(outer_feed(n)),
        lambda n: loaded(outer_feed(n)),
        lambda n: session.run(None, outer_feed(n)),
        decode,
        lambda n: anyshape.ops.gather(np.arange(n * 300.0).reshape(n, 300), np.arange(n)[::-1]),
    ]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_eight_threads_and_a_forked_child_give_the_one_thread_results(tmp_path):
    ways = every_way_in(tmp_path)
    jobs = [(way, n) for n in (1, 7, 90, 400) for way in ways]
    expected = [way(n) for way, n in jobs]

    def run_all():
        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(lambda job: job[0](job[1]), jobs * 8))
        np.testing.assert_equal(results, expected * 8)

    run_all()
    if not IS_WINDOWS:
        child = multiprocessing.get_context("fork").Process(target=run_all, daemon=True)
        child.start()
        child.join(120)
        assert child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@posix_only
def test_a_forked_child_draws_numbers_of_its_own():
    model = compiled("g (float[n] x) => (float[n] y) { y = RandomUniformLike(x) }")
    context, x = multiprocessing.get_context("fork"), np.zeros(9, np.float32)
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(model(x)["y"]), daemon=True)
    child.start()
    assert ours.poll(120) and (ours.recv() != model(x)["y"]).any()
    child.join()


def test_a_spawned_child_works(tmp_path):
    (model := compiled(OUTER)).save(tmp_path / "m.anyshape")
    script = f"__import__('anyshape').load({str(tmp_path / 'm.anyshape')!r})(feed)"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        loaded = child.submit(eval, script, {"feed": outer_feed(400)})
        gathered = child.submit(anyshape.ops.gather, [5, 6, 7], [2, 0])
        refused = child.submit(anyshape.ops.gather, [5, 6, 7], [3])
        np.testing.assert_equal(loaded.result(), model(outer_feed(400)))
        assert gathered.result().tolist() == [7, 5]
        assert isinstance(refused.exception(), anyshape.InputError)


def fork_among_busy_threads():
    """One thread compiles new programs of a model, imports included; another calls a model."""
    axes = "g (float[n, m] x, int64[k] axes) => (float[?, ?] y) { y = ReduceSum(x, axes) }"
    x, model, busy = np.ones((2, 3), np.float32), compiled(axes), compiled(OUTER, threads=2)
    stop, expected = threading.Event(), busy(outer_feed(300))

    def keep(action):
        while not stop.is_set():
            action()

    def compile_again():
        nonlocal model
        model = compiled(axes)
        model(x, [0])

    for action in (compile_again, lambda: busy(outer_feed(300))):
        threading.Thread(target=keep, args=[action]).start()
    try:
        for _ in range(4):
            time.sleep(0.03)
            if not (child := os.fork()):
                signal.alarm(100)
                is_right = model(x, [1])["y"].tolist() == [[3], [3]] and gc.isenabled()
                os._exit(not (is_right and (busy(outer_feed(300))["y"] == expected["y"]).all()))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()


@posix_only
def test_a_fork_while_other_threads_compile_and_call():
    in_child(fork_among_busy_threads)


def end_with_daemons_in_native_code():
    loop, outer = compiled(LOOP), compiled(OUTER, threads=2)
    session = anyshape.InferenceSession(parse(LOOP))
    endless = {"count": 2**60, "x": [0.0]}

    def call_for_ever():
        while True:
            outer(outer_feed(200))

    def compile_after_main():
        threading.main_thread().join()
        print(compiled(PAIRS)(outer_feed(1))["y"].item())

    for work in (
        call_for_ever,
        lambda: loop(endless),
        lambda: session.run(None, endless, anyshape.RunOptions()),
    ):
        threading.Thread(target=work, daemon=True).start()
    threading.Thread(target=compile_after_main).start()
    atexit.register(lambda: print(loop(2, [0.0])["y"].item()))


def test_the_interpreter_exits_cleanly():
    assert in_child(end_with_daemons_in_native_code).split() == ["0.0", "2.0"]


@linux_only
def test_idle_workers_sleep():
    compiled(OUTER, threads=3)(outer_feed(400))
    workers = [t.native_id for t in threading.enumerate() if t.name in ("anyshape-1", "anyshape-2")]
    assert workers

    def states():
        stats = (Path(f"/proc/self/task/{worker}/stat").read_text() for worker in workers)
        return {stat.rpartition(")")[2].split()[0] for stat in stats}

    assert any(time.sleep(0.05) or states() == {"S"} for _ in range(600))
