"""Triton's own compiler, which needs no GPU."""

import json
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from devices import models
from typer.testing import CliRunner

import anyshape
from anyshape import ops
from anyshape.backends.triton import cubins
from anyshape.backends.triton.codegen import routines_of
from anyshape.backends.triton.cuda_backend import CudaBackend
from anyshape.cli import app
from anyshape.compiler import compile_module
from anyshape.frontends.onnx import OnnxSource
from anyshape.kit import direct

BACKEND = CudaBackend("cuda:sm_90")
_ELF_MACHINE_CUDA = 190


def build(module):
    image = compile_module(module, BACKEND)
    for cubin in image.cubins:
        assert cubin.code[:4] == b"\x7fELF"
        assert int.from_bytes(cubin.code[18:20], "little") == _ELF_MACHINE_CUDA
        assert b"sm_90" in cubin.code
        assert (cubin.code[8] >= 8) == (cubin.cuda >= 13)  # the version of the ELF ABI
        assert cubin.shared_bytes <= BACKEND.device.buffer_bytes
    return {cubin.name for cubin in image.cubins}


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (lambda: models.encoder(np.float16), {"attention", "matmul", "reduce"}),
        (models.glue, {"reduce"}),
        (models.convolutions, {"matmul", "pointwise"}),
    ],
    ids=["encoder", "glue", "convolutions"],
)
def test_models_compile(triton, model, names):
    assert build(OnnxSource(model()).to_module()) >= names


def test_each_lane_of_a_signed_quotient_is_computed(triton, tmp_path, monkeypatch):
    """The quotients of -64, -63, ... by 8 change within a vector; Triton took them for equal."""
    from anyshape.backends.triton import worker

    module = OnnxSource(models.quotients()).to_module()
    ((routine,),) = routines_of(compile_module(module, BACKEND, until="host"), BACKEND.device)
    (source := tmp_path / "routine.py").write_text(routine.source)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(worker, "launch_of", lambda kernel, _: kernel.asm["ptx"])
    _, ptx = worker.compile_job(source, json.loads(cubins._job(routine, BACKEND.device)))
    stored = re.findall(r"st\.global\S* \[.*?\], \{(.*?)\}", ptx)
    registers = re.findall(r"%\w+", " ".join(stored))
    assert len(set(registers)) == len(registers) > 0


def _zeros(rank, dtype=ml_dtypes.bfloat16):
    return np.zeros((1,) * rank, dtype)


CALLS = {
    "moe_init_routing": {
        "x": _zeros(2),
        "expert_idx": _zeros(2, np.int32),
        "expert_num": 256,
        "quant_mode": 1,
        "expert_tokens_num_flag": True,
    },
    "moe_gating_top_k": {"logits": _zeros(2), "k": 4, "k_group": 2, "group_count": 4},
    "grouped_matmul": {"x": _zeros(2), "weight": _zeros(3), "group_list": _zeros(1, np.int64)},
    "moe_unpermute": {
        "y": _zeros(2),
        "expanded_row_idx": _zeros(1, np.int32),
        "weights": _zeros(2),
    },
    "scatter_mean": {"src": _zeros(2, np.float32), "index": _zeros(1, np.int64)},
    "scatter_mean_grad": {
        "grad_out": _zeros(2, np.float32),
        "index": _zeros(1, np.int32),
        "count": _zeros(1, np.float32),
        "dim": 0,
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_operators_compile(triton, name):
    operator = getattr(ops, name)
    definition, arguments = operator.definition, operator.arguments(**CALLS[name])
    inputs = [x if x is None else (x.dtype, x.ndim) for x in arguments[: len(definition.inputs)]]
    signature = (*inputs, *direct.split_attributes(definition, arguments)[0])
    assert build(direct.module_for(definition, signature))


NEGATE = "g (float[n] x) => (float[n] y) { y = Neg(x) }"


def test_the_command_needs_no_gpu_and_the_second_time_no_compiler(triton, tmp_path, monkeypatch):
    onnx.save(models.parsed(NEGATE), tmp_path / "m.onnx")
    command = "compile m.onnx --target cuda:sm_90 -o m.anyshape --json".split()
    done = subprocess.run(
        [sys.executable, "-m", "anyshape.cli", *command],
        cwd=tmp_path,
        capture_output=True,
        check=True,
    )
    assert json.loads(done.stdout)["programs"] == 1
    assert b"sm_90" in (tmp_path / "m.anyshape").read_bytes()
    monkeypatch.setattr(subprocess, "Popen", None)
    assert build(OnnxSource(models.parsed(NEGATE)).to_module()) == {"pointwise"}


def test_explain_prints_the_kernels_without_a_name_of_the_model(tmp_path):
    model = models.parsed(NEGATE)
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "own"
    onnx.save(model, tmp_path / "m.onnx")
    command = ["explain", str(tmp_path / "m.onnx"), "--target", "cuda:sm_90", "--ir", "triton"]
    text = CliRunner().invoke(app, command).stdout
    assert "def pointwise(buffer0, buffer1, size0: tl.int64):" in text
    assert "own" not in text


def test_without_triton_compiling_says_what_to_install(monkeypatch):
    monkeypatch.setattr(cubins.importlib.util, "find_spec", lambda _: None)
    with pytest.raises(anyshape.Error, match=r"needs Triton 3\.6 or later"):
        build(OnnxSource(models.parsed(NEGATE)).to_module())
