"""Changes to weights and attributes are never stale, however they are made."""

import os
import types

import pytest
import torch
from torch import nn, randn
from torch_modules import Function, assert_same

import anyshape
from anyshape.pytorch.watch import pages
from anyshape.pytorch.watch.weights import WeightWatch

needs_pages = pytest.mark.skipif(not pages._descriptors(), reason="the system cannot watch pages")


@needs_pages
@pytest.mark.parametrize("place", [0, 1, 123_457, -1])
def test_one_element_written_behind_torchs_back(place):
    weight = nn.Parameter(randn(500, 500))
    held = weight.detach().numpy().reshape(-1)
    for write in (weight.data.view(-1).__setitem__, held.__setitem__):
        watch = WeightWatch([weight])
        (weight * 2).sum().backward()
        assert not watch.has_changed()
        write(place, held[place].item() + 1)
        later = WeightWatch([weight])  # it must not hide the write from the first
        assert (watch.has_changed(), later.has_changed()) == (True, False)


@needs_pages
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_watches_its_own_pages():
    weight = randn(500, 500).numpy()
    watch = WeightWatch([torch.from_numpy(weight)])
    if not (child := os.fork()):
        before = watch.has_changed()
        weight[250, 3] = 9
        os._exit(int((before, watch.has_changed()) != (False, True)))
    assert (os.waitpid(child, 0)[1], watch.has_changed()) == (0, False)


def test_without_the_systems_help(monkeypatch):
    monkeypatch.setattr(pages, "_descriptors", lambda: None)
    small, large = randn(100, 100), randn(500, 500)
    for change in (small.data[57, 3].zero_, large[251, 3].zero_, large.data.neg_):
        watch = WeightWatch([small, large])
        assert not watch.has_changed()
        change()
        assert watch.has_changed()


def test_another_view_of_the_same_memory():
    weight = nn.Parameter(randn(4, 4))
    for view in (torch.t, lambda x: x[:2], lambda x: x.as_strided((2, 4), (1, 4), 1)):
        watch = WeightWatch([weight])
        assert watch._words is not None  # torch's objects are laid out as the shortcut takes them
        weight.data = view(weight.data)
        assert watch.has_changed()


def test_memory_that_moves():
    for move in (
        torch.Tensor.share_memory_,
        lambda x: torch.utils.swap_tensors(x, randn(500, 500)),
    ):
        watch = WeightWatch([weight := randn(500, 500)])
        move(weight)
        assert watch.has_changed()


def test_lists_settings_and_numbers_taken_from_tensors():
    module = Function(
        lambda self, x: x * self.terms[0] * self.settings.scale + self.shift.item() + self.p.data,
        terms=[randn(1)],
        settings=types.SimpleNamespace(scale=2),
        shift=torch.tensor(3.0),
        p=nn.Parameter(randn(1)),
    )
    x, terms = randn(3), module.terms
    model = anyshape.compile(module, x)
    for change in (
        lambda: terms.__setitem__(0, randn(1)),
        lambda: setattr(module.settings, "scale", 5),
        lambda: module.shift.add_(1),
    ):
        before = model(x)
        change()
        assert_same(model(x), module(x))
        assert not torch.equal(model(x), before)


def test_a_module_that_is_an_argument_and_was_made_in_inference_mode():
    with torch.inference_mode():
        module = Function(lambda self, x, last: last(self.first(x)), first=nn.Linear(4, 4))
    x, last = randn(9, 4), nn.LeakyReLU(0.1)
    model = anyshape.compile(module, (x, last))
    for change in (lambda: setattr(last, "negative_slope", 0.5), module.first.bias.data.zero_):
        with torch.inference_mode():
            change()
            assert_same(model(x, last), module(x, last))


def test_state_in_a_plain_attribute_gets_a_warning():
    def step(self, x):
        self.count += 1
        self.seen.append(x)
        return x * self.count

    module = Function(step, count=0, seen=[])
    with pytest.warns(UserWarning, match="changes Function.count, Function.seen"):
        anyshape.compile(module, randn(3))
    assert (module.count, module.seen) == (0, [])
