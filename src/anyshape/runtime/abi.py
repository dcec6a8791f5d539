"""What generated code and the runtime agree on.

All state of a run is in its frame: an array of int64 cells that starts with a fixed header.
Memory belongs to Python. A slot is two cells, an address and a capacity, and native code calls
`GROW` when the capacity is too small.
"""

from enum import IntEnum

ALIGNMENT = 64


class Header(IntEnum):
    STATUS = 0  # 0, or why the run stopped: a `Status`, or the number of a failure
    VALUE = 1  # the bad value of a failure inside a kernel
    LIMIT = 2  # and what it was checked against
    THREADS = 3
    POOL = 4
    PARALLEL = 5  # void (pool, frame, task function, table, tasks, threads, scratch, stride)
    GROW = 6  # void (slot, bytes, bytes to keep)
    CALL = 7  # void (number of the fallback, 0, 0)
    PROGRESS = 8  # void (0, 0, 0), after each kernel of init
    # These three set it to 1 when they succeed. A return value would not do: an interrupt can
    # end a callback before its first line.
    ANSWERED = 9
    SCRATCH = 10  # a slot
    END = 12


class Status(IntEnum):
    OK = 0
    PYTHON_ERROR = 1
    OVERFLOW = 2
    TOO_MANY_PROGRAMS = 3  # for one launch on a GPU
    FIRST_FAILURE = 4


class PoolCell(IntEnum):
    """The cells of a thread pool. Those that different threads write are a cache line apart."""

    THREADS = 0
    ACQUIRE = 1  # CPython's PyThread_acquire_lock
    RELEASE = 2
    YIELD = 3  # void (): lets another thread have the core
    BUSY = 8  # a caller has the pool; others run their tasks themselves
    EPOCH = 16  # counts jobs; idle workers watch it
    FUNCTION = 17
    FRAME = 18
    TABLE = 19
    TASKS = 20
    SCRATCH = 21
    STRIDE = 22
    UNFINISHED = 24
    WORKERS = 32


class WorkerCell(IntEnum):
    SHARE = 0  # its unclaimed tasks: the first in the low half, the end in the high half
    PARKED = 8
    LOCK = 9
    END = 16
