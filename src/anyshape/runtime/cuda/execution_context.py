"""An execution context: a frame, its memory and CUDA graphs, for one call at a time on a stream."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from anyshape.errors import InputError
from anyshape.runtime import loader
from anyshape.runtime.abi import INPUTS_OFFSET, Header, Request, Status
from anyshape.runtime.callbacks import Callback
from anyshape.runtime.cuda.abi import NATIVE_CALLS, QUEUE, CudaImage, Queue
from anyshape.runtime.cuda.arrays import ALIGNMENT, Argument, Library, OnDevice
from anyshape.runtime.cuda.driver import Allocation, Gpu, MappedMemory
from anyshape.runtime.cuda.graphs import CallPlan, Graph, PlanCache
from anyshape.runtime.failures import error_for
from anyshape.runtime.fallbacks import run_fallback
from anyshape.runtime.image import Array, Port

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)

# Memory that is kept between calls is over-allocated by this fraction, so that it rarely grows
# again.
_OVERALLOCATION = 0.25
_LARGEST_REQUEST = 2**52


class Loaded:
    """An image whose code is loaded. It is all that execution contexts share."""

    def __init__(self, image: CudaImage, gpu: Gpu) -> None:
        layout = image.layout
        self.image, self.gpu = image, gpu
        self._library = loader.Library(*image.code)
        self.init, self.run, self.add_nodes = (
            _Entry(self._library.address(name)) for name in ("start", "run", "add_nodes")
        )
        handles = [gpu.load(self, cubin) for cubin in image.cubins]
        self.functions = (ctypes.c_int64 * len(handles))(*handles)
        self.blank_frame = [0] * layout.cells
        self.weights: list[Allocation] = []
        self.failure_bytes = 16 * (Status.FIRST_FAILURE + len(layout.failures))
        self.pack_inputs = layout.input_struct().pack_into
        self.output_slots = {port.cell for port in layout.outputs}


class ExecutionContext:
    """For a call that is being captured, kernels write their failures to `unwatched`."""

    def __init__(
        self, loaded: Loaded, arrays: Library, stream: int, unwatched: MappedMemory | None = None
    ) -> None:
        image, gpu = loaded.image, loaded.gpu
        self._loaded, self._arrays, self._stream = loaded, arrays, stream
        self._plans = PlanCache()
        self._owners: dict[int, Any] = {}  # by address, since native code swaps slots
        self._staged: dict[int, tuple[Any, int, int]] = {}  # by input: owner, address, bytes
        self._table = np.zeros(len(image.layout.parameter_bytes), np.int64)
        self._frame = (ctypes.c_int64 * len(loaded.blank_frame))(*loaded.blank_frame)
        self._address = ctypes.addressof(self._frame)
        self._scalars = (ctypes.c_int64 * len(image.layout.inputs))()
        self._scalars_address = ctypes.addressof(self._scalars)
        self._records = (ctypes.c_int64 * (max(image.most_launches, 1) * image.record_cells))()
        queue = self._queue = (ctypes.c_int64 * (Queue.DRIVER + len(NATIVE_CALLS)))()
        queue[Queue.CONTEXT], queue[Queue.STREAM] = gpu.context, stream
        queue[Queue.FUNCTIONS] = ctypes.addressof(loaded.functions)
        queue[Queue.RECORDS] = ctypes.addressof(self._records)
        queue[Queue.DRIVER :] = [gpu.driver.address(name) for name in NATIVE_CALLS]
        self._failures = unwatched or MappedMemory(gpu, loaded.failure_bytes)
        queue[Queue.FAILURES_ON_DEVICE] = self._failures.on_device
        if not unwatched:
            queue[Queue.FAILURES] = self._failures.address
            queue[Queue.WAITS] = image.must_wait or not arrays.has_device_arrays
        self._frame[QUEUE] = ctypes.addressof(queue)
        self._callback = Callback(self._frame, self)

    @property
    def arena_bytes(self) -> int:
        return sum(self._frame[slot + 1] for slot in self._loaded.image.layout.arenas)

    @property
    def is_reusable(self) -> bool:
        """False if an interrupt came between a failure and its report."""
        return not self._frame[Header.STATUS]

    def init(self) -> None:
        if self._loaded.init(self._address, None):
            raise self._error()

    def run(self, inputs: Sequence[Argument]) -> list[Any]:
        key = self._bind(inputs)
        if (plan := self._plans.recall(key)) is None:
            return self._run_afresh(key)
        frame, address_of, results = self._frame, self._arrays.address_of, []
        for slot, make in plan.outputs:  # allocating here spares native code the callbacks
            results.append(result := make())
            frame[slot], frame[slot + 1] = address_of(result), _LARGEST_REQUEST
        graph = plan.graph or self._graph_if_hot(plan)
        if self._loaded.run(self._address, graph and graph.address):
            raise self._error()
        return results or list(map(self._fetch, self._loaded.image.layout.outputs))

    def _run_afresh(self, key: Hashable) -> list[Any]:
        frame, arrays, image = self._frame, self._arrays, self._loaded.image
        ports = image.layout.outputs
        leaving = ports if arrays.has_device_arrays else []  # NumPy's results are copies
        for port in leaving:
            frame[port.cell] = frame[port.cell + 1] = 0
        try:
            if self._loaded.run(self._address, None):
                raise self._error()
            if image.is_fixed:
                outputs = [(p.cell, arrays.maker(self._shape(p), p.dtype)) for p in leaving]
                self._plans.remember(key, CallPlan(outputs, self._queue[Queue.COUNT]))
            return list(map(self._handed_over if leaving else self._fetch, ports))
        finally:
            for port in leaving:
                self._owners.pop(frame[port.cell], None)

    def _bind(self, inputs: Sequence[Argument]) -> Hashable:
        """Puts the inputs in the frame. Calls with equal keys have equal sizes and launches."""
        host_inputs = self._loaded.image.host_inputs
        cells: list[int] = []
        key: list[Any] = []
        for number, given in enumerate(inputs):
            if isinstance(given, int):
                self._scalars[number] = given
                cells.append(self._scalars_address + 8 * number)
                key.append(given)
                continue
            if self._table.size and number == len(inputs) - 1:
                cells.append(self._bind_parameters(given, len(inputs)))
            elif number in host_inputs:  # it has one element, of at most eight bytes
                key.append(data := given.tobytes()[:8])
                cells.append(self._scalars_address + 8 * number)
                ctypes.memmove(cells[-1], data, len(data))
            elif isinstance(given, OnDevice):
                cells.append(given.address)
            else:
                cells.append(self._stage(number, given))
            cells += given.shape
            key += given.shape
        self._loaded.pack_inputs(self._frame, INPUTS_OFFSET, *cells)
        return tuple(key)

    def _bind_parameters(self, table: Argument, first: int) -> int:
        """Returns the address of a table in which misaligned parameters have aligned copies.

        Those are staged as the inputs from number `first` on.
        """
        if not isinstance(table, np.ndarray) or table.shape != self._table.shape:
            raise InputError(f"the parameters' addresses must be {self._table.size} on the host")
        self._table[:] = table
        for number in np.flatnonzero(table % ALIGNMENT).tolist():
            size = self._loaded.image.layout.parameter_bytes[number]
            self._table[number] = copy = self._staging(first + number, size)
            self._copy("DtoD", copy, int(table[number]), size)
        return self._table.ctypes.data

    def _graph_if_hot(self, plan: CallPlan) -> Graph | None:
        if not plan.is_hot():
            return None

        def add_nodes(cells: int) -> None:
            if self._loaded.add_nodes(self._address, cells):
                raise self._error()

        graph = Graph(self._loaded.gpu, plan.launches, self._loaded.image.record_cells)
        graph.build(add_nodes, modules=self._loaded)
        plan.graph = graph
        return graph

    def _shape(self, port: Port) -> tuple[int, ...]:
        return tuple(self._frame[cell] for cell in port.size_cells)

    def _handed_over(self, port: Port) -> Any:
        owner, shape = self._owners.get(self._frame[port.cell]), self._shape(port)
        if owner is None:  # it is empty
            return self._arrays.maker(shape, port.dtype)()
        return self._arrays.view(owner, shape, port.dtype)

    def _copy(self, direction: str, target: int, source: int, size: int) -> None:
        """Copies on the stream. If the source is not pinned, the driver has read it on return."""
        if size:
            with self._loaded.gpu.current() as driver:
                driver.call(f"cuMemcpy{direction}Async_v2", target, source, size, self._stream)
                if direction == "DtoH":
                    driver.call("cuStreamSynchronize", self._stream)

    def _fetch(self, port: Port) -> Array:
        array = np.empty(self._shape(port), port.dtype)
        self._copy("DtoH", array.ctypes.data, self._frame[port.cell], array.nbytes)
        return array

    def _upload(self, address: int, array: Array) -> None:
        """Copies an array to the GPU, and waits unless the run ends by waiting.

        The caller may write to its array next, and the array may be in pinned memory.
        """
        self._copy("HtoD", address, array.ctypes.data, array.nbytes)
        if self._arrays.has_device_arrays:
            with self._loaded.gpu.current() as driver:
                driver.call("cuStreamSynchronize", self._stream)

    def _stage(self, number: int, array: Array) -> int:
        self._upload(address := self._staging(number, array.nbytes), array)
        return address

    def _staging(self, number: int, size: int) -> int:
        if number not in self._staged or self._staged[number][2] < size:
            self._staged.pop(number, None)
            self._staged[number] = self._allocate(size, _OVERALLOCATION)
        return self._staged[number][1]

    def _allocate(self, size: int, overallocation: float) -> tuple[Any, int, int]:
        for capacity in dict.fromkeys([size + int(size * overallocation), size]):
            if capacity < _LARGEST_REQUEST:
                try:
                    return *self._arrays.allocate(capacity), capacity
                except MemoryError:
                    pass
        self._plans.clear()  # memory has been given up, and a replay must find all in place
        raise InputError(
            f"the inputs lead to a tensor of {size:,} bytes, more than the GPU has free"
        )

    def _grow(self, slot: int, size: int, keep: int = 0) -> None:
        frame, before = self._frame, self._frame[slot]
        if not keep:  # so that the old block and the new one need not fit side by side
            self._owners.pop(before, None)
            frame[slot] = frame[slot + 1] = 0
        leaves = self._arrays.has_device_arrays and slot in self._loaded.output_slots
        owner, address, capacity = self._allocate(size, 0 if leaves else _OVERALLOCATION)
        if keep:
            self._copy("DtoD", address, before, keep)
            del self._owners[before]
        self._owners[address] = owner
        frame[slot], frame[slot + 1] = address, capacity

    def _call(self, number: int) -> None:
        call = self._loaded.image.layout.fallbacks[number]
        results = run_fallback(call, list(map(self._fetch, call.operands)))
        for port, result in zip(call.results, results, strict=True):
            for cell, size in zip(port.size_cells, result.shape, strict=True):
                self._frame[cell] = size
            if result.nbytes > self._frame[port.cell + 1]:
                self._grow(port.cell, result.nbytes)
            self._upload(self._frame[port.cell], np.ascontiguousarray(result))

    def answer(self, request: int, first: int, second: int, third: int) -> None:
        if request == Request.GROW:
            self._grow(first, second, third)
        else:
            self._call(first)

    def _error(self) -> BaseException:
        frame, loaded = self._frame, self._loaded
        if code := self._queue[Queue.ERROR]:
            error: BaseException = loaded.gpu.driver.error("running the model", code)
        elif frame[Header.STATUS] == Status.PYTHON_ERROR:
            error = self._callback.take_error()
        else:
            error = error_for(frame[:], loaded.image.layout.failures)
        frame[Header.STATUS], self._queue[Queue.ERROR] = Status.OK, 0
        return error
