"""The registry of ATen lowerings, the `Call` that each receives, and torch's type promotion."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from anyshape.dims import Facts, Size
from anyshape.errors import UnsupportedError
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import BOOL, FLOAT32, INT64, is_float, widened
from anyshape.primitives import GraphBuilder


@dataclass(frozen=True)
class Real:
    """A Python float that is known only at run time. An int or bool of that kind is a size."""

    value: Value  # a float64 scalar


Number: TypeAlias = "Size | float | Real"
Operand: TypeAlias = "Value | Number"


@dataclass(frozen=True)
class Call:
    """The node being lowered.

    Its results are cast to `dtypes` afterwards, so type promotion is torch's own.
    """

    b: GraphBuilder
    op: str
    dtypes: Sequence[DType | None]

    @property
    def facts(self) -> Facts:
        return self.b.facts

    @property
    def dtype(self) -> DType:
        assert self.dtypes[0] is not None
        return self.dtypes[0]

    def tensor(self, x: Operand, dtype: DType) -> Value:
        x = x.value if isinstance(x, Real) else x
        return self.b.cast(self.b.scalar(x, dtype), dtype)

    def wide(self, x: Operand) -> Value:
        """`x` in the type that the result is computed in."""
        return self.tensor(x, widened(self.dtype))

    def rounded(self, x: Operand) -> Value:
        """Like `wide`, for the operators that first convert `x` to the result's dtype."""
        return self.wide(self.tensor(x, self.dtype))

    def axis(self, x: Value, dim: int) -> int:
        return self.b.axis(dim, max(x.rank, 1))

    def with_axis(self, x: Value) -> Value:
        """Reshapes a scalar to a vector, since torch lets a scalar have the axis 0."""
        return x if x.rank else self.b.reshape(x, (1,))

    def fixed(self, number: Number, what: str) -> float:
        if not isinstance(number, int | float):
            self.unsupported(f"{what} that varies from call to call")
        return number

    def unsupported(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self.facts.origin}: {what} is not supported")


Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# Tells from a node's arguments, and the positions of the results that are read (None for all),
# whether the lowering covers it. An argument that varies is an opaque object.
Limit: TypeAlias = Callable[[Sequence[Any], Set[int] | None], bool]

LOWERINGS: dict[str, Callable[..., Any]] = {}
LIMITS: dict[str, Limit] = {}


def lowers(*names: str, only_if: Limit | None = None) -> Callable[[Lowering], Lowering]:
    """Registers a lowering.

    Each string lists operators, as "relu add.Tensor". A default overload goes by the bare name.
    A node that fails `only_if` runs in PyTorch.
    """

    def register(function: Lowering) -> Lowering:
        for name in " ".join(names).split():
            assert name not in LOWERINGS, name
            LOWERINGS[name] = function
            if only_if:
                LIMITS[name] = only_if
        return function

    return register


def first_result_is_read(_: Sequence[Any], read: Set[int] | None) -> bool:
    """The limit of a lowering that leaves out the results that only a backward pass needs."""
    return read is not None and read <= {0}


def promoted(*operands: Operand) -> DType:
    """Returns torch's promoted dtype.

    A scalar tensor, and after it a Python number, counts only if its kind is higher.
    """

    def standing(x: Operand) -> tuple[int, int, DType]:
        if isinstance(x, Value):
            dtype, weight = x.dtype, 2 if x.rank else 1
        else:
            is_real = isinstance(x, float | Real)
            dtype, weight = BOOL if isinstance(x, bool) else FLOAT32 if is_real else INT64, 0
        return 2 if is_float(dtype) else int(dtype != BOOL), weight, dtype

    standings = list(map(standing, operands))
    best = max(entry[:2] for entry in standings)
    dtypes = {entry[2] for entry in standings if entry[:2] == best}
    return dtypes.pop() if len(dtypes) == 1 else np.result_type(*map(widened, dtypes))
