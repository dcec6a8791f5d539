"""An operator's kernel for a GPU or an NPU: routines over blocks, through the Triton builder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from anyshape import dims, graph
from anyshape.backends.triton.points import Point
from anyshape.backends.triton.routines import Routine, Scene, Writer, WrittenRoutines, fitted
from anyshape.backends.triton.scalars import memory_type
from anyshape.backends.triton.values import I64, Operand, Value, common_shape
from anyshape.dims import Atom, Expr, Size
from anyshape.graph import Array, TensorType
from anyshape.kit.declarations import Call
from anyshape.loops import Buffer, Failure
from anyshape.loops.listing import Listing
from anyshape.primitives.control import WrittenKernel
from anyshape.target import Device
from anyshape.tiling.blocks import VECTOR_BYTES, fitting_elements
from anyshape.tiling.shares import Shares
from anyshape.tiling.targets import Target

_Plan = TypeVar("_Plan")


class Program(Point):
    """One routine. Offsets are int64 values, and loads stay where they are written."""

    def long(self, size: Size, multiple: int = 1) -> Value:
        """Triton makes wide accesses only if it can see what `size` is a multiple of."""
        return self.size(size, I64) // multiple * multiple

    def line(self, lanes: int, dimension: int = -1) -> Value:
        """`0, 1, ..., lanes - 1`; a scalar if there is one lane."""
        if lanes == 1:
            return self.fn.constant(0, I64)
        return self.fn.lanes(lanes, dimension % self.writer.rank, self.writer.rank).to(I64)

    @contextmanager
    def grid(self, *counts: Size) -> Iterator[list[Value]]:
        """A program for each combination. The last number varies fastest."""
        with self.program(dims.product(counts)) as number:
            rest, numbers = number, []
            for count in reversed(counts[1:]):
                divisor = self.size(count, number.type)
                rest, own = rest // divisor, rest % divisor
                numbers.append(own.to(I64))
            yield [rest.to(I64), *reversed(numbers)]

    @contextmanager
    def tasks(self, shares: Shares, task_units: Size = 1) -> Iterator[tuple[Value, Value]]:
        """A loop over the tasks of each core's share: the first unit of one, and its length."""
        (first, end), step = self.share(shares), self.long(task_units)
        with self.fn.loop(first, end, step) as start:
            yield start, self.fn.map("tl.minimum", end - start, step)

    @contextmanager
    def steps(self, stop: Value, lanes: int, dimension: int = -1) -> Iterator[tuple[Value, Value]]:
        """A loop over the positions below `stop`, and which lanes of a step hold one."""
        with self.fn.loop(0, (stop + (lanes - 1)) // lanes) as step:
            positions = self.line(lanes, dimension) + step * lanes
            yield positions, positions < stop

    def load(self, buffer: Buffer, offset: Operand, mask: Value | None = None) -> Value:
        return self.fn.load(self.writer.pointers[buffer] + offset, mask, stays_here=True)

    def store(
        self,
        buffer: Buffer,
        offset: Operand,
        value: Operand,
        mask: Value | None = None,
        is_streamed: bool = False,
    ) -> None:
        """What `is_streamed` leaves the cache to what is read more than once."""
        type = memory_type(buffer.dtype)
        number = value.to(type) if isinstance(value, Value) else self.fn.constant(value, type)
        hints = {"eviction_policy": "evict_first"} if is_streamed and self.fn.for_gpu else {}
        self.fn.store(self.writer.pointers[buffer] + offset, number, mask, **hints)

    def add_to(self, buffer: Buffer, offset: Value, value: Value, mask: Value) -> Value:
        """Atomically; returns what was there before."""
        place = self.writer.pointers[buffer] + offset
        return self.fn.atomic("add", place, value.spread(common_shape(place, value)), mask)

    def gather(self, block: Value, places: Value) -> Value:
        """The elements of a line at `places`, all of which must be inside it."""
        return self.fn.call("tl.gather", block.type, places.shape, block, places, 0)

    def running_sum(self, block: Value, dimension: int = -1) -> Value:
        return self.fn.call(
            "tl.cumsum", block.type, block.shape, block, dimension % self.writer.rank
        )


class DeviceKernel:
    """Buffers, failures and plans are declared before the first routine. Routines run in order."""

    def __init__(self, call: Call, results: Sequence[TensorType], device: Device) -> None:
        self._call, self._facts, self.device, self.types = call, call.builder.facts, device, results
        self.results = tuple(Buffer(result.dtype) for result in results)
        self._operands: dict[graph.Value, Buffer] = {}
        self._workspaces: dict[Buffer, Size] = {}
        self._failures: list[Failure] = []
        self._passed: dict[Atom, None] = {}
        self._routines: list[Routine] = []
        self._scene: Scene | None = None

    def reads(self, tensor: graph.Value) -> Buffer:
        return self._operands.setdefault(tensor, Buffer(tensor.dtype))

    def workspace(self, dtype: Any, count: Size) -> Buffer:
        buffer = Buffer(np.dtype(dtype))
        self._workspaces[buffer] = count * buffer.dtype.itemsize
        return buffer

    def failure(self, reason: str) -> Failure:
        self._failures.append(Failure(self._facts.origin, reason, ()))
        return self._failures[-1]

    @property
    def target(self) -> Target:
        """What an NPU's plans are made for."""
        return Target.named(self.device.name, self.device.cores)

    def passed(self, plan: _Plan) -> _Plan:
        """`plan` as the routines' arguments: the host computes its sizes for each call.

        A plan is a size, or a named tuple of plans. Anything else stays as it is.
        """
        if isinstance(plan, tuple):
            return type(plan)(*map(self.passed, plan))
        if not isinstance(plan, Expr):
            return plan
        argument = dims.opaque(plan)
        self._passed |= dict.fromkeys(dims.atoms_of(argument))
        return cast(_Plan, argument)

    def lanes(self, count: Size, on_gpu: int, element_bytes: int = 4, least: int = 2) -> int:
        """Of a block for `count` elements. On an NPU, as many as fit at `element_bytes` each."""
        limit = (
            on_gpu
            if self.device.is_gpu
            else fitting_elements(self.device.buffer_bytes, element_bytes)
        )
        return fitted(self._facts.interval(count).high, limit, least)

    def alignments(self, element_bytes: int, *sizes: Size) -> list[tuple[int, list[Size]]]:
        """What `sizes` are multiples of in each variant of a routine, and when it is launched."""
        if not self.device.is_gpu:
            return [(1, [])]
        multiple = VECTOR_BYTES // element_bytes
        rest = dims.total(dims.mod(size, multiple) for size in sizes)
        return [(multiple, [-rest]), (1, [rest - 1])]

    @property
    def scene(self) -> Scene:
        if self._scene is None:
            sizes = [size for result in self.types for size in result.shape]
            for given in self._call._arguments.values():
                sizes += getattr(given, "shape", [given] if isinstance(given, Expr) else [])
            found = {symbol for size in sizes for symbol in dims.symbols_of(size)}
            atoms = (*sorted(found, key=lambda symbol: symbol.order), *self._passed)
            buffers = (*self._operands.values(), *self.results, *self._workspaces)
            ranges = [self._facts.interval(atom.size) for atom in atoms]
            listing = Listing("", buffers, atoms, tuple(self._failures))
            self._scene = Scene(listing, ranges, self.device, set())
        return self._scene

    @contextmanager
    def routine(
        self, name: str, rank: int, when: Sequence[Size] = (), **tuning: Any
    ) -> Iterator[Program]:
        """It is launched where no size of `when` is negative. Its blocks have `rank` dimensions."""
        writer = Writer(self.scene, name, rank)
        yield Program(writer)
        if self.scene.is_possible([*when, writer.programs - 1]):
            self._routines.append(writer.finish(when, **tuning))

    def emit(
        self, reference: Callable[..., Sequence[Array]], reference_operands: Sequence[graph.Value]
    ) -> Sequence[graph.Value]:
        listing = self.scene.listing
        kernel = WrittenRoutines(
            listing.buffers, listing.sizes, listing.failures, tuple(self._routines)
        )
        op = WrittenKernel(
            types=tuple(self.types),
            learned=(),
            kernel=kernel,
            buffers=listing.buffers,
            workspace_bytes=tuple(self._workspaces.values()),
            sizes=tuple(atom.size for atom in listing.sizes),
            reads=len(self._operands),
            reference=reference,
        )
        return self._call.builder.emit_control(op, *self._operands, *reference_operands)
