"""Routines: Triton functions with their launch conditions. A kernel becomes one or more."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from anyshape.backends.triton.scalars import memory_type
from anyshape.backends.triton.source import Function
from anyshape.backends.triton.values import I32, I64, Type, Value
from anyshape.dims import Atom, Call, Size, Symbol, product
from anyshape.dims.functions import FUNCTIONS, map_atoms
from anyshape.dims.prover import Interval, Prover
from anyshape.loops import Axis, Buffer, Failure, Kernel, When
from anyshape.loops.listing import Listing
from anyshape.target import Device

# Room above an index for the lanes of a block that hang over its end.
_LARGEST_INT32_INDEX = 2**31 - 2**20


class Tuning(NamedTuple):
    warps: int = 4
    stages: int = 1  # blocks of a loop's loads that are in flight
    registers: int | None = None  # the most that a thread may have
    contracts: bool = False  # a multiplication and an addition may round once
    flushes: bool = False  # math functions may take subnormal numbers for zero


@dataclass(frozen=True)
class Routine:
    """A Triton function, launched if `when` holds and `programs` is positive.

    Its parameters are the kernel's buffers, its sizes, and a record for each of its failures.
    `when` and `programs` are over `sizes`, which stand for the kernel's.
    """

    name: str
    source: str
    signature: dict[str, str]
    sizes: tuple[Symbol, ...]
    programs: Size
    when: When
    tuning: Tuning


@dataclass(frozen=True)
class WrittenRoutines(Kernel):
    """An operator's own kernel for a device. Its listing has the arguments in this order."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Atom, ...]
    failures: tuple[Failure, ...]
    routines: tuple[Routine, ...]


class _Bounds(Prover):
    """A prover that ignores the bounds of one launch's symbols, since launches share a routine."""

    def atom_interval(self, atom: Atom) -> Interval:
        return self._ranges[atom] if atom in self._ranges else super().atom_interval(atom)


class Scene:
    """What all routines of one kernel know: its arguments, their ranges, and the device."""

    def __init__(
        self, listing: Listing, ranges: Sequence[Interval], device: Device, written: Set[Buffer]
    ) -> None:
        self.listing, self.device, self.written = listing, device, written
        # Formulas are built over these, so that they never look inside a size that the host passes.
        self.stand_ins = {
            atom: Symbol.named(f"size{n}", None, None, born=-1)
            for n, atom in enumerate(listing.sizes)
        }
        known: dict[Atom, Interval] = dict(zip(listing.sizes, ranges, strict=True))
        known |= {self.stand_ins[atom]: interval for atom, interval in known.items()}
        self.interval = _Bounds(known, []).interval

    def opaque(self, size: Size) -> Size:
        def replace(atom: Atom) -> Size:
            if isinstance(atom, Call) and atom not in self.stand_ins:
                return FUNCTIONS[atom.function](*map(self.opaque, atom.args))
            return self.stand_ins.get(atom, atom).size

        return map_atoms(size, replace)

    def count(self, axes: Sequence[Axis]) -> Size:
        return self.opaque(product(axis.extent for axis in axes))

    def most(self, axes: Sequence[Axis]) -> float:
        """An upper bound on the points of `axes`; infinite if there is none."""
        return self.interval(self.count(axes)).high

    def index_type(self, size: Size) -> Type:
        low, high = self.interval(size)
        return I32 if max(-low, high) <= _LARGEST_INT32_INDEX else I64

    def unproved(self, when: Sequence[Size]) -> When:
        return tuple(size for size in dict.fromkeys(when) if self.interval(size).low < 0)

    def is_possible(self, when: Sequence[Size]) -> bool:
        return all(self.interval(size).high >= 0 for size in when)


class Writer:
    """Builds one routine, whose blocks have `rank` dimensions.

    `multiples` has, for some of the scene's stand-ins, a number that divides them.
    """

    def __init__(
        self, scene: Scene, name: str, rank: int, multiples: Mapping[Atom, int] | None = None
    ) -> None:
        self.scene, self.rank = scene, rank
        fn = self.fn = Function(name, scene.device.is_gpu)
        listing = scene.listing
        self.pointers: dict[Buffer, Value] = {
            buffer: fn.parameter("buffer", n, memory_type(buffer.dtype).pointer)
            for n, buffer in enumerate(listing.buffers)
        }
        self.sizes: dict[Atom, Value] = {}
        for n, (atom, stand_in) in enumerate(scene.stand_ins.items()):
            multiple = (multiples or {}).get(stand_in, 1)
            size = fn.parameter("size", n, I64) // multiple * multiple
            self.sizes[atom] = self.sizes[stand_in] = size
        self.records: dict[Failure, Value] = {
            failure: fn.parameter("failure", n, I64.pointer)
            for n, failure in enumerate(listing.failures)
        }
        self.programs: Size = 1

    def finish(self, when: Sequence[Size] = (), **tuning: Any) -> Routine:
        fn, scene = self.fn, self.scene
        signature = {parameter.name: parameter.type.signature for parameter in fn.parameters}
        sizes, needed = tuple(scene.stand_ins.values()), scene.unproved([*map(scene.opaque, when)])
        return Routine(
            fn.name,
            str(fn),
            signature,
            sizes,
            scene.opaque(self.programs),
            needed,
            Tuning(**tuning),
        )


def fitted(most: float, limit: int, least: int = 1) -> int:
    """The smallest power of two that covers `most`, within `[least, limit]`."""
    return limit if most >= limit else max(1 << (math.ceil(max(most, 1)) - 1).bit_length(), least)
