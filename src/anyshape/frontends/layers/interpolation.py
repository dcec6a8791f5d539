"""Linear and cubic interpolation: the taps and their weights."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from anyshape.frontends.layers.formula import Formula


class Tap(NamedTuple):
    """An element next to a coordinate, and its share of the result."""

    position: Formula  # a whole number, as a float
    weight: Formula


def cubic_weight(distance: Formula, a: float) -> Formula:
    """Keys' cubic convolution kernel, at a distance that is not negative."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return (distance <= 1).choose(near, (distance < 2).choose(far, 0))


def linear_taps(coordinate: Formula) -> list[Tap]:
    below = coordinate.apply("floor")
    return [Tap(below, 1 - (coordinate - below)), Tap(below + 1, coordinate - below)]


def cubic_taps(coordinate: Formula, a: float) -> list[Tap]:
    positions = [coordinate.apply("floor") + offset for offset in (-1, 0, 1, 2)]
    return [Tap(place, cubic_weight(abs(place - coordinate), a)) for place in positions]


def total(terms: Iterable[Formula]) -> Formula:
    return functools.reduce(operator.add, terms)
