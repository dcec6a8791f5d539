"""A model's input signature: the declared types, as changed by the `shapes=` option."""

from __future__ import annotations

import contextlib
import keyword
import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from anyshape.dims import Facts, Size, le, symbol, symbols_of
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.source import ShapesOption
from anyshape.graph import DType, TensorType

# A number fixes a size, a name renames it, "1~1024" bounds it, -1 frees it, and None keeps it.
Dimension: TypeAlias = int | str | None

_FUNCTION_NAMES = frozenset(["min", "max", "bcast"])
_RANGE = re.compile(r"(\d{1,64})\s*~\s*(\d{0,64})")


@dataclass(frozen=True)
class DeclaredInput:
    """A dimension of None is dynamic and unnamed. No dimensions at all leave the rank open."""

    dtype: DType
    dimensions: tuple[Dimension, ...] | None


class Signature:
    """Gives each dynamic axis a symbol. Axes of one name share theirs, unless `general`."""

    def __init__(
        self, declared: Mapping[str, DeclaredInput], shapes: ShapesOption | None, general: bool
    ) -> None:
        if not isinstance(shapes, Mapping):
            if shapes is not None and not (isinstance(shapes, list | tuple) and not shapes):
                raise ModelError(f"shapes must map inputs to their dimensions, not be {shapes!r}")
            shapes = {}
        if unknown := [name for name in shapes if name not in declared]:
            raise ModelError(f"shapes names {unknown}, but the inputs are {list(declared)}")
        self._bounds: list[tuple[str, int, int, int | None]] = []
        self._freed: list[tuple[str, int]] = []
        chosen = {name: self._choose(name, declared[name], shapes.get(name)) for name in declared}
        self.names: set[str] = set()
        self._spoken_for = {d for dimensions in chosen.values() for d in dimensions}
        shared: dict[str, Size] = {}
        self.types: dict[str, TensorType] = {}
        for name, dimensions in chosen.items():
            shape: list[Size] = []
            for axis, dimension in enumerate(dimensions):
                if isinstance(dimension, int):
                    shape.append(dimension)
                elif dimension is None or (general and dimension in shared):
                    shape.append(self._new_symbol(f"{name}_{axis}", is_declared=False))
                else:
                    if dimension not in shared:
                        shared[dimension] = self._new_symbol(dimension, is_declared=True)
                    shape.append(shared[dimension])
            self.types[name] = TensorType(declared[name].dtype, tuple(shape))

    def _choose(
        self, name: str, declared: DeclaredInput, wishes: Sequence[Dimension] | None
    ) -> Sequence[Dimension]:
        given = declared.dimensions
        if wishes is None:
            if given is None:
                raise UnsupportedError(f"input '{name}' declares no rank: give it one with shapes=")
            return given
        if isinstance(wishes, str) or not isinstance(wishes, Sequence):
            raise ModelError(f"shapes['{name}'] must be a list of dimensions, not {wishes!r}")
        given = (None,) * len(wishes) if given is None else given
        if len(wishes) != len(given):
            raise ModelError(f"shapes gives '{name}' {len(wishes)} axes, but it has {len(given)}")
        chosen = [self._grant(name, a, old, wishes[a]) for a, old in enumerate(given)]
        for axis, (old, new) in enumerate(zip(given, chosen, strict=True)):
            if isinstance(old, int) and not isinstance(new, int):
                self._freed.append((name, axis))
        return chosen

    def _grant(self, name: str, axis: int, old: Dimension, wish: Dimension) -> Dimension:
        if wish is None:
            return old
        if isinstance(wish, str):
            if wish.isidentifier():
                return wish
            if match := _RANGE.fullmatch(wish.strip()):
                low, high = int(match[1]), int(match[2]) if match[2] else None
                if high is None or low < high:
                    self._bounds.append((name, axis, low, high))
                    return old if isinstance(old, str) else None
                if low == high:
                    return low
        else:
            with contextlib.suppress(TypeError):
                if (size := operator.index(wish)) >= -1:
                    return None if size == -1 else size
        raise ModelError(
            f"axis {axis} of shapes['{name}'] must be a size, -1, a name or a range such as "
            f"'1~1024', not {wish!r}"
        )

    def _new_symbol(self, wanted: str, is_declared: bool) -> Size:
        # Python reads names in normal form, so two that differ only otherwise would be one.
        stem = unicodedata.normalize("NFKC", wanted)
        stem = stem if stem.isidentifier() else re.sub(r"\W+", "_", stem, flags=re.ASCII)
        name = stem if stem.isidentifier() else f"_{stem}"
        while (
            name in self.names
            or name in _FUNCTION_NAMES
            or keyword.iskeyword(name)
            or (name in self._spoken_for and not (is_declared and name == wanted))
        ):
            name += "_"
        self.names.add(name)
        return symbol(name)

    def require_bounds(self, facts: Facts, inputs: Sequence[str]) -> None:
        for name, axis, low, high in self._bounds:
            if name in inputs:
                facts.origin = f"input '{name}'"
                size, reason = self.types[name].shape[axis], f"shapes= bounds axis {axis}"
                facts.require(le(low, size), reason)
                if high is not None:
                    facts.require(le(size, high), reason)

    def check_freed(self, facts: Facts) -> None:
        """Refuses a freed size that the graph fixes again."""
        for name, axis in self._freed:
            size = self.types[name].shape[axis]
            if isinstance(fixed := facts.simplify(size), int):
                replay = Facts()
                for guard in facts.guards:
                    replay.require(guard.condition, guard.reason)
                    if not symbols_of(replay.simplify(size)):
                        break
                raise ModelError(
                    f"axis {axis} of input '{name}' cannot be freed: {guard.origin} needs it "
                    f"to be {fixed}, since {guard.reason}"
                )
