"""Exported programs, and saving what came from PyTorch."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim, export
from torch_modules import Function, assert_same
from typer.testing import CliRunner

import anyshape
from anyshape.cli import app
from anyshape.compiler import compile_module
from anyshape.frontends.source import Archive, restore


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, x, y, *, factor):
        return {"sum": self.layer(x) * factor + y[1::2], "rows": x.shape[0]}


@pytest.mark.parametrize("from_file", [False, True])
def test_constraints_are_imported(from_file, tmp_path):
    module, rows = Pairs(), Dim("rows", max=10)
    dimensions = {"x": {0: rows}, "y": {0: 2 * rows}, "factor": None}
    program = export(module, (randn(3, 4), randn(6, 2)), {"factor": 3}, dynamic_shapes=dimensions)
    torch.export.save(program, tmp_path / "pairs.pt2")
    model = anyshape.compile(tmp_path / "pairs.pt2" if from_file else program)
    assert f"{model.inputs[0].shape[0]} <= 10" in model.constraints
    for n in (1, 2, 10):
        x, y = randn(n, 4), randn(2 * n, 2)
        assert_same(model(x, y=y, factor=3), module(x, y, factor=3))
    for n, m, factor, message in [
        (11, 22, 3, "<= 10"),
        (3, 7, 3, r"== 2 \* x"),
        (3, 6, 4, "factor == 3"),
    ]:
        with pytest.raises(anyshape.InputError, match=message):
            model(randn(n, 4), randn(m, 2), factor=factor)
    assert model.stats.compilations == 1
    if not from_file:
        module.layer.bias.data.add_(1)
        assert_same(model(x, y, factor=3), module(x, y, factor=3))


@pytest.mark.parametrize(("traced", "other"), [(6, 7), (7, 6)])
def test_a_guard_of_the_tracer_is_checked(traced, other, tmp_path):
    module = Function(lambda x: (x + 0).mul_(2) if x.shape[0] % 3 == 0 else x)
    program = export(module, (randn(traced),), dynamic_shapes=(({0: Dim.AUTO},),))
    torch.export.save(program, tmp_path / "thirds.pt2")
    for source in (program, tmp_path / "thirds.pt2"):
        model = anyshape.compile(source)
        assert_same(model(x := randn(traced + 3)), module(x))
        with pytest.raises(anyshape.InputError, match="% 3"):
            model(randn(other))


def test_the_command_line_runs_a_file_on_one_compilation(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "anyshape.api.provider.compile_module", counted := mock.Mock(wraps=compile_module)
    )
    torch.export.save(export(nn.ReLU(), (randn(3),)), tmp_path / "relu.pt2")
    np.save(tmp_path / "x.npy", np.float32([-1, 2, 3]))
    files = [str(tmp_path / name) for name in ("relu.pt2", "x.npy", "y.npy")]
    result = CliRunner().invoke(app, ["run", files[0], "-i", files[1], "-o", files[2]])
    assert result.exit_code == 0, result.output
    assert np.load(files[2]).tolist() == [0, 2, 3]
    assert counted.call_count == 1


def test_a_damaged_file(tmp_path):
    (tmp_path / "bad.pt2").write_bytes(b"nothing")
    with pytest.raises(anyshape.ModelError, match="cannot be read"):
        anyshape.compile(tmp_path / "bad.pt2")


def test_a_saved_module_is_rebuilt_without_torch(tmp_path):
    layer = nn.Linear(4, 2)
    model = anyshape.compile(layer, randn(3, 4))
    with torch.no_grad():
        layer.weight.mul_(2)
    model.save(tmp_path / "m.anyshape")
    script = """
import sys, anyshape
source = anyshape.load(sys.argv[1])._source
print(anyshape.compile(source)([[1.0, 2.0, 3.0, 4.0]])["output"].tolist())
assert "torch" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.anyshape"])
    assert_same(torch.tensor(json.loads(printed)), layer(torch.tensor([[1.0, 2, 3, 4]])).detach())


def test_a_graph_of_version_one_is_understood_for_ever():
    """Never regenerate the file."""
    text = (Path(__file__).parent / "version_1.json").read_bytes()
    weights = {"weight": np.eye(2, dtype=np.float32) * 2}
    model = anyshape.compile(restore(Archive("aten", text, weights)))
    x = np.array([[1, -2], [3, 4]], np.float32)
    np.testing.assert_array_equal(model(x)["output"], [[4, -np.inf], [8, 10]])
    np.testing.assert_array_equal(model(-x)["output"], [[-np.inf, -4], [-np.inf, -np.inf]])
    with pytest.raises(anyshape.InputError, match="rows <= 8"):
        model(np.ones((9, 2), np.float32))
    newer = json.dumps({**json.loads(text), "version": 2}).encode()
    with pytest.raises(anyshape.ModelError, match="newer release"):
        restore(Archive("aten", newer, weights))


def saved(module, example, folder):
    anyshape.compile(module, example).save(folder / "m.anyshape")
    return anyshape.load(folder / "m.anyshape")


def test_a_saved_module_has_the_paths_for_sizes_of_zero_and_one(tmp_path):
    def compute(x):
        return x * (2 if x.shape[0] == 1 and x.shape[1] < 100 else 3) + x.numel() // x.shape[1]

    loaded = saved(Function(compute), randn(3, 4), tmp_path)
    for shape, compilations in (((5, 1), 0), ((1, 2), 1), ((1, 1), 1), ((0, 6), 1)):
        x = randn(shape)
        assert_same(torch.tensor(loaded(x.numpy())["output"]), compute(x))
        assert loaded.stats.compilations == compilations
    for shape in ((1, 200), (2, 0)):
        with pytest.raises(anyshape.InputError, match="the trace holds only where"):
            loaded(randn(shape).numpy())


def test_a_saved_module_refuses_a_size_that_changes_a_rank(tmp_path):
    loaded = saved(Function(lambda x: x.squeeze() + 1), randn(3, 4), tmp_path)
    with pytest.raises(anyshape.InputError, match=">= 2"):
        loaded(np.ones((1, 2), np.float32))


def test_the_inputs_and_outputs_of_a_saved_module(tmp_path):
    def step(self, x, out, unused, scale):
        self.total = self.total + x.sum()
        self.count += 1
        out.add_(1)
        return {"y": x * scale, "rows": x.shape[0], "same": (x, out, self.bias), "text": "a"}

    module = Function(step, count=0, bias=nn.Parameter(torch.ones(2)))
    module.register_buffer("total", torch.zeros(()))
    with pytest.warns(UserWarning, match="changes Function.count"):
        loaded = saved(module, (randn(1, 3), randn(2), randn(2), 3), tmp_path)
    ones = np.ones((2, 1), np.float32)
    got = loaded(args_0=ones, args_1=ones[0], args_2=ones[0], total=np.float32(5))
    assert {name: y.tolist() for name, y in got.items()} == {
        "y": [[3], [3]], "rows": 2, "same.0": [[1], [1]], "same.1": [2], "same.2": [1, 1],
        "updated.args_1": [2], "updated.total": 7,
    }  # fmt: skip


def test_an_example_that_uses_one_tensor_twice(tmp_path):
    x = randn(2)
    loaded = saved(Function(lambda a, b: a - 2 * b[0] + b[1]), (x, [x, x]), tmp_path)
    assert loaded([10.0], [1.0], [100.0])["output"].tolist() == [108]


def test_a_buffer_that_is_assigned_an_input(tmp_path):
    def step(self, x):
        before, self.last = self.last, x
        return x - before

    module = Function(step, unused=None)
    module.register_buffer("last", torch.zeros(1))
    got = saved(module, randn(3), tmp_path)([5.0, 6.0], [1.0])
    assert (got["output"].tolist(), got["updated.last"].tolist()) == ([4, 5], [5, 6])


def test_a_dynamic_integer_is_an_input_of_the_saved_program(tmp_path):
    module = Function(lambda x, n: x * n if n > 2 else x)
    program = export(module, (randn(2), 5), dynamic_shapes=((None, Dim.DYNAMIC),))
    loaded = saved(program, None, tmp_path)
    assert loaded([1.0, 2.0], 7)["output"].tolist() == [7, 14]
    with pytest.raises(anyshape.InputError, match="holds only where"):
        loaded([1.0, 2.0], 2)
