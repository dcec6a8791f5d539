"""The operators through `torch.ops.anyshape`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from anyshape import ops
from anyshape.kit.registration import registered

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("vectors/*.json"))
    for case in json.loads(path.read_text())
]
BUILT_IN = [name for name in ops.__all__ if name in registered]


def tensor(spec):
    return (
        torch.tensor(spec["data"], dtype=torch.float64)
        .to(getattr(torch, spec["dtype"]))
        .reshape(spec["shape"])
    )


def call(case, convert=lambda x: x):
    inputs = {name: convert(tensor(spec)) for name, spec in case["inputs"].items()}
    results = getattr(torch.ops.anyshape, case["op"])(**inputs, **case["attrs"])
    return results if isinstance(results, tuple) else (results,)


def shapes_decide(case):
    """Whether neither a size nor the refusal depends on the values in the index."""
    if case["op"] == "moe_init_routing":
        return True
    inputs, attributes = case["inputs"], case["attrs"]
    like = inputs.get("out") or inputs.get("grad_out")
    if like is None and attributes.get("dim_size") is None:
        return False
    index, dim = inputs["index"], attributes.get("dim", 0)
    if case.get("refused") != "index" or not -len(index["shape"]) <= dim < len(index["shape"]):
        return True
    targets = like["shape"][dim % len(index["shape"])] if like else attributes["dim_size"]
    return all(0 <= value < targets for value in index["data"])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_vectors(case):
    if "refused" in case:
        with pytest.raises(ValueError, match=case["refused"]):
            call(case)
        return
    tolerance = 0 if case["op"] == "moe_init_routing" else 1e-5
    for got, spec in zip(call(case), case["outputs"], strict=True):
        want, rows = tensor(spec), slice(spec["valid_rows"])
        assert got.shape == want.shape
        torch.testing.assert_close(got[rows], want[rows], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["meta", "fake"])
@pytest.mark.parametrize("case", list(filter(shapes_decide, CASES)), ids=lambda case: case["name"])
def test_vectors_without_data(case, kind):
    fake = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    convert = fake.from_tensor if kind == "fake" else lambda x: x.to("meta")
    if "refused" in case:
        with pytest.raises(ValueError, match=case["refused"]):
            call(case, convert)
    else:
        expected = [(want.dtype, want.shape) for want in map(tensor, case["outputs"])]
        assert [(got.dtype, got.shape) for got in call(case, convert)] == expected


@pytest.mark.parametrize("name", BUILT_IN)
def test_opcheck(name):
    definition = registered[name].definition
    example = next(definition.examples(np.random.default_rng(0), 9))
    named = {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in example.items()}
    if name == "scatter_mean":
        named["src"].requires_grad_()
    outcome = torch.library.opcheck(
        getattr(torch.ops.anyshape, name).default, tuple(registered[name].arguments(**named))
    )
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("index_shape", "tail", "dim"), [((7,), (3,), 0), ((2, 6, 2), (), -2)])
def test_gradcheck(index_shape, tail, dim):
    generator = torch.Generator().manual_seed(0)
    index = torch.randint(4, index_shape, generator=generator)
    src = torch.randn(
        index_shape + tail, dtype=torch.float64, generator=generator, requires_grad=True
    )
    assert torch.autograd.gradcheck(lambda x: ops.scatter_mean(x, index, dim=dim), [src])


class Routed(torch.nn.Module):
    def forward(self, x, ids):
        rows, where, _, _ = ops.moe_init_routing(x, ids, expert_num=4, quant_mode=-1)
        return ops.scatter_mean(rows * 2, where, dim_size=rows.shape[0])


def routed_inputs(tokens):
    return torch.randn(tokens, 8), torch.randint(4, (tokens, 2), dtype=torch.int32)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_tokens_symbolic(strict):
    tokens = torch.export.Dim("tokens")
    program = torch.export.export(
        Routed(), routed_inputs(5), dynamic_shapes=({0: tokens}, {0: tokens}), strict=strict
    )
    assert "anyshape.moe_init_routing" in str(program.graph)
    (result,) = program.graph.output_node().args[0]
    assert isinstance(result.meta["val"].shape[0], torch.SymInt)
    inputs = routed_inputs(11)
    assert torch.equal(program.module()(*inputs), Routed()(*inputs))


def test_a_direct_call_takes_strided_and_bfloat16_tensors():
    x, ids = routed_inputs(6)
    x = x.bfloat16().T.contiguous().T
    rows, where, _, _ = ops.moe_init_routing(x, ids, expert_num=4, quant_mode=-1)
    assert torch.equal(rows[where], x.repeat_interleave(2, 0))


def test_operators_appear_when_torch_is_imported_later():
    script = (
        "import sys, anyshape.ops; assert 'torch' not in sys.modules; import torch;"
        "print(torch.ops.anyshape.scatter_mean(torch.ones(2), torch.tensor([1, 1])).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "[0.0, 1.0]", result.stderr
