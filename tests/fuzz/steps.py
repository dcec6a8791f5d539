"""The registry of generators. A step takes a tensor of the graph and returns new ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fuzz.oracle import RefusedError
from fuzz.sketch import Sketch, UnfitError, require
from fuzz.tensors import Tensor


@dataclass(frozen=True)
class Step:
    family: str
    name: str
    weight: float
    build: Callable[[Sketch, Tensor], Tensor | list[Tensor]]


STEPS: list[Step] = []


def step(weight: float = 1):
    """Registers a generator, in the family that its file is named after."""

    def register(build):
        STEPS.append(Step(build.__module__.rpartition(".")[2], build.__name__, weight, build))
        return build

    return register


def apply(g: Sketch, chosen: Step, x: Tensor) -> list[Tensor]:
    """The step's results, or nothing if it does not fit `x` or onnxruntime lacks its kernel."""
    try:
        with g.attempt():
            built = chosen.build(g, g.tamed(x))
            results = built if isinstance(built, list) else [built]
            require(x not in results)
    except (UnfitError, RefusedError):
        return []
    return results


def wander(g: Sketch, x: Tensor, length: int, keep_shape: bool = False) -> Tensor:
    """A chain of random steps from `x` to a tensor of the same dtype and rank."""
    for _ in range(6 * length):
        (chosen,) = g.random.choices(STEPS, [each.weight for each in STEPS])
        if length == 0 or (chosen.family == "control" and g.chance(0.7)):
            continue
        try:
            with g.attempt():
                results = apply(g, chosen, x)
                require(results)
                y = results[0]
                require((y.dtype, y.rank) == (x.dtype, x.rank) and y.is_ordinary)
                require(y.shape == x.shape or not keep_shape)
        except UnfitError:
            continue
        x, length = y, length - 1
    return x
