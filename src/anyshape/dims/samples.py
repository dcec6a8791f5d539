"""Sample values for all symbols. A counterexample among them saves the search for a proof."""

from __future__ import annotations

import math
from collections.abc import Callable

from anyshape.dims.expr import Atom, Call, Size, Symbol, terms_of
from anyshape.dims.functions import FUNCTIONS

Bounds = Callable[[Atom], tuple[int | float, int | float]]


class Sample:
    """An assignment: a free size is a multiple of `far`; `seed` picks an end of a loop's range."""

    def __init__(self, bounds: Bounds, seed: int, far: int) -> None:
        self._bounds, self._seed, self._far = bounds, seed, far
        self._values: dict[Atom, int | None] = {}

    def value(self, size: Size) -> int | None:
        """The value of `size`, or None if this sample breaks a bound and so shows nothing."""
        result = 0
        for monomial, factor in terms_of(size):
            for atom in monomial:
                if atom not in self._values:
                    self._values[atom] = self._choose(atom)
                if (value := self._values[atom]) is None:
                    return None
                factor *= value
            result += factor
        return result

    def _choose(self, atom: Atom) -> int | None:
        low, high = self._bounds(atom)
        if isinstance(atom, Call):
            arguments = [self.value(argument) for argument in atom.args]
            if None in arguments or (atom.function in ("floordiv", "mod") and arguments[1] == 0):
                return None
            value = FUNCTIONS[atom.function](*arguments)
            return value if isinstance(value, int) and low <= value <= high else None
        assert isinstance(atom, Symbol)
        lower = low if atom.lower is None else self.value(atom.lower)
        upper = high if atom.upper is None else self.value(atom.upper)
        if lower is None or upper is None or max(low, lower) > min(high, upper):
            return None
        low, high = max(low, lower), min(high, upper)
        if atom.upper is None:
            return int(min(max(low, self._far * (1 + atom.order[2] % 3)), high))
        rises = self._seed < 0 or (self._seed > 0 and atom.order[2] >> 8 + self._seed & 1)
        return int(
            high if rises else max(low, min(high, 0) - self._far) if math.isinf(low) else low
        )
