"""16-bit matmuls and convolutions take scale and bias before they round.

Every product here is 80,000, which float16 cannot hold, and every result is 20,000.
"""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from frontends.text_models import parse

import anyshape

BIAS = -60_000

# The shapes of x and w, and the nodes. `b` has a bias for each of 3 outputs, and `s` is 1/4.
GRAPHS = [
    ((5, 8), (8, 3), "y = Gemm(x, w, b)"),
    ((5, 8), (8, 3), "y = Gemm<alpha = 0.25>(x, w)"),
    ((5, 8), (8, 3), "y = com.microsoft.FusedMatMul<alpha = 0.25>(x, w)"),
    ((2, 5, 8), (8, 3), "p = MatMul(x, w)  y = Add(b, p)"),
    ((2, 5, 8), (2, 8, 3), "p = MatMul(x, w)  y = Mul(p, s)"),
    ((5, 8), (8, 3), 'p = Einsum<equation = "ij,jk">(x, w)  y = Add(p, b)'),
    ((5, 8), (8, 3), "p = MatMul(x, w)  q = Div(p, s)  r = Mul(q, s)  y = Add(r, b)"),
    ((2, 4, 5), (3, 4, 2), "y = Conv(x, w, b)"),
    ((2, 3, 9), (3, 1, 8), "y = Conv<group = 3>(x, w, b)"),
    ((2, 12, 5), (3, 4, 2), "y = Conv<group = 3>(x, w, b)"),
    ((2, 4, 5), (3, 4, 2), "p = Conv(x, w)  y = Mul(p, s)"),
    ((2, 8, 5), (8, 3, 2), "y = ConvTranspose<strides = [2]>(x, w, b)"),
]  # fmt: skip


@pytest.mark.parametrize(("x", "w", "nodes"), GRAPHS, ids=lambda x: x if x == str(x) else "")
def test_onnx(x, w, nodes):
    model = parse(f"g (float16{list(x)} x) => (y) {{ {nodes} }}")
    model.opset_import.add(domain="com.microsoft", version=1)
    for name, numbers in {"w": np.full(w, 100), "b": [BIAS] * 3, "s": 0.25}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(numbers), name))
    (y,) = anyshape.compile(model)(np.full(x, 100, np.float16)).values()
    assert y.dtype == np.float16 and (y == 20_000).all()


def test_an_explicit_cast_still_rounds():
    model = parse("""g (float16[n, 8] x, float16[8, 3] w) => (y) <float s = {0.25}> {
        p = MatMul(x, w)  wide = Cast<to = 1>(p)  y = Mul(wide, s)
    }""")
    x, w = np.full((5, 8), 100, np.float16), np.full((8, 3), 100, np.float16)
    assert np.isinf(anyshape.compile(model)(x, w)["y"]).all()


def test_aten():
    class Products(torch.nn.Module):
        def forward(self, x, w, b):
            return (
                F.linear(x, w, b),
                torch.addmm(b, x, w.T),
                torch.addmv(b, w, x[0]),
                torch.baddbmm(b, x[None], w.T[None], beta=0, alpha=0.25),
                F.conv1d(x[..., None], w[..., None], b),
                F.conv_transpose1d(x[..., None], w.T[..., None], b),
            )

    call = tuple(torch.full(*each).half() for each in (((5, 8), 100), ((3, 8), 100), ((3,), BIAS)))
    for y in anyshape.compile(torch.export.export(Products(), call))(*call):
        assert y.dtype == torch.float16 and (y == 20_000).all()
