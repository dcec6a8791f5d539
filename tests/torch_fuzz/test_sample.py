import pytest
import torch

from torch_fuzz.programs import generate
from torch_fuzz.runner import AGREED, verdict, way_of


@pytest.mark.parametrize("seed", [*range(12), 667, 898, 2003])  # the last three have found faults
def test_a_program_agrees_with_eager_mode(seed):
    assert verdict(generate(seed), way_of(seed)).startswith(AGREED)


@pytest.mark.parametrize("seed", [0, 1, 60, 303, 447, 1426])
def test_a_program_has_the_gradients_of_eager_mode(seed):
    assert verdict(generate(seed), way_of(seed), gradients=True) == AGREED


def test_results_that_are_copies_of_views_are_noticed():
    def copying(module, _):
        return lambda *call: tuple(map(torch.clone, module(*call)))

    assert any("a write to its results" in verdict(generate(n), copying) for n in range(9))
