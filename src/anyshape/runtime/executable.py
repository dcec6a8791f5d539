"""Loads an image, runs its init once, and calls its main."""

from __future__ import annotations

import ctypes
import math
import struct
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from anyshape.errors import InputError, ModelError
from anyshape.runtime import memory
from anyshape.runtime.abi import ALIGNMENT, Header, Status
from anyshape.runtime.failures import error_for
from anyshape.runtime.fallbacks import run_fallback
from anyshape.runtime.image import Array, Image, Port
from anyshape.runtime.loader import Library
from anyshape.runtime.memory import Block
from anyshape.runtime.pool import pool_of

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

# NumPy's ABI puts the data pointer first in an array object. Native code reads it from there,
# which saves a microsecond for each input.
_DATA_FIELD = object.__basicsize__
# Up to this size, copying a result out is cheaper than handing its block over.
SMALL_OUTPUT_BYTES = 16 * 1024
# Arenas grow by this much more than is asked, so that a growing sequence rarely moves them.
HEADROOM = 0.125


class Executable:
    """Any number of threads may call `run` at once; each gets a frame and memory of its own."""

    def __init__(self, image: Image, threads: int) -> None:
        layout = image.layout
        self._library = Library(*image.code)
        self._main = _Entry(self._library.address("main"))
        self._pool = pool_of(threads, image.pool_code)
        self._pack_inputs = struct.Struct(
            f"{sum(1 + len(p.size_cells) for p in layout.inputs)}q"
        ).pack_into
        self._outputs = [
            (port.cell, port.dtype, slice(port.cell + 2, port.cell + 2 + len(port.size_cells)))
            for port in layout.outputs
        ]
        self._failures, self._arenas = layout.failures, layout.arenas
        self.fallbacks = layout.fallbacks
        self.output_slots = frozenset(port.cell for port in layout.outputs)
        self.recycler = memory.Recycler(len(layout.outputs))
        self._idle: list[_Context] = []

        self.blank_frame = [0] * layout.cells
        self.blank_frame[Header.THREADS] = threads
        self.blank_frame[Header.POOL] = self._pool.address
        self.blank_frame[Header.PARALLEL] = self._pool.parallel
        # Copied, so that the model's file may change or go once it is compiled.
        self._kept = [memory.aligned_copy(array) for array in layout.constants.values()]
        for cell, block in zip(layout.constants, self._kept, strict=True):
            self.blank_frame[cell] = block.address
        memory.MappedPages(layout.constants.values()).drop()
        self._reserve_persistent(layout.persistent)
        self._init(layout.init_constants)

    def _reserve_persistent(self, sizes: dict[int, int]) -> None:
        """One block in order of use, so that prefetching runs from each weight into the next."""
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
        """The most that one call has needed for intermediate tensors."""
        return max((sum(c.frame[slot + 1] for slot in self._arenas) for c in self._idle), default=0)

    @property
    def last_frame(self) -> Sequence[int]:
        """As the latest call left it."""
        return self._idle[-1].frame[:] if self._idle else self.blank_frame

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """`inputs` are contiguous and aligned, and have the ranks and dtypes of the program."""
        if not self._pool.is_running:
            self._pool.start()
        try:
            context = self._idle.pop()
        except IndexError:
            context = _Context(self)
        try:
            frame = context.frame
            cells: list[int] = []
            for array in inputs:
                cells.append(id(array) + _DATA_FIELD)
                cells += array.shape
            self._pack_inputs(frame, _INPUTS_OFFSET, *cells)
            if self._main(context.address):
                raise self._error(context)
            results = []
            for slot, dtype, sizes in self._outputs:
                if frame[slot + 1] <= SMALL_OUTPUT_BYTES:
                    results.append(
                        np.ndarray(frame[sizes], dtype, context.small[slot].array).copy()
                    )
                else:
                    results.append(
                        np.ndarray(frame[sizes], dtype, self.recycler.lend(context.release(slot)))
                    )
            return results
        finally:
            self._idle.append(context)

    def _error(self, context: _Context) -> BaseException:
        frame = context.frame
        if frame[Header.STATUS] == Status.PYTHON_ERROR:
            error = context.raised or KeyboardInterrupt()
        else:
            error = error_for(frame[:], self._failures)
        frame[Header.STATUS], context.raised = Status.OK, None
        for slot in self.output_slots:
            if frame[slot + 1] > SMALL_OUTPUT_BYTES:
                context.release(slot)
        return error


_INPUTS_OFFSET = 8 * int(Header.END)


class _Context:
    """A frame, and the memory behind its slots."""

    def __init__(
        self, executable: Executable, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        self.frame = (ctypes.c_int64 * len(executable.blank_frame))(*executable.blank_frame)
        self.address = ctypes.addressof(self.frame)
        self.raised: BaseException | None = None
        self.small = {slot: memory.allocate(SMALL_OUTPUT_BYTES) for slot in executable.output_slots}
        for slot, block in self.small.items():
            self._fill(slot, block)
        self._blocks: dict[int, Block] = {}  # by address, since native code swaps slots
        self._fallbacks, self._recycler = executable.fallbacks, executable.recycler
        this = weakref.proxy(self)  # no cycle, so memory goes as soon as the model does
        self._callbacks = (
            _Callback(lambda slot, size, keep: this._guarded(this._grow, slot, size, keep)),
            _Callback(lambda number, *_: this._guarded(this._call, number)),
            _Callback(lambda *_: this._guarded(on_progress)),
        )
        for cell, callback in zip(
            (Header.GROW, Header.CALL, Header.PROGRESS), self._callbacks, strict=True
        ):
            self.frame[cell] = ctypes.cast(callback, ctypes.c_void_p).value or 0

    def _fill(self, slot: int, block: Block) -> None:
        self.frame[slot : slot + 2] = [block.address, block.array.size]

    def release(self, slot: int) -> Block:
        """Takes a large output's block away."""
        block = self._blocks.pop(self.frame[slot])
        self._fill(slot, self.small[slot])
        return block

    def _guarded(self, action: Callable[..., None], *arguments: int) -> None:
        """An exception cannot pass through native code, so it waits here."""
        try:
            action(*arguments)
        except BaseException as error:
            self.raised = error
        else:
            self.frame[Header.ANSWERED] = 1

    def _grow(self, slot: int, size: int, keep: int = 0) -> None:
        try:
            block = (
                self._recycler.take(size)
                if slot in self.small
                else memory.allocate(size + int(size * HEADROOM))
            )
        except MemoryError:
            raise InputError(
                f"the inputs lead to a tensor of {size:,} bytes, more than can be allocated"
            ) from None
        if (old := self._blocks.pop(self.frame[slot], None)) and keep:
            block.array[:keep] = old.array[:keep]
        self._blocks[block.address] = block
        self._fill(slot, block)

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
            if result.nbytes > self.frame[port.cell + 1]:
                self._grow(port.cell, result.nbytes)
            if result.size:
                self._view(port)[...] = result
