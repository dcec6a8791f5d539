"""The way from a call to the driver: streams, graphs, memory and failures."""

import gc
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from devices import models
from devices.checks import OnGpu, assert_close

import anyshape
from anyshape.backends.triton import cubins
from anyshape.pytorch.dynamo_backend import backend
from anyshape.runtime.cuda import arrays, driver, execution_context, graphs

# Three kernels, with two tensors between them.
CHAIN = """
    g (float[n, 4] x) => (float[n, 4] y) {
        a = MatMul(x, w)
        b = MatMul(a, w)
        y = MatMul(b, w)
    }
"""
LOOK_UP = "g (int64[n] ids) => (float[n, 4] y) { y = Gather(w, ids) }"
TWO_RESULTS = """
    g (int64[n] ids) => (float[n, 4] a, float[n, 4] y) { a = Gather(w, ids) y = MatMul(a, w) }
"""
WEIGHTS = np.arange(16, dtype=np.float32).reshape(4, 4) % 3


def compiled(text):
    return anyshape.compile(models.parsed(text, w=WEIGHTS), target="cuda")


def rows(count, first=0):
    return np.arange(first, first + 4 * count, dtype=np.float32).reshape(count, 4)


def check_chain(gpu, result, x):
    assert_close(gpu.numpy(result["y"]), x @ WEIGHTS @ WEIGHTS @ WEIGHTS)


def calls_during(gpu, action):
    first = len(gpu.driver.calls)
    result = action()
    return result, [name for name in gpu.driver.calls[first:] if "Current" not in name]


def test_without_a_gpu_the_target_says_so(monkeypatch):
    def missing():
        raise OSError("libcuda.so.1: cannot open shared object file")

    monkeypatch.setattr(driver, "open_library", missing)
    driver.driver.cache_clear()
    for target in ("cuda", "cuda:sm_90"):
        with pytest.raises(anyshape.Error, match=f"'{target}': there is no NVIDIA GPU here"):
            anyshape.compile(models.glue(), target=target)
    with pytest.raises(anyshape.Error, match=r"unknown target 'cuda:sm_9'.*sm_90"):
        anyshape.compile(models.glue(), target="cuda:sm_9")


def test_code_for_another_gpu_is_refused(stand_in):
    with pytest.raises(anyshape.Error, match="'cuda:sm_80': the GPU is sm_90"):
        anyshape.compile(models.glue(), target="cuda:sm_80")


def test_a_call_only_launches_on_the_callers_stream(stand_in):
    model, stand_in.stream = compiled(CHAIN), 0x77
    model(stand_in.tensor(rows(9)))
    result, calls = calls_during(stand_in, lambda: model(stand_in.tensor(rows(5))))
    assert calls == ["cuStreamIsCapturing", *["cuLaunchKernel"] * 3]
    check_chain(stand_in, result, rows(5))
    assert [stream for _, _, stream in stand_in.driver.launched[-6:]] == [0x77] * 6


def test_a_shape_that_repeats_is_replayed_with_the_pointers_of_each_call(stand_in):
    model, seen = compiled(CHAIN), []

    def call(count):
        x = rows(count, len(seen))
        result, calls = calls_during(stand_in, lambda: model(stand_in.tensor(x)))
        seen.append((result, x))
        return [name.removeprefix("cuGraph").removesuffix("_v2") for name in calls]

    call(5), call(5)
    assert call(5) == ["Create", *["AddKernelNode"] * 3, "InstantiateWithFlags", "Launch"]
    assert call(5) == [*["ExecKernelNodeSetParams"] * 2, "Launch"]  # the input and the output
    assert call(70) == ["cuLaunchKernel"] * 3
    assert call(5) == [*["ExecKernelNodeSetParams"] * 3, "Launch"]  # and the arena has moved
    for result, x in seen:
        check_chain(stand_in, result, x)


def test_results_stay_right_while_shapes_repeat_and_the_arena_grows(gpu):
    model = compiled(CHAIN)
    inputs = [rows(count, n) for n, count in enumerate([3, 3, 3, 3, 0, 0, 0, 50, 3, 50, 50, 3])]
    for result, x in [(model(gpu.tensor(x)), x) for x in inputs]:
        check_chain(gpu, result, x)
    for x in inputs:
        assert_close(model(x)["y"], x @ WEIGHTS @ WEIGHTS @ WEIGHTS)
    assert model.stats.arena_bytes >= 2 * rows(50).nbytes


def test_graphs_are_bounded_and_all_is_freed_with_the_model(stand_in, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_SHAPES", 2)
    model, calls = compiled(CHAIN), stand_in.driver.calls
    for count in (1, 2, 3, 4):
        for _ in range(3):
            model(rows(count))
    assert (calls.count("cuGraphCreate"), calls.count("cuGraphExecDestroy")) == (4, 2)
    del model
    gc.collect()
    assert not stand_in.driver.blocks
    assert not [name for name in calls[calls.index("cuModuleUnload") :] if "Graph" in name]
    assert all(
        isinstance(thing, dict) and "source" in thing for thing in stand_in.driver.objects.values()
    )


def test_streams_share_no_arena(stand_in):
    model, results = compiled(CHAIN), []
    for stand_in.stream in (0x10, 0x20):
        results.append(model(stand_in.tensor(rows(5, stand_in.stream))))
    queues = [queue for (stream, _), queue in stand_in.driver._streams.items() if stream >= 0x10]
    for turns in zip(*queues, strict=True):  # as two streams may take turns
        for work in turns:
            work()
    for queue in queues:
        queue.clear()
    for result, stream in zip(results, (0x10, 0x20), strict=True):
        check_chain(stand_in, result, rows(5, stream))


def test_threads_call_one_model(gpu):
    model = compiled(CHAIN)
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda n: model(rows(2, n))["y"], range(12)))
    for n, result in enumerate(results):
        assert_close(result, rows(2, n) @ WEIGHTS @ WEIGHTS @ WEIGHTS)


def test_a_bad_index_is_reported_and_the_model_goes_on(gpu):
    model = compiled(LOOK_UP)
    for bad in (4, -5, 2**40):
        with pytest.raises(anyshape.InputError, match=f"index {bad} is out of range .* size 4"):
            model(gpu.tensor(np.array([0, bad, 1])))
        assert_close(gpu.numpy(model(gpu.tensor(np.array([3, -1, 1])))["y"]), WEIGHTS[[3, -1, 1]])


def test_tensors_are_converted_only_without_loss(gpu):
    model = compiled(CHAIN)
    unaligned = gpu.tensor(np.arange(-1, 12, dtype=np.float32))[1:].view(3, 4)
    for x in (unaligned, gpu.tensor(rows(3).T).T, gpu.tensor(rows(3)).half()):
        check_chain(gpu, model(x), rows(3))
    with pytest.raises(anyshape.InputError, match="converting from float64 could lose data"):
        model(gpu.tensor(rows(3)).double())
    with pytest.raises(anyshape.InputError, match="must have rank 2"):
        model(gpu.tensor(rows(3))[0])


def test_a_size_given_on_the_host_needs_no_wait(stand_in):
    model = compiled(
        "g (float[n] x, int64[1] count) => (float[m] y) <int64[1] zero = {0}>"
        "{ y = Slice(x, zero, count) }"
    )
    x = stand_in.tensor(np.arange(9, dtype=np.float32))
    for count in (3, 3, 5, 3):
        result, calls = calls_during(stand_in, lambda: model(x, np.array([count])))  # noqa: B023
        assert "cuStreamSynchronize" not in calls
        assert stand_in.numpy(result["y"]).tolist() == list(range(count))


def test_a_lent_array_is_given_back_only_when_it_has_been_read(stand_in):
    graph = OnGpu(lambda b, x: b.apply("neg", x), ("n", 4))
    given = stand_in.arrays.dense(stand_in.tensor(rows(3)))
    given.is_lent = True
    (result,) = graph.executable.run([given])
    given.array.zero_()
    assert_close(stand_in.numpy(result), -rows(3))


def test_a_fallback_runs_on_the_host(gpu):
    model = compiled("g (float[n, n] x) => (float y) { a = Neg(x) b = Det(a) y = Neg(b) }")
    assert model.stats.fallbacks
    assert_close(gpu.numpy(model(gpu.tensor(np.diag(np.float32([2, 3]))))["y"]), np.float32(-6))


def test_the_drivers_errors_are_worded(stand_in):
    model = compiled(CHAIN)
    stand_in.driver.failing["cuLaunchKernel"] = 701
    with pytest.raises(anyshape.Error, match="the CUDA driver failed in running the model"):
        model(rows(1))
    stand_in.driver.free_bytes = 1000
    with pytest.raises(anyshape.InputError, match="1,600 bytes, more than the GPU has free"):
        model(rows(100))
    assert_close(model(rows(2))["y"], rows(2) @ WEIGHTS @ WEIGHTS @ WEIGHTS)


def test_an_interrupt_beside_a_bad_index_is_raised_and_leaves_nothing_behind(stand_in):
    model, arrays = compiled(TWO_RESULTS), stand_in.arrays
    enough_for_one = [arrays.allocate(32), KeyboardInterrupt]
    while_allocating = arrays, "allocate", mock.Mock(side_effect=enough_for_one)
    while_reporting = (
        execution_context.ExecutionContext,
        "_error",
        mock.Mock(side_effect=KeyboardInterrupt),
    )
    for interrupted in (while_allocating, while_reporting):
        with mock.patch.object(*interrupted), pytest.raises(KeyboardInterrupt):
            model(stand_in.tensor(np.array([0, 9])))
    assert_close(stand_in.numpy(model(stand_in.tensor(np.array([1, 2])))["a"]), WEIGHTS[1:3])


def test_a_written_input_may_overlap_another(gpu):
    class Accumulate(torch.nn.Module):
        def forward(self, x, total):
            return total.add_(x.sum()) + x

    memory = torch.ones(12, device=gpu.device)
    model = anyshape.compile(Accumulate(), (memory[:4].clone(), memory[:4].clone()), target="cuda")
    assert gpu.numpy(model(memory[4:8], memory[8:])).tolist() == [6] * 4
    with pytest.warns(UserWarning, match="share memory"):
        assert gpu.numpy(model(memory[:4], memory[3:7])).tolist() == [6, 6, 6, 10]


def test_a_call_can_be_captured(stand_in):
    model, x, stand_in.stream = compiled(LOOK_UP), stand_in.tensor(np.array([0, 1])), 0x30
    garbage, work = compiled(CHAIN), []
    stand_in.driver.captures[0x30] = work
    result = model(x)["y"]
    del garbage
    gc.collect()
    del stand_in.driver.captures[0x30]
    x[0] = 2
    for each in work:
        each()
    assert_close(stand_in.numpy(result), WEIGHTS[[2, 1]])


def test_freeing_a_model_leaves_another_threads_capture_alone(stand_in):
    garbage = [compiled(CHAIN)]
    garbage[0](rows(2))
    stand_in.driver.captures[0x30] = []
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: (garbage.clear(), gc.collect())).result()
    stand_in.driver.captures.clear()
    assert not stand_in.driver.blocks and not stand_in.driver.faults


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [0, 1], ids=["same thread", "another thread"])
def test_freeing_a_model_leaves_a_real_capture_alone(real_gpu, threads):
    garbage, x = [compiled(CHAIN)], real_gpu.tensor(rows(2))
    for _ in range(4):
        garbage[0](rows(2))

    def free():
        garbage.clear()
        gc.collect()

    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x + 1
        thread.submit(free).result() if threads else free()
        y = y * 2
    graph.replay()
    assert_close(real_gpu.numpy(y), (rows(2) + 1) * 2)


@pytest.mark.gpu
def test_a_model_may_be_freed_before_its_kernels_have_run(real_gpu):
    model, x = compiled(CHAIN), real_gpu.tensor(rows(6))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        model(x)
        torch.cuda._sleep(1_000_000_000)
        results = [model(x) for _ in range(4)]
        del model
        gc.collect()
        assert stream.query()
        for result in results:
            check_chain(real_gpu, result, rows(6))


def test_kernels_that_need_a_newer_driver_say_so(stand_in):
    driver.driver().cuda = 11
    with pytest.raises(anyshape.Error, match=r"built for CUDA 12, but the .* is for CUDA 11"):
        compiled(CHAIN)


@pytest.mark.parametrize(("divisor", "waits"), [("two", False), ("x", True)])
def test_only_a_divisor_that_may_be_zero_makes_a_call_wait(stand_in, divisor, waits):
    for type in ("int32", "int64"):
        signature = f"g ({type}[n] x) => ({type}[n] y) <{type} two = {{2}}>"
        model, x = compiled(f"{signature} {{ y = Div(x, {divisor}) }}"), np.array([-7, 9], type)
        result, calls = calls_during(stand_in, lambda: model(stand_in.tensor(x)))  # noqa: B023
        assert ("cuStreamSynchronize" in calls) == waits
        assert stand_in.numpy(result["y"]).tolist() == ([1, 1] if waits else [-3, 4])


def test_negative_dividends_that_count_upwards(gpu):
    model = anyshape.compile(models.quotients(), target="cuda")
    got = model(np.zeros(64, np.float32))
    counted = np.arange(-64, 16 * 64)
    assert_close(got["quotient"], np.trunc(counted / 8).astype(np.int64))
    assert_close(got["rest"], counted % 24)


class Interfaced:
    def __init__(self, array, **more):
        self.array = array
        self.__cuda_array_interface__ = getattr(array, "__cuda_array_interface__", {}) | more


def test_an_array_interface_is_read_after_its_stream(stand_in, monkeypatch):
    model, x = compiled(CHAIN), stand_in.tensor(rows(3))
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(arrays.Torch, "from_interface", lambda _, given: given.array)
    stand_in.driver._enqueue(0x40, lambda: x.add_(5))
    check_chain(stand_in, model(Interfaced(x, stream=0x40)), rows(3, 5))


@pytest.mark.gpu
@pytest.mark.parametrize("has_cupy", [False, True])
def test_the_cuda_array_interface(real_gpu, monkeypatch, has_cupy):
    pytest.importorskip("cupy") if has_cupy else monkeypatch.setitem(sys.modules, "cupy", None)
    model, x = compiled(CHAIN), real_gpu.tensor(rows(3))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x += 5
    result = model(Interfaced(x, stream=stream.cuda_stream, version=3))["y"]
    check_chain(real_gpu, {"y": torch.as_tensor(result)}, rows(3, 5))


def test_a_size_from_data_cannot_be_captured(stand_in):
    model = compiled("g (float[n] x) => (int64[1, m] y) { y = NonZero(x) }")
    x, stand_in.stream = stand_in.tensor(np.ones(3, np.float32)), 0x30
    stand_in.driver.captures[0x30] = []
    with pytest.raises(anyshape.Error, match="cannot be captured"):
        model(x)
    stand_in.driver.captures.clear()


def test_a_saved_model_runs_without_compiling(gpu, tmp_path):
    compiled(CHAIN).save(tmp_path / "chain.anyshape")
    on_cpu = anyshape.load(tmp_path / "chain.anyshape", target="cpu")
    with mock.patch.object(cubins, "compile_routines", None):
        model = anyshape.load(tmp_path / "chain.anyshape")
    assert (model.stats.origin, on_cpu.stats.origin) == ("loaded", "rebuilt")
    assert_close(model(rows(3))["y"], on_cpu(rows(3))["y"])


def test_a_torch_module(gpu):
    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval().to(gpu.device)
    with torch.no_grad():
        model = anyshape.compile(module, torch.randn(2, 5, 32, device=gpu.device), target="cuda")
        x = torch.randn(3, 7, 32, device=gpu.device)
        assert_close(gpu.numpy(model(x)), gpu.numpy(module(x)), 1e-4)


def test_training_has_the_masks_and_gradients_of_the_cpu(gpu):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.25, batch_first=True)
    x, found = torch.randn(2, 5, 16), []
    for target, device in (("cpu", "cpu"), ("cuda", gpu.device)):
        given = x.to(device).requires_grad_()
        model = anyshape.compile(layer.to(device), given, target=target)
        torch.manual_seed(0)
        gradients = torch.autograd.grad(model(given).sin().sum(), [given, *layer.parameters()])
        found.append([gradient.cpu() for gradient in gradients])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def test_a_bad_index_in_a_torch_module(gpu):
    module = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Flatten(0, 1)).to(gpu.device)
    model = anyshape.compile(module, gpu.tensor(np.zeros((2, 3), np.int64)), target="cuda")
    for bad in (5, -1):
        with pytest.raises(anyshape.InputError, match=f"^node .* index {bad} is out of range"):
            model(gpu.tensor(np.array([[0, bad]])))
    assert model.stats.compilations == 1


def test_a_module_that_looks_up_tokens_is_replayed(stand_in):
    layers = [torch.nn.Linear(4, 4) for _ in range(3)]
    module, ids = torch.nn.Sequential(torch.nn.Embedding(5, 4), *layers), torch.tensor([4, 0, 2])
    model = anyshape.compile(module, ids, target="cuda", frozen=True)
    for _ in range(3):
        result = model(ids)
    assert "cuGraphLaunch" in stand_in.driver.calls
    assert_close(stand_in.numpy(result), stand_in.numpy(module(ids)))


@pytest.mark.gpu
def test_torchs_streams_and_graphs(real_gpu):
    model, x = compiled(CHAIN), real_gpu.tensor(rows(6))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would overtake this
        results = [model(x + n) for n in range(5)]
    torch.cuda.synchronize()
    for n, result in enumerate(results):
        check_chain(real_gpu, result, rows(6, n))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(x)
    x += 7
    graph.replay()
    check_chain(real_gpu, result, rows(6, 7))


@pytest.mark.gpu
def test_the_backend_of_torch_compile(real_gpu):
    module = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.GELU()).cuda()
    model = torch.compile(module, backend=backend, dynamic=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "anyshape leaves")
        for x in (torch.randn(count, 24, device="cuda") for count in (3, 70)):
            assert_close(real_gpu.numpy(model(x)), real_gpu.numpy(module(x)))


@pytest.mark.gpu
def test_cupy_and_dlpack(real_gpu):
    cupy, model = pytest.importorskip("cupy"), compiled(CHAIN)

    class Foreign:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    with cupy.cuda.Stream(non_blocking=True):
        for n, wrap in enumerate([cupy.asfortranarray, Foreign] * 2):
            result = model(wrap(cupy.asarray(rows(6, n))))["y"]
            assert isinstance(result, cupy.ndarray)
            assert_close(result.get(), rows(6, n) @ WEIGHTS @ WEIGHTS @ WEIGHTS)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_live_parameters_are_read_where_each_call_finds_them(gpu, offset):
    def build(b, x):
        w = b.live(WEIGHTS)
        return b.matmul(b.matmul(x, w), b.transpose(w, (1, 0)))

    model, x, kept = OnGpu(build, ("n", 4)), rows(5), []
    for turn in range(6):  # the later ones replay a graph
        flat = np.concatenate([np.zeros(offset, np.float32), WEIGHTS.ravel() + turn])
        kept.append(arrays.library(arrays.Torch, driver.driver().gpu()).dense(gpu.tensor(flat)))
        table = np.array([kept[-1].address + 4 * offset])
        (result,) = model.executable.run([x, table])
        assert_close(result, x @ (WEIGHTS + turn) @ (WEIGHTS + turn).T)
