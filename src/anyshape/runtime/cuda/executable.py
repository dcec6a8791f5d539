"""The GPU executable: loads an image, runs its init once, and calls main on the caller's stream."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from anyshape.errors import Error, InputError, ModelError
from anyshape.runtime import memory
from anyshape.runtime.cuda.abi import CudaImage
from anyshape.runtime.cuda.arrays import Argument, Library, OnDevice, library
from anyshape.runtime.cuda.driver import PER_THREAD_STREAM, Allocation, Gpu, MappedMemory
from anyshape.runtime.cuda.execution_context import ExecutionContext, Loaded
from anyshape.runtime.image import Array

_MOST_STREAMS = 8  # the most streams that keep an idle arena
_WEIGHT_ALIGNMENT = 256


class CudaExecutable:
    """Any number of threads may call `run` at once, on any streams.

    An execution context's memory is only ever used on one stream, whose order makes reuse safe.
    """

    def __init__(self, image: CudaImage, gpu: Gpu) -> None:
        layout = image.layout
        self.fallbacks, self._gpu, self._host = layout.fallbacks, gpu, library(Library, gpu)
        self._loaded = loaded = Loaded(image, gpu)
        self._idle: dict[Hashable, list[ExecutionContext]] = {}
        # No memory can be pinned while a stream is captured.
        self._unwatched = MappedMemory(gpu, loaded.failure_bytes)
        loaded.weights += [self._upload(layout.constants), self._reserve(layout.persistent)]
        only_for_init = self._upload(
            {cell: x for cell, x in layout.init_constants.items() if cell not in layout.constants}
        )
        try:
            ExecutionContext(loaded, self._host, PER_THREAD_STREAM).init()
        except InputError as error:
            raise ModelError(str(error)) from None
        del only_for_init

    def _reserve(self, sizes: dict[int, int]) -> Allocation:
        """Allocates one block for all the sizes, and puts their addresses in the frame."""
        rounded = [size + -size % _WEIGHT_ALIGNMENT for size in sizes.values()]
        try:
            block = Allocation(self._gpu, sum(rounded))
        except MemoryError:
            raise Error(f"the GPU has no room for {sum(rounded):,} bytes of weights") from None
        address = block.address
        for cell, size in zip(sizes, rounded, strict=True):
            self._loaded.blank_frame[cell] = address
            address += size
        return block

    def _upload(self, constants: dict[int, Array]) -> Allocation:
        block = self._reserve({cell: array.nbytes for cell, array in constants.items()})
        with self._gpu.current() as driver:
            for cell, given in constants.items():
                if (array := np.ascontiguousarray(given)).size:
                    copy = self._loaded.blank_frame[cell], array.ctypes.data, array.nbytes
                    driver.call("cuMemcpyHtoDAsync_v2", *copy, PER_THREAD_STREAM)
                    driver.call("cuStreamSynchronize", PER_THREAD_STREAM)
        memory.MappedPages(constants.values()).drop()
        return block

    @property
    def arena_bytes(self) -> int:
        contexts = [context for idle in list(self._idle.values()) for context in list(idle)]
        return max((context.arena_bytes for context in contexts), default=0)

    def run(self, inputs: Sequence[Argument]) -> list[Any]:
        """The results are arrays of the library of the first input that is on the GPU."""
        on_device = [given for given in inputs if type(given) is OnDevice]
        if not on_device:
            return self.run_with(self._host, inputs)
        arrays, foreign = on_device[0].library, on_device[0].foreign
        if not any(given.is_lent or given.library is not arrays for given in on_device):
            return self.run_with(arrays, inputs)
        results = self.run_with(arrays, inputs := [_adopted(given, arrays) for given in inputs])
        with self._gpu.current() as driver:  # a lender may reuse its memory once it has it back
            driver.call("cuStreamSynchronize", arrays.stream())
        return [foreign.from_dlpack(result) for result in results] if foreign else results

    def run_with(self, arrays: Library, inputs: Sequence[Argument]) -> list[Any]:
        """Runs the program.

        The inputs that are on the GPU must all belong to the library `arrays`.
        """
        stream = arrays.stream()
        key: Hashable = (arrays, stream)
        if stream and arrays.has_device_arrays:  # the default stream cannot be captured
            if self._gpu.is_capturing(stream):
                return self._captured(inputs, arrays, stream)
            if stream == PER_THREAD_STREAM:
                key = (arrays, stream, threading.get_ident())
        try:
            context = self._idle[key].pop()
        except (KeyError, IndexError):
            context = ExecutionContext(self._loaded, arrays, stream)
            for stale in list(self._idle)[: -_MOST_STREAMS + 1]:
                self._idle.pop(stale, None)
        try:
            return context.run(inputs)
        finally:
            if context.is_reusable:
                self._idle.setdefault(key, []).append(context)

    def _captured(self, inputs: Sequence[Argument], arrays: Library, stream: int) -> list[Any]:
        """Runs under the caller's stream capture.

        The caller's graph keeps the addresses, so all memory must come from its pool.
        """
        image = self._loaded.image
        is_in_place = all(
            isinstance(given, int) or isinstance(given, OnDevice) != (number in image.host_inputs)
            for number, given in enumerate(inputs)
        )
        if not (image.is_fixed and is_in_place):
            raise Error(
                "this call cannot be captured in a CUDA graph: it copies between the host and "
                "the GPU, for an input or for a size that depends on data"
            )
        return ExecutionContext(self._loaded, arrays, stream, self._unwatched).run(inputs)


def _adopted(given: Argument, by: Library) -> Argument:
    if not isinstance(given, OnDevice) or given.library is by:
        return given
    return dataclasses.replace(given, array=by.from_dlpack(given.array), library=by)
