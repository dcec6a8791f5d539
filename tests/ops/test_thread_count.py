"""An operator's plan is for the threads that run it, not for those that compiled it."""

import ctypes

import numpy as np
import onnx.parser
import pytest

import anyshape
from anyshape import ops
from anyshape.runtime import pool

MODEL = """<ir_version: 10, opset_import: ["" : 20, "anyshape" : 1]>
g (float[n, h] x, int32[n, 2] experts, int64[n] index) => (rows, places, means) {
    rows, places = anyshape.moe_init_routing<expert_num = 4, quant_mode = -1>(x, experts)
    means = anyshape.scatter_mean<dim_size = 64>(x, index)
}"""
_PARALLEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)
_TASKS, _THREADS = 4, 5  # among the arguments of `parallel`


@pytest.mark.parametrize(("built", "loaded"), [(1, 8), (8, 1), (2, 3)])
def test_a_saved_model_deals_its_work_to_the_threads_that_load_it(
    built, loaded, tmp_path, monkeypatch
):
    path, random, jobs = tmp_path / "model.anyshape", np.random.default_rng(0), []
    anyshape.compile(onnx.parser.parse_model(MODEL), threads=built).save(path)
    anyshape.load(path, threads=loaded)
    workers = pool._pools[loaded]
    parallel = _PARALLEL(workers.parallel)

    @_PARALLEL
    def recording(*job):
        jobs.append((job[_TASKS], job[_THREADS]))
        parallel(*job)

    monkeypatch.setattr(workers, "parallel", ctypes.cast(recording, ctypes.c_void_p).value)
    model = anyshape.load(path, threads=loaded)
    x = random.standard_normal((40_000, 64), np.float32)
    experts, index = random.integers(0, 4, (len(x), 2), np.int32), random.integers(0, 64, len(x))
    results = model(x, experts, index)
    assert model.stats.origin == "loaded"
    # Routing counts, adds the counts up in one task, places and copies; then comes the mean.
    assert jobs == [(loaded, loaded), (1, loaded), *[(loaded, loaded)] * 3]
    rows, places, *_ = ops.moe_init_routing(x, experts, expert_num=4, quant_mode=-1)
    expected = {"rows": rows, "places": places, "means": ops.scatter_mean(x, index, dim_size=64)}
    np.testing.assert_equal(results, expected)
