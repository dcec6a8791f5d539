"""torch.compile(backend="anyshape")."""

import copy
import warnings

import pytest
import torch
from torch import nn, randn
from torch_modules import assert_same

from anyshape.runtime.executable import Executable


@pytest.fixture(autouse=True)
def native_calls(monkeypatch):
    """The executable behind each call of compiled code."""
    torch.compiler.reset()
    calls, run = [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self, x: calls.append(self) or run(self, x))
    return calls


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.scale = nn.Linear(4, 6), nn.Linear(6, 2), 0.5

    def forward(self, x):
        y = (self.first(x) * self.scale).t().tanh()
        torch._dynamo.graph_break()
        return self.second(y.t().view(-1, 6)) + x.shape[0]


def ours(caught):
    return [str(w.message) for w in caught if "anyshape" in str(w.message)]


@pytest.mark.parametrize(("dynamic", "programs"), [(True, 2), (None, 4), (False, 6)])
def test_graph_breaks_and_sizes(dynamic, programs, native_calls):
    module = Broken()
    compiled = torch.compile(module, backend="anyshape", dynamic=dynamic)
    with torch.no_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        for x in (randn(3, 4), randn(5, 4), randn(9, 4)):
            assert_same(compiled(x), module(x))
    assert (len(native_calls), len(set(native_calls)), ours(caught)) == (6, programs, [])


def test_one_compilation_serves_every_instance_of_a_layer(native_calls):
    layers, x = [nn.Linear(4, 2), nn.Linear(4, 2)], randn(3, 4)
    compiled = torch.compile(lambda layer, x: layer(x), backend="anyshape")
    with torch.no_grad():
        for step in range(8):
            for layer in layers:
                (layer.weight.data if step % 2 else layer.weight).add_(1)
                assert_same(compiled(layer, x), layer(x))
    assert len(set(native_calls)) == 1


def test_writes_and_aliases():
    def compute(x, y):
        x.add_(y)
        return x[1:], torch.cat([torch.tensor([]), x]) * 2

    x, y = torch.ones(3), torch.arange(3.0)
    tail, doubled = torch.compile(compute, backend="anyshape")(x, y)
    assert_same((x, doubled), (y + 1, 2 * y + 2))
    assert tail.data_ptr() == x[1:].data_ptr()


def test_training_across_a_break(native_calls):
    module = Broken()
    twin, compiled = copy.deepcopy(module), torch.compile(module, backend="anyshape")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for x in randn(3, 5, 4):
            for model, owner in ((compiled, module), (twin, twin)):
                owner.zero_grad()
                model(x).square().sum().backward()
                with torch.no_grad():
                    for parameter in owner.parameters():
                        parameter -= 0.01 * parameter.grad
    assert_same(module.state_dict(), twin.state_dict())
    assert (len(native_calls), len(set(native_calls)), ours(caught)) == (12, 4, [])


def test_breaks_in_several_functions_warn_once():
    def compute(x):
        x = x.to(torch.float8_e5m2).float()
        torch._dynamo.graph_break()
        return x.sin()

    compiled = torch.compile(lambda x: compute(x).to(torch.float8_e5m2), backend="anyshape")
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled(randn(3, 4))
    assert len(ours(caught)) == 1


def test_an_unsupported_graph_runs_in_pytorch():
    def compute(x):
        return x.to(torch.float8_e5m2).float() + 1

    compiled, x = torch.compile(compute, backend="anyshape"), randn(5)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for part in (x, x[:3], x):
            assert_same(compiled(part), compute(part))
    (message,) = ours(caught)
    assert "(_to_copy) at test_backend.py" in message


def test_an_unknown_option():
    with pytest.raises(Exception, match="unknown option 'freeze'"):
        torch.compile(lambda x: x + 1, backend="anyshape", options={"freeze": True})(randn(2))
