"""The ABI between a GPU's host program and the runtime: launch records and CUDA graph cells.

Main does not call the driver for a launch: it writes a record, which is launched at once or
else kept. Kept records are compared with those of a CUDA graph, whose nodes are updated where
they differ. So a replay checks every guard, and follows every pointer that has moved.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from anyshape.runtime.abi import Header
from anyshape.runtime.image import Layout

QUEUE = Header.POOL  # the cell of the frame with the address of the queue


class Queue(IntEnum):
    CONTEXT = 0
    STREAM = 1
    FUNCTIONS = 2  # the address of the handles, by cubin
    RECORDS = 3
    IS_KEEPING = 4
    COUNT = 5  # of the launches in this run
    # The address of two cells for each status, in the host's memory and as kernels see them.
    # A kernel that fails sets them to the limit plus one, and to the bad value.
    FAILURES = 6
    FAILURES_ON_DEVICE = 7
    WAITS = 8  # whether a run ends by waiting for its kernels
    ERROR = 9  # the driver's error code; the frame's status is then PYTHON_ERROR
    DRIVER = 10  # the addresses of `NATIVE_CALLS`


NATIVE_CALLS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuLaunchKernel",
    "cuGraphAddKernelNode_v2",
    "cuGraphExecKernelNodeSetParams_v2",
    "cuGraphLaunch",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuStreamSynchronize",
)


class Record(IntEnum):
    FUNCTION = 0
    PROGRAMS = 1
    THREADS = 2
    SHARED_BYTES = 3
    ARGUMENTS = 4  # one cell each; those that Triton appends are 0


class GraphCell(IntEnum):
    GRAPH = 0
    EXECUTABLE = 1
    NODES = 2  # the address of their handles
    RECORDS = 3  # the address of the records that the nodes were last set to
    END = 4


@dataclass(frozen=True)
class Cubin:
    name: str
    code: bytes
    threads: int
    shared_bytes: int
    parameters: int  # their number, with those that Triton appends
    cuda: int  # the major version that its assembler has, and so the driver needs


@dataclass(frozen=True)
class CudaImage:
    """`code` exports `start`, `run` and `add_nodes`. Each takes a frame, and a graph's cells."""

    code: tuple[bytes, ...]
    layout: Layout
    cubins: tuple[Cubin, ...]
    record_cells: int
    most_launches: int  # the most launches in one run, if `is_fixed`
    host_inputs: tuple[int, ...]  # the inputs that only the host program reads
    is_fixed: bool  # whether the inputs' shapes and the host inputs decide all sizes and launches
    must_wait: bool  # whether a call must wait for its kernels, to report one that fails
