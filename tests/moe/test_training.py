"""The layer's gradients, against those of the transformers block that it came from."""

import pytest
import torch
from moe.test_layer import mixtral, qwen
from torch import nn
from torch.testing import assert_close

import anyshape
from anyshape.moe import MoELayer

pytestmark = pytest.mark.filterwarnings("error:anyshape leaves")


def gradients(module, x):
    x = x.clone().requires_grad_()
    y, leaves = module(x), {"x": x, **dict(module.named_parameters())}
    given = torch.arange(y.numel()).view(y.shape).sin().to(y.dtype)
    return {
        "y": y,
        **dict(zip(leaves, torch.autograd.grad(y, [*leaves.values()], given), strict=True)),
    }


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen2Moe"])
def test_gradients_match_the_block(family, is_compiled):
    block = (mixtral(24) if family == "Mixtral" else qwen(family, False)).requires_grad_()
    layer = MoELayer.from_block(block)
    if is_compiled:
        anyshape.accelerate(layer)
    alike = torch.randn(24).expand(2, 40, -1)  # most experts have no rows
    for x in torch.randn(2, 5, 24), torch.randn(3, 70, 24), alike:
        assert_close(gradients(layer, x), gradients(block, x), rtol=1e-4, atol=1e-4)
    if is_compiled:
        stats = [graph().models[0].stats for graph in layer.forward.compiler.graphs]
        assert [(s.compilations, s.fallbacks) for s in stats] == [(1, [])] * 2
    else:
        assert not any(g.any() for g in gradients(layer, torch.randn(0, 24)).values())


def test_gradients_have_gradients():
    block, x = mixtral(24).requires_grad_(), torch.randn(1, 6, 24, requires_grad=True)

    def penalised(module):
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*module.parameters()])

    assert_close(penalised(MoELayer.from_block(block)), penalised(block), rtol=1e-4, atol=1e-4)


def test_bfloat16_gradients_are_about_as_exact_as_the_blocks():
    block, x = mixtral(top_k=8).bfloat16().requires_grad_(), torch.randn(1, 50, 40).bfloat16()
    ours, theirs = gradients(MoELayer.from_block(block), x), gradients(block, x)
    for name, exact in gradients(block.double(), x.double()).items():
        assert ours[name].dtype == torch.bfloat16
        assert (ours[name] - exact).norm() <= 1.2 * (theirs[name] - exact).norm(), name


def test_it_trains_what_the_block_trains():
    block = mixtral(24)
    block.experts.down_proj = nn.Parameter(block.experts.down_proj)
    layer, x = MoELayer.from_block(block), torch.randn(1, 9, 24)
    with torch.autocast("cpu"):  # which changes no call of the layer
        y = layer(x)
    for result in y, block(x):
        result.sum().backward()
    assert_close(*([w.grad for w in module.parameters()] for module in (layer, block)))
    assert not MoELayer.from_block(block, frozen=True).experts.down_proj.requires_grad


def test_a_traced_call_is_validated_with_gradients_too():
    x, (router, *experts) = torch.randn(3, 24, requires_grad=True), mixtral(24).parameters()
    options = {"expert_num": 8, "k": 2, "renorm": True, "active_expert_range": [0, 8]}
    with pytest.raises(anyshape.InputError, match="router must have the shape"):
        anyshape.ops.moe_block(x, router[:7], *experts, **options)
