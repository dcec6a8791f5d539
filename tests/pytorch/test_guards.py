"""All that `forward` reads is guarded, on every way in."""

import types

import pytest
import torch
from torch import nn, randn
from torch.autograd import forward_ad
from torch_modules import Function, assert_same, eager

TEMPERATURE = 1.0


class Stateful(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.helper = types.SimpleNamespace(scale=randn(4), shift=torch.tensor(3.0))
        self.active, self.biases = set(), [0.0] * 300
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))

    def forward(self, x):
        x = self.layers(x) * self.helper.scale * self.factor / TEMPERATURE
        return x + self.helper.shift.item() + ("adapter" in self.active) + self.biases[299]


def test_python_state(way, monkeypatch):
    module, x = Stateful(), randn(9, 4)
    model = way(module, x)
    for change in (
        lambda: monkeypatch.setitem(globals(), "TEMPERATURE", 2.0),
        lambda: monkeypatch.setattr(Stateful, "factor", 3.0),
        lambda: setattr(module.helper, "scale", randn(4)),
        lambda: module.helper.shift.add_(1),
        lambda: module.active.add("adapter"),
        lambda: module.biases.__setitem__(299, 9.0),
        lambda: setattr(module.layers[1], "negative_slope", 0.5),
        lambda: module.layers.__setitem__(1, nn.Tanh()),
        lambda: module.layers[0].register_forward_hook(lambda _, __, y: y / 9),
    ):
        before = model(x)
        change()
        assert_same(model(x), eager(module, x))
        assert not torch.equal(model(x), before)


def test_a_hook_on_all_modules(way):
    def hook(layer, _, y):
        return y + isinstance(layer, nn.Tanh)

    module, x = Function(lambda self, x: self.layer(x), layer=nn.Tanh()), randn(3)
    model = way(module, x)
    model(x)
    with nn.modules.module.register_module_forward_hook(hook):
        assert_same(model(x), x.tanh() + 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_never_dropped(way):
    model, x = way(Function(lambda x: x * 2), randn(3)), randn(3)
    model(x)
    with forward_ad.dual_level(), pytest.raises(Exception, match="forward-mode"):
        model(forward_ad.make_dual(x, x))


def test_a_hook_keeps_real_features(way):
    module, kept, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), {}, randn(5, 4)
    module[0].register_forward_hook(lambda _, __, y: kept.update(features=y))
    way(module, randn(3, 4))(x)
    assert_same(kept["features"], eager(module[0], x))


def test_one_tensor_passed_twice(way):
    module, x = Function(lambda query, key: query * 2 if query is key else query - key), randn(3)
    model = way(module, (x, x))
    for call in ((x, x), (x, x.clone()), (x, x)):
        assert_same(model(*call), eager(module, *call))


def test_autocast_around_a_call(way):
    layer, x = nn.Linear(4, 4), randn(3, 4)
    model = way(layer, x)
    for is_on in (False, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=is_on):
            assert_same(model(x), eager(layer, x), 5e-2)


def write_to_a_copy(x):
    x.t().contiguous().add_(1)
    return x * 1


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.clamp(max=9) if x.shape[0] == 1 else x * 1,
        lambda x: x.sum(0) + (5 if x.numel() == 0 else 0),
        lambda x: x[1:].squeeze(0) + 1,
        lambda x: x + x.t().is_contiguous(),
        write_to_a_copy,
    ],
    ids=["one", "zero", "squeeze", "layout", "copy"],
)
def test_sizes_of_zero_and_one(way, compute):
    model = way(Function(compute), randn(4, 3))
    for rows in (4, 5, 2, 1, 0):
        x = torch.full([rows, 3], 50.0)
        assert_same(model(x.clone()), compute(x))
