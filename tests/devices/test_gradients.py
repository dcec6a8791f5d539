"""The operators' gradients on the GPU."""

import numpy as np
import pytest
import torch
from devices.checks import assert_close, check_operator

import anyshape
from anyshape import ops
from anyshape.kit.registration import registered
from anyshape.moe import MoELayer


@pytest.mark.parametrize("name", ["grouped_matmul_grad", "moe_unpermute_grad"])
def test_examples(gpu, name):
    operator, random = registered[name], np.random.default_rng(0)
    for size in (0, 17, *([1, 257, 4099] if gpu.is_real else [])):
        for example in operator.definition.examples(random, size):
            check_operator(gpu, operator, **example)


def test_a_transposed_weight(gpu):
    x, weight = np.ones((3, 4), np.float32), np.arange(40, dtype=np.float32).reshape(2, 5, 4)
    result = ops.grouped_matmul(gpu.tensor(x), gpu.tensor(weight).mT, gpu.tensor(np.array([1, 3])))
    assert_close(gpu.numpy(result), weight.sum(2)[[0, 1, 1]])


def test_float64_is_refused_where_the_sums_would_be_float32(gpu):
    with pytest.raises(anyshape.InputError, match="float64 only on a CPU"):
        ops.moe_gating_top_k(gpu.tensor(np.ones((2, 3))), k=1)


@pytest.mark.gpu
def test_the_layer_trains(real_gpu):
    """torch's dispatcher would not take the stand-in's tensors for a GPU's."""
    torch.manual_seed(0)
    layer, x = MoELayer(24, 16, 4, 2, shared_intermediate_size=8), torch.randn(5, 24)
    for weight in layer.parameters():
        weight.normal_(0, 0.25).requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), [*layer.parameters()])
    loss = layer.cuda()(x.cuda()).sum()
    for got, want in zip(torch.autograd.grad(loss, [*layer.parameters()]), expected, strict=True):
        assert_close(real_gpu.numpy(got), want.numpy(), 1e-4)
