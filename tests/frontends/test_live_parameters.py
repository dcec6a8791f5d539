"""ATen programs whose weights are live parameters, which every call reads in place."""

import json
from pathlib import Path

import numpy as np
import pytest

import anyshape
from anyshape.frontends.aten.archive import PARAMETER_TABLE, AtenSource
from anyshape.graph import TensorType


def program_of(inputs, *nodes, results):
    """A node is its name, its operator, its dtype and its arguments."""
    entries = [
        {"name": name, "op": op, "args": list(args), "dtypes": [dtype], "origin": name}
        for name, op, dtype, *args in nodes
    ]
    return {
        "version": 1,
        "inputs": [{"name": n, "dtype": "float32", "shape": shape} for n, shape in inputs.items()],
        "guards": [],
        "graph": {"parameters": list(inputs), "nodes": entries, "results": list(map(v, results))},
        "outputs": list(results),
    }


def v(name):
    return {"value": name}


def live(program, **parameters):
    types = {name: TensorType(x.dtype, x.shape) for name, x in parameters.items()}
    model = anyshape.compile(AtenSource(program, {}, types))
    table = np.array([x.ctypes.data for x in parameters.values()], np.int64)
    return model, lambda **feed: model({**feed, PARAMETER_TABLE: table})


def test_each_call_reads_the_weights_that_it_finds():
    program = json.loads((Path(__file__).parents[1] / "pytorch/version_1.json").read_text())
    weight, x = np.eye(2, dtype=np.float32), np.array([[1, 2], [3, 5]], np.float32)
    _, call = live(program, weight=weight)
    for _ in range(3):
        frozen = anyshape.compile(AtenSource(program, {"weight": weight.copy()}))
        np.testing.assert_array_equal(call(x=x)["output"], frozen(x)["output"])
        weight *= -3


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4)])
def test_a_parameter_that_is_returned_is_copied(dtype, shape):
    program = program_of({}, ("w", "weight", dtype, "w"), results=["w"])
    weight = np.zeros(shape, dtype)
    _, call = live(program, w=weight)
    before = call()["w"]
    weight[...] = 1
    np.testing.assert_array_equal(call()["w"], weight, strict=True)
    assert not before.any()


def test_a_small_parameter_is_not_folded_even_where_it_gives_a_size():
    program = program_of(
        {"x": ["n"]},
        ("w", "weight", "int64", "w"),
        ("end", "_local_scalar_dense", None, v("w")),
        ("y", "slice.Tensor", "float32", v("x"), 0, 0, v("end"), 1),
        results=["y"],
    )
    end, x = np.array(2), np.arange(9, dtype=np.float32)
    _, call = live(program, w=end)
    for end[()] in (2, 7):
        np.testing.assert_array_equal(call(x=x)["y"], x[:end])


def test_there_are_no_weights_to_save(tmp_path):
    program = program_of({}, ("w", "weight", "float64", "w"), results=["w"])
    model, _ = live(program, w=np.ones(3))
    with pytest.raises(anyshape.ModelError, match="reads its weights in place"):
        model.save(tmp_path / "model.anyshape")
