"""Static partitioning of work between cores, in contiguous runs. Sizes may be symbolic."""

from __future__ import annotations

from typing import NamedTuple

from anyshape.dims import Size, floordiv, maximum, minimum, mod


class Shares(NamedTuple):
    """The first `big_cores` of the `cores` that are launched take `small + 1` units each."""

    units: Size
    cores: Size
    small: Size
    big_cores: Size

    @classmethod
    def of(cls, units: Size, cores: Size) -> Shares:
        """Splits `units` between at most `cores` cores. No core is launched without work."""
        used = minimum(cores, units)
        divisor = maximum(used, 1)
        return cls(units, used, floordiv(units, divisor), mod(units, divisor))

    def start(self, core: Size) -> Size:
        return core * self.small + minimum(core, self.big_cores)

    def stop(self, core: Size) -> Size:
        return self.start(core + 1)
