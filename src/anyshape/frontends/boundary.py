"""Describes the inputs and outputs that are not tensors of numbers, which is all a program takes.

Each crosses the boundary as one or more such tensors, its parts:

- strings as int64 codes, which number the model's own strings first and a call's others after;
- a sequence as all its elements in one vector, and a row of sizes for each tensor;
- a map as a vector of values and one of keys; a sequence of maps has a row of values for each.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

STRING = "string"
NO_AXIS = -1  # fills the sizes of a tensor whose rank is below the highest in its sequence


class Composite(NamedTuple):
    kind: Literal["strings", "sequence", "map", "maps"]
    dtype: str  # NumPy's name for the elements, or `STRING`
    key: str = ""  # the same for the keys of a map
    shape: tuple[int | None, ...] | None = None  # of a sequence's tensors, as far as declared

    def parts(self, name: str, is_input: bool) -> list[str]:
        if self.kind == "strings":
            return [name]
        if self.kind != "sequence":
            return [name, f"{name} (keys)"]
        # A rank that is not declared is an input, so that a program is compiled for each.
        rank = [f"{name} (rank)"] if is_input and self.shape is None else []
        return [name, f"{name} (shapes)", *rank]


class Boundary(NamedTuple):
    """Every input and output in order. A tensor of numbers has None."""

    inputs: tuple[tuple[str, Composite | None], ...]
    outputs: tuple[tuple[str, Composite | None], ...]
    strings: tuple[str, ...]  # by code
