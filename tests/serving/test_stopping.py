"""Signals and `terminate` stop calls that would run for hours, and the model goes on working."""

import contextlib
import signal
import threading

import numpy as np
import pytest
from serving.models import LOOP, PAIRS, compiled, outer_feed, parse

import anyshape

ENDLESS = {"count": np.array(2**60), "x": np.zeros(3, np.float32)}


@contextlib.contextmanager
def signalled(number, handler):
    before = signal.signal(number, handler)
    timer = threading.Timer(0.15, signal.raise_signal, [number])
    timer.start()
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        timer.cancel()
        signal.signal(number, before)


def interrupt(call):
    with signalled(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        call()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_ctrl_c_stops_an_endless_loop(tmp_path, is_loaded):
    model = compiled(LOOP)
    if is_loaded:
        model.save(tmp_path / "m.anyshape")
        model = anyshape.load(tmp_path / "m.anyshape")
    for _ in range(2):
        interrupt(lambda: model(ENDLESS))
        assert model(3, [1.0])["y"].tolist() == [4]


@pytest.mark.parametrize("threads", [1, 3])
def test_ctrl_c_stops_one_long_kernel(threads):
    model, small = compiled(PAIRS, threads=threads), outer_feed(700)
    before, long = model(small), outer_feed(3_000_000)
    assert model.stats.kernels == 1
    interrupt(lambda: model(long))
    np.testing.assert_equal(model(small), before)


def test_an_interrupted_step_leaves_the_decoding_as_it_was():
    decoder = anyshape.Decoder(
        parse("""g (float[b, seq, 1] x, int64 count, float[b, past, 1] cache)
        => (float[b, total, 1] y, float[b, total, 1] present) {
        present = Concat<axis = 1>(cache, x)
        negated = Neg(present)
        y = Loop(count, , negated) <body = again (int64 i, bool on, float[b, ?, 1] s)
            => (bool on, float[b, ?, 1] t) { t = Neg(s) }> }""")
    )
    decoding = decoder.start()
    decoding.step([[[1.0]]], 0)
    interrupt(lambda: decoding.step([[[2.0]]], 2**60))
    assert decoding.step([[[3.0]]], 1)["y"].ravel().tolist() == [1, 3]


def test_a_handler_of_the_users_runs_during_the_call_and_decides():
    model, seen = compiled(LOOP), []

    def handler(*_):
        seen.append(model(2, [0.0])["y"].item())  # it may even call the model
        if len(seen) == 2:
            raise TimeoutError("enough")
        threading.Timer(0.05, signal.raise_signal, [signal.SIGTERM]).start()

    with signalled(signal.SIGTERM, handler), pytest.raises(TimeoutError, match="enough"):
        model(ENDLESS)
    assert seen == [2, 2]


def test_terminate_stops_a_call_in_another_thread():
    session, options = anyshape.InferenceSession(parse(LOOP)), anyshape.RunOptions()
    caught = []

    def serve():
        with pytest.raises(anyshape.InputError, match="terminate") as error:
            session.run(None, ENDLESS, options)
        caught.append(error)

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    thread.join(0.3)
    assert thread.is_alive()
    options.terminate = True
    thread.join(60)
    assert caught
    options.terminate = False
    assert session.run(None, {"count": 2, "x": [0.0]}, options)[0].tolist() == [2]
