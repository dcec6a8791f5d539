"""The ABI between generated code and the runtime.

All state of a run is in its frame: an array of int64 cells that starts with a fixed header.
Memory belongs to Python. A slot is two cells, an address and a capacity, and native code asks
to `GROW` when the capacity is too small.
"""

from enum import IntEnum

ALIGNMENT = 64
# The limit for any tensor, materialized or not. Offsets, bytes and scratch for all threads then fit
# in 64 bits.
MOST_ELEMENTS = 2**48
TOO_MANY_ELEMENTS = "a tensor has more than 2^48 elements"
MOST_THREADS = 1024


class Header(IntEnum):
    STATUS = 0  # 0, or why the run stopped: a `Status`, or the number of a failure
    VALUE = 1  # the bad value of a failure inside a kernel
    LIMIT = 2  # the limit that the bad value was checked against
    THREADS = 3
    POOL = 4
    PARALLEL = 5  # void (pool, frame, task function, table, tasks, threads, scratch, stride)
    CALLBACK = 6  # void (a `Request`)
    ARGUMENTS = 7  # three cells, for the request
    # Python sets it to 1 on success. A return value would not do: ctypes makes one up on failure.
    ANSWERED = 10
    NEXT_POLL = 11  # the time from which a run asks whether to go on; 0 until it has seen the clock
    LARGEST = 12  # the most bytes that a slot has been asked to hold
    SCRATCH = 13  # a slot
    END = 15


INPUTS_OFFSET = 8 * int(Header.END)  # in bytes


class Request(IntEnum):
    """What native code asks of Python."""

    GROW = 0  # (slot, bytes, bytes to keep)
    CALL = 1  # (number of the fallback)
    PROGRESS = 2  # after each kernel of init
    POLL = 3  # now and then in a long run, so that Python can handle signals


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


class TeamCell(IntEnum):
    """A call that runs on the threads of OpenMP."""

    MAIN = 0
    FRAME = 1
    THREAD_NUMBER = 2  # `omp_get_thread_num`
    IS_DONE = 3
    RESULT = 4
    END = 8


class WorkerCell(IntEnum):
    SHARE = 0  # its unclaimed tasks: the first in the low half, the end in the high half
    PARKED = 8
    LOCK = 9
    END = 16
