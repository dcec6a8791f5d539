"""Sizes for the dimensions that the user leaves open: usual ones, which the model accepts."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anyshape.api import TensorInfo
    from anyshape.api.provider import ProgramProvider

_IMAGE_SIDE = 224
# A dimension gets the size of the first word that its name contains.
_BY_WORD = {
    "batch": 1, "past": 0, "height": _IMAGE_SIDE, "width": _IMAGE_SIDE, "channel": 3,
    "samples": 16000,
}  # fmt: skip
_OTHER = 16
_SEARCHED = range(1, 4097)
_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max, "bcast": lambda a, b: b if a == 1 else a}


def constraints_of(provider: ProgramProvider) -> Sequence[str]:
    """What `Model.constraints` would be, without compiling."""
    from anyshape.api.variants import Variant, outline_of
    from anyshape.frontends.source import NeedsValuesError

    try:
        return outline_of(provider.module(Variant())).constraints
    except NeedsValuesError:
        return ()


def complete(
    inputs: Sequence[TensorInfo], constraints: Sequence[str], fixed: Mapping[str, int]
) -> dict[str, int]:
    """A size for every dimension. What no nearby size satisfies is left for the model to refuse."""
    sizes = _usual_sizes(inputs) | dict(fixed)
    free = [name for name in sizes if name not in fixed]
    tests = [_Constraint(text) for text in constraints]

    def broken_by(sizes: Mapping[str, int]) -> list[_Constraint]:
        return [test for test in tests if not test.holds(sizes)]

    while broken := broken_by(sizes):
        repairs = (repair for test in broken for repair in test.repairs(sizes, free))
        better = next((each for each in repairs if len(broken_by(each)) < len(broken)), None)
        if better is None:
            break
        sizes = better
    return sizes


def _usual_sizes(inputs: Sequence[TensorInfo]) -> dict[str, int]:
    shapes = [each.shape for each in inputs]
    names = [size for shape in shapes for size in shape if isinstance(size, str)]
    by_place: dict[int | str, int] = {}
    for shape in shapes:
        if len(shape) == 4 and shape[1] in (1, 3):
            by_place |= dict.fromkeys(shape[2:], _IMAGE_SIDE)
    if not any("batch" in name.lower() for name in names):
        later = {size for shape in shapes for size in shape[1:]}
        by_place |= {shape[0]: 1 for shape in shapes if len(shape) > 1 and shape[0] not in later}
    return {name: _by_word(name.lower(), by_place.get(name, _OTHER)) for name in names}


def _by_word(name: str, otherwise: int) -> int:
    # An unnamed axis has its input's name and a digit. So has `past_sequence_length + 1`, where
    # the digit tells the total from the past alone.
    if name[-1].isdigit() and "past" in name:
        return otherwise
    return next((size for word, size in _BY_WORD.items() if word in name), otherwise)


class _Constraint:
    """One of `Model.constraints`, whose sizes are Python expressions over identifiers."""

    def __init__(self, text: str) -> None:
        left, broadcasts, right = text.partition(" broadcasts with ")
        text = f"({left}) in (1, {right}) or ({right}) == 1" if broadcasts else text
        self._code = compile(text, "<constraint>", "eval")
        self._numbers = {int(digits) for digits in re.findall(r"\b\d{1,7}\b", text)}

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(eval(self._code, _FUNCTIONS, sizes))
        except NameError:  # a size that depends on data
            return True
        except ZeroDivisionError:
            return False

    def repairs(self, sizes: dict[str, int], free: Sequence[str]) -> Iterator[dict[str, int]]:
        """Changes one size, the last axes first, and then all of them alike. Nearest first."""
        names = [name for name in reversed(free) if name in self._code.co_names]
        groups = [[name] for name in names] + [names] * (len(names) > 1)
        for group in groups:
            now = sizes[group[0]] + 1
            candidates = {*_SEARCHED, *self._numbers}
            for size in sorted(candidates, key=lambda size: abs(math.log((size + 1) / now))):
                if self.holds(changed := sizes | dict.fromkeys(group, size)):
                    yield changed
