"""`anyshape.accelerate`: the module stays a module."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn, randn
from torch_modules import assert_same, eager

import anyshape


def compilations(module):
    return sum(graph().compilations for graph in module.forward.compiler.graphs)


@torch.no_grad()
def test_a_layer_inside_its_model():
    module = nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 2)))
    twin, layer = copy.deepcopy(module), module[1]
    assert anyshape.accelerate(layer) is layer
    assert list(inspect.signature(layer.forward).parameters) == ["input"]
    assert module.state_dict().keys() == twin.state_dict().keys()
    for x in (randn(3, 5, 4), randn(1, 9, 4), randn(7, 1, 4)):
        assert_same(module(x), twin(x))
    assert compilations(layer) == 1


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@torch.no_grad()
def test_a_copy_has_its_own_weights(clone):
    layer, x = anyshape.accelerate(nn.Linear(4, 2)), randn(3, 4)
    before, other = layer(x), clone(layer)
    other._parameters = {"weight": torch.zeros(2, 4), "bias": other.bias}
    assert_same((layer(x), other(x)), (before, other.bias.expand(3, 2)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@torch.no_grad()
def test_other_tracers_see_the_module_itself():
    module, x = (
        nn.Sequential(anyshape.accelerate(anyshape.accelerate(nn.Linear(4, 2)))),
        randn(3, 4),
    )
    for traced in (
        torch.jit.trace(module, randn(3, 4), check_trace=False),
        torch.export.export(module, (randn(3, 4),)).module(),
        anyshape.compile(module, randn(3, 4)),
    ):
        assert_same(traced(x), eager(module[0], x))
    assert compilations(module[0]) == 0


def test_bad_arguments():
    with pytest.raises(anyshape.ModelError, match="Module, not function"):
        anyshape.accelerate(lambda x: x)
    with pytest.raises(anyshape.Error, match="threads"):
        anyshape.accelerate(nn.ReLU(), threads=0)
