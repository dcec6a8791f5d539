"""What a caller may rely on: any array goes in, results stay, and threads and forks are safe."""

import gc
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest
from systems import posix_only

import anyshape

MODEL = """
<ir_version: 9, opset_import: ["" : 20]>
mix (float[n, width] x, int64[picks] rows) => (float[picks, n] y, float[n, width] same)
{
    picked = Gather(x, rows)
    flipped = Transpose(x)
    scores = MatMul(picked, flipped)
    y = Softmax(scores)
    same = Identity(x)
}
"""
LARGE = 400  # rows that make a call use the thread pool


def compiled(**options):
    return anyshape.compile(onnx.parser.parse_model(MODEL), **options)


@pytest.fixture(scope="module")
def model():
    return compiled(threads=2)


def arrays(n, seed=0):
    generator = np.random.default_rng(seed)
    return generator.normal(0, 0.2, (n, 70)).astype(np.float32), generator.integers(n, size=n + 1)


def assert_right(outputs, x, rows):
    powers = np.exp(x[rows].astype(float) @ x.T.astype(float))
    np.testing.assert_allclose(outputs["y"], powers / powers.sum(1, keepdims=True), rtol=1e-4)
    np.testing.assert_array_equal(outputs["same"], x)


def test_inputs_go_by_name_by_position_or_as_one_dict(model):
    x, rows = arrays(5)
    for outputs in (model(x=x, rows=rows), model(x, rows), model({"rows": rows, "x": x})):
        assert list(outputs) == ["y", "same"]
        assert_right(outputs, x, rows)


def test_a_model_describes_itself(model):
    described = [(each.name, each.dtype, list(each.shape)) for each in model.inputs + model.outputs]
    assert described == [
        ("x", np.float32, ["n", "width"]),
        ("rows", np.int64, ["picks"]),
        ("y", np.float32, ["picks", "n"]),
        ("same", np.float32, ["n", "width"]),
    ]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


LAYOUTS = {
    "read-only": read_only,
    "unaligned": unaligned,
    "column-major": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
}


@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_any_memory_layout_is_accepted(model, lay_out):
    x, rows = arrays(19)
    assert_right(model(lay_out(x), lay_out(rows)), x, rows)


def test_a_broadcast_array_is_accepted(model):
    x, rows = np.broadcast_to(arrays(1)[0], (9, 70)), arrays(9)[1]
    assert_right(model(x, rows), x, rows)


@pytest.mark.parametrize("narrow", [np.int32, np.uint8])
def test_a_dtype_that_loses_nothing_is_converted(model, narrow):
    x, rows = arrays(7)
    x = x.astype(np.float16)
    assert_right(model(x, rows.astype(narrow)), x, rows)


def test_inputs_are_neither_written_nor_shared(model):
    x, rows = arrays(LARGE)
    outputs = model(x, rows)
    for array in outputs.values():
        array[...] = -1
    np.testing.assert_equal((x, rows), arrays(LARGE))
    assert_right(model(x, rows), x, rows)


def test_later_calls_leave_earlier_results_alone(model):
    feeds = [arrays(n, seed) for seed, n in enumerate([3, LARGE, LARGE, 3, 40, LARGE])]
    results = [model(*feed) for feed in feeds]
    for outputs, feed in zip(results, feeds, strict=True):
        assert_right(outputs, *feed)


def test_a_view_keeps_its_result_and_outlives_the_model():
    model = compiled()
    view = model(*arrays(LARGE))["y"][1:, ::2]
    kept = view.copy()
    for seed in range(1, 4):
        gc.collect()
        model(*arrays(LARGE, seed))
    del model
    gc.collect()
    np.testing.assert_array_equal(view, kept)


def test_a_model_in_a_reference_cycle_is_collected():
    """A kept traceback makes such a cycle. LLVM crashes if its objects go in the wrong order."""
    cycle = [compiled()]
    cycle.append(cycle)
    alive = weakref.ref(cycle[0])
    del cycle
    gc.collect()
    assert alive() is None


def test_results_do_not_depend_on_the_number_of_threads(model):
    feed = arrays(LARGE)
    for threads in (1, 5):
        np.testing.assert_equal(compiled(threads=threads)(*feed), model(*feed))


def test_several_threads_share_one_model(model):
    def work(seed):
        x, rows = arrays([1, 17, LARGE][seed % 3], seed)
        if seed % 5 == 0:  # one thread's error is no other thread's
            with pytest.raises(anyshape.InputError):
                model(x, rows + len(x))
        assert_right(model(x, rows), x, rows)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(90)))
    assert model.stats.compilations == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@posix_only
def test_a_model_survives_a_fork(model):
    feed = arrays(LARGE)
    model(*feed)  # starts the workers, which the child will lack
    context = multiprocessing.get_context("fork")
    child = context.Process(target=lambda: assert_right(model(*feed), *feed), daemon=True)
    child.start()
    child.join(timeout=120)
    assert child.exitcode == 0
    assert_right(model(*feed), *feed)


def test_a_session_returns_the_outputs_asked_for():
    options = anyshape.SessionOptions()
    options.intra_op_num_threads = 1
    session = anyshape.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString(), options)
    x, rows = arrays(6)
    y, same = session.run(None, {"x": x, "rows": rows})
    assert_right({"y": y, "same": same}, x, rows)
    np.testing.assert_equal(session.run(["same", "y"], {"x": x, "rows": rows}), [same, y])
    with pytest.raises(anyshape.Error, match="absent"):
        session.run(["absent"], {"x": x, "rows": rows})
