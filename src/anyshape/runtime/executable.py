"""The CPU executable: loads an image, runs its init once, and calls its main."""

from __future__ import annotations

import contextlib
import ctypes
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from anyshape.errors import InputError, ModelError
from anyshape.runtime import memory, shared_arenas
from anyshape.runtime.abi import ALIGNMENT, INPUTS_OFFSET, Header, Request, Status
from anyshape.runtime.callbacks import Callback
from anyshape.runtime.failures import error_for
from anyshape.runtime.fallbacks import run_fallback
from anyshape.runtime.image import Array, Image, Port
from anyshape.runtime.loader import Library
from anyshape.runtime.memory import Block
from anyshape.runtime.pool import Team, pool_of
from anyshape.runtime.retention import Retention
from anyshape.runtime.system.available_memory import require_room

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)

# NumPy's ABI puts the data pointer first in an array object. Native code reads it from there,
# which saves a microsecond for each input.
_DATA_FIELD = object.__basicsize__
_NO_BLOCK = Block(0, np.empty(0, np.uint8))
# Up to this size, copying a result out is cheaper than handing its block over.
SMALL_OUTPUT_BYTES = 16 * 1024


class Executable:
    """Any number of threads may call `run` at once; each gets a frame and memory of its own."""

    def __init__(self, image: Image, threads: int) -> None:
        layout = image.layout
        self._library = Library(*image.code)
        self._main = _Entry(self._library.address("main"))
        self._pool = pool_of(threads, image.pool_code)
        self._pack_inputs = layout.input_struct().pack_into
        self._outputs = [
            (port.cell, port.dtype, slice(port.cell + 2, port.cell + 2 + len(port.size_cells)))
            for port in layout.outputs
        ]
        self._failures, self.arenas = layout.failures, layout.arenas
        self.fallbacks = layout.fallbacks
        self.output_slots = frozenset(port.cell for port in layout.outputs)
        self.recycler = memory.Recycler(len(layout.outputs))
        self.retention = Retention(self._give_back)
        weakref.finalize(self, shared_arenas.spare.clear)  # or no one might free what it has left
        self._idle: list[_Context] = []
        self._earlier_arena_bytes = 0  # of the contexts that have been given back
        self._earlier_frame: Sequence[int] | None = None

        self.blank_frame = [0] * layout.cells
        self.blank_frame[Header.THREADS] = threads
        self.blank_frame[Header.POOL] = self._pool.address
        self.blank_frame[Header.PARALLEL] = self._pool.parallel
        try:
            # Copied, so that the model's file may change or go once it is compiled.
            self._kept = [memory.aligned_copy(array) for array in layout.constants.values()]
            for cell, block in zip(layout.constants, self._kept, strict=True):
                self.blank_frame[cell] = block.address
            memory.MappedPages(layout.constants.values()).drop()
            self._reserve_persistent(layout.persistent)
        except MemoryError as error:
            raise ModelError(f"the model's constants do not fit in memory: {error}") from None
        self._init(layout.init_constants)
        self.retention = Retention(self._give_back)  # init's memory is gone

    def _reserve_persistent(self, sizes: dict[int, int]) -> None:
        """Allocates init's results, such as packed weights, as one block in order of use.

        Prefetching then runs from each weight into the next.
        """
        self._kept.append(memory.allocate(sum(size + ALIGNMENT for size in sizes.values())))
        address = self._kept[-1].address
        for cell, size in sizes.items():
            self.blank_frame[cell] = address
            address += size + -size % ALIGNMENT

    def _init(self, constants: dict[int, Array]) -> None:
        context = _Context(self, memory.MappedPages(constants.values()).drop)
        arrays = [np.ascontiguousarray(array) for array in constants.values()]
        for cell, array in zip(constants, arrays, strict=True):
            context.frame[cell] = array.ctypes.data
        self._pool.start()
        if _Entry(self._library.address("init"))(context.address):
            error = self._error(context)
            raise ModelError(str(error)) if isinstance(error, InputError) else error

    @property
    def arena_bytes(self) -> int:
        """The most bytes that one call has needed for intermediate tensors."""
        idle = (sum(c.frame[slot + 1] for slot in self.arenas) for c in self._idle[:])
        return max([self._earlier_arena_bytes, *idle])

    @property
    def last_frame(self) -> Sequence[int]:
        """The frame as the latest call left it."""
        latest = self._idle[-1:]
        return latest[0].frame[:] if latest else self._earlier_frame or self.blank_frame

    def _give_back(self) -> None:
        """Frees the idle contexts and the recycled outputs.

        A running call keeps its context, which ends up in the old list and so is freed as well.
        """
        self._earlier_arena_bytes, self._earlier_frame = self.arena_bytes, self.last_frame
        self._idle, self.recycler = [], memory.Recycler(len(self._outputs))
        shared_arenas.spare.clear()

    def run(self, inputs: Sequence[Array], openmp: ctypes.CDLL | None = None) -> list[Array]:
        """`inputs` are contiguous and aligned, and have the ranks and dtypes of the program.

        With `openmp`, its threads do the work.
        """
        if not self._pool.is_running:
            self._pool.start()
        idle = self._idle
        try:
            context = idle.pop()
        except IndexError:
            context = _Context(self)
        frame = context.frame
        try:
            cells: list[int] = []
            for array in inputs:
                cells.append(id(array) + _DATA_FIELD)
                cells += array.shape
            self._pack_inputs(frame, INPUTS_OFFSET, *cells)
            if self._run_on(context, openmp) if openmp else self._main(context.address):
                raise self._error(context)
            results = []
            try:
                for slot, dtype, sizes in self._outputs:
                    if frame[slot + 1] <= SMALL_OUTPUT_BYTES:
                        small = context.small[slot].array
                        results.append(np.ndarray(frame[sizes], dtype, small).copy())
                    else:
                        lent = context.recycler.lend(context.release(slot))
                        results.append(np.ndarray(frame[sizes], dtype, lent))
            except ValueError:  # it has no elements, but its other sizes overflow
                raise InputError(f"NumPy has no array of the shape {frame[sizes]}") from None
            return results
        except BaseException:
            if frame[Header.STATUS]:  # an interrupt came before the context was put right
                idle = []
            raise
        finally:
            if self.retention.is_watching:
                self._put_back_watched(context, idle)
            else:
                idle.append(context)

    def _run_on(self, context: _Context, openmp: ctypes.CDLL) -> int:
        if context.team is None:
            context.team = Team(self._pool, openmp, self._library.address("main"), context.address)
        context.frame[Header.POOL] = context.team.pool_address
        try:
            return context.team.run()
        finally:
            context.frame[Header.POOL] = self._pool.address

    def _put_back_watched(self, context: _Context, idle: list[_Context]) -> None:
        largest, context.frame[Header.LARGEST] = context.frame[Header.LARGEST], 0
        if shared_arenas.is_on.get():
            held = {slot: context.frame[slot + 1] for slot in self.arenas if context.frame[slot]}
            self._earlier_arena_bytes = max(self._earlier_arena_bytes, sum(held.values()))
            shared_arenas.spare += map(context.release, held)
        idle.append(context)
        self.retention.note_call(largest)

    def _error(self, context: _Context) -> BaseException:
        frame = context.frame
        for slot in self.output_slots:
            if frame[slot + 1] > SMALL_OUTPUT_BYTES:
                context.release(slot)
        if frame[Header.STATUS] == Status.PYTHON_ERROR:
            error = context.callback.take_error()
        else:
            error = error_for(frame[:], self._failures)
        frame[Header.STATUS] = Status.OK
        return error


class _Context:
    """An execution context: a frame, and the memory behind its slots."""

    def __init__(
        self, executable: Executable, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self.frame = (ctypes.c_int64 * len(executable.blank_frame))(*executable.blank_frame)
        self.address = ctypes.addressof(self.frame)
        self.small = {slot: memory.allocate(SMALL_OUTPUT_BYTES) for slot in executable.output_slots}
        for slot, block in self.small.items():
            self._fill(slot, block)
        self._blocks: dict[int, Block] = {}  # by address, since native code swaps slots
        self._fallbacks, self._on_progress = executable.fallbacks, on_progress
        self.recycler, self._retention = executable.recycler, executable.retention
        self._arenas = executable.arenas
        self.team: Team | None = None
        self.callback = Callback(self.frame, self)

    def _fill(self, slot: int, block: Block) -> None:
        self.frame[slot : slot + 2] = [block.address, block.array.size]

    def release(self, slot: int) -> Block:
        """Takes a slot's block away. In this order, an interrupt leaves no stale address."""
        address = self.frame[slot]
        self._fill(slot, self.small.get(slot, _NO_BLOCK))
        return self._blocks.pop(address)

    def answer(self, request: int, first: int, second: int, third: int) -> None:
        if request == Request.GROW:
            self._grow(first, second, third)
        elif request == Request.CALL:
            self._call(first)
        else:
            self._on_progress()

    def _grow(self, slot: int, size: int, keep: int = 0) -> None:
        before, is_output = self.frame[slot], slot in self.small
        # The old block and the new need not fit side by side.
        if not keep and before in self._blocks:
            self.release(slot)
        block = self.recycler.take(size) if is_output else self._shared_arena(slot, size)
        block = block or self._allocate(size, memory.capacity_for(size, is_output))
        old = self._blocks.get(before)
        if old and keep:
            block.array[:keep] = old.array[:keep]
        self._blocks[block.address] = block
        self._fill(slot, block)
        if old:
            del self._blocks[before]

    def _shared_arena(self, slot: int, size: int) -> Block | None:
        if block := shared_arenas.take(size) if slot in self._arenas else None:
            self._retention.note_allocation(block.array.size)
        return block

    def _allocate(self, size: int, wanted: int) -> Block:
        held = sum(block.array.size for block in self._blocks.values())
        for capacity in (wanted, size):
            with contextlib.suppress(MemoryError):
                require_room(capacity, held)
                block = memory.allocate(capacity)
                self._retention.note_allocation(capacity)
                return block
        self.frame[Header.LARGEST] = held  # a refused size says nothing about what to keep
        raise InputError(
            f"the inputs lead to a tensor of {size:,} bytes, more than can be allocated"
        )

    def _view(self, port: Port) -> Array:
        shape = [self.frame[cell] for cell in port.size_cells]
        size = math.prod(shape) * port.dtype.itemsize
        data = (ctypes.c_char * size).from_address(self.frame[port.cell]) if size else b""
        return np.ndarray(shape, port.dtype, memoryview(data))

    def _call(self, number: int) -> None:
        call = self._fallbacks[number]
        results = run_fallback(call, [self._view(port).copy() for port in call.operands])
        for port, result in zip(call.results, results, strict=True):
            for cell, size in zip(port.size_cells, result.shape, strict=True):
                self.frame[cell] = size
            self.frame[Header.LARGEST] = max(self.frame[Header.LARGEST], result.nbytes)
            if result.nbytes > self.frame[port.cell + 1]:
                self._grow(port.cell, result.nbytes)
            if result.size:
                self._view(port)[...] = result
