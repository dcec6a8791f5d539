"""Weights are read in place, or packed and renewed when torch counts a change."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch_modules import Function, assert_same, eager

import anyshape


def test_every_write_is_seen(way, tmp_path):
    rows = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(50, 8))
    module = nn.Sequential(nn.Embedding.from_pretrained(torch.from_numpy(rows)), nn.Linear(8, 9))
    ids, layer = torch.arange(7), module[1]
    model = way(module, ids)
    for change in (
        lambda: np.memmap(tmp_path / "rows", np.float32, "r+").fill(2),
        lambda: layer.weight.data[5].zero_(),
        lambda: layer.weight.detach().numpy()[3].fill(1),
        lambda: layer.load_state_dict(nn.Linear(8, 9).state_dict()),
        lambda: setattr(layer.weight, "data", randn(9, 8)),
        lambda: setattr(layer, "bias", nn.Parameter(randn(9))),
        lambda: torch.utils.swap_tensors(layer.bias, nn.Parameter(randn(9))),
    ):
        before = model(ids)
        change()
        assert_same(model(ids), eager(module, ids))
        assert not torch.equal(model(ids), before)
    assert not isinstance(model, anyshape.Model) or model.stats.compilations == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_a_weight_with_another_layout_or_dtype(way, frozen):
    module, x = Function(lambda self, x: x * self.p, p=nn.Parameter(randn(4, 4))), randn(4)
    model = way(module, x, frozen=frozen)
    for view in (torch.clone, torch.t, lambda p: p[:2], torch.Tensor.double, lambda p: p[:1]):
        module.p.data = view(module.p.data)
        assert_same(model(x), eager(module, x))


def test_weights_made_in_inference_mode(way):
    with torch.inference_mode():
        layer, x = nn.Linear(4, 3), randn(2, 4)
        model = way(layer, x)
        for _ in range(2):
            layer.weight[1].add_(1)
            assert_same(model(x), eager(layer, x))


def test_channels_last_filters(way):
    layer, x = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), randn(2, 3, 6, 7)
    got, wanted = way(layer, x)(x), eager(layer, x)
    assert_same(got, wanted)
    assert got.stride() == wanted.stride()


def test_frozen_weights_are_a_copy_that_is_renewed(way):
    layer, x = nn.Linear(20, 40, bias=False), randn(9, 20)
    model, twin = way(layer, x, frozen=True), copy.deepcopy(layer)
    assert_same(model(x), eager(twin, x))
    layer.weight.data.mul_(2)
    assert_same(model(x), eager(twin, x))
    for change in (
        lambda: layer.weight.add_(1),
        lambda: setattr(layer.weight, "data", randn(40, 20)),
    ):
        change()
        assert_same(model(x), eager(layer, x))
