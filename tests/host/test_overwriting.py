"""A result takes an operand's place only where nothing could tell."""

import pytest
from native import Native, weights

from anyshape.host.program import Launch


def product(b, x):
    return b.matmul(x, weights(b, 80, 80))


def residual(b, h, g):
    return b.add(product(b, g), h), []


def needed_later(b, h, g):
    return b.add(product(b, g), h), [h]


def also_multiplied(b, h, g):
    return b.add(product(b, h), h), []


def also_staged(b, h, g):
    return b.add(product(b, b.slice(h, 1, 79, 80, -1)), h), []


def read_elsewhere(b, h, g):
    return b.add(product(b, g), b.add(h, b.slice(h, 1, 79, 80, -1))), []


@pytest.mark.parametrize(
    "middle", [residual, needed_later, also_multiplied, also_staged, read_elsewhere]
)
def test_only_a_residual_that_is_read_for_the_last_time_is_overwritten(middle):
    def build(b, x):
        h = b.apply("tanh", product(b, x))
        y, kept = middle(b, h, b.apply("tanh", product(b, h)))
        return b.concat([product(b, each) for each in (y, *kept)], 1)

    native = Native(build, ("m", 80))
    cells = [step.results[0].cell for step in native.program.main if isinstance(step, Launch)]
    assert cells.count(cells[0]) == (2 if middle is residual else 1)
    for rows in (1, 50, 700):
        native.check(m=rows)
