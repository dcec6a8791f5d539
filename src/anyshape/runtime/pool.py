"""The thread pool. Its workers are Python threads that enter a generated loop and never leave."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading

import numpy as np

from anyshape.runtime.abi import PoolCell, TeamCell, WorkerCell
from anyshape.runtime.loader import Library
from anyshape.runtime.memory import allocate
from anyshape.runtime.system.libraries import address_of, yield_thread


class Pool:
    """There is one pool for each number of threads, shared by all models.

    The caller is thread 0.
    """

    def __init__(self, threads: int, code: bytes) -> None:
        self.threads = threads
        self.is_running = False
        self._library = Library(code)
        self._block = allocate(8 * (PoolCell.WORKERS + threads * WorkerCell.END))
        self.address = self._block.address
        self.parallel = self._library.address("parallel")
        self.member = self._library.address("member")
        self.cells = self._block.array.view(np.int64)
        self._reset()
        # The workers outlive the interpreter's shutdown, and so must their code and cells.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        api, cells = ctypes.pythonapi, self.cells
        cells[:] = 0
        cells[PoolCell.THREADS] = self.threads
        cells[PoolCell.ACQUIRE] = address_of(api.PyThread_acquire_lock)
        cells[PoolCell.RELEASE] = address_of(api.PyThread_release_lock)
        cells[PoolCell.YIELD] = address_of(yield_thread)
        new_lock = ctypes.CFUNCTYPE(ctypes.c_void_p)(address_of(api.PyThread_allocate_lock))
        acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
            int(cells[PoolCell.ACQUIRE])
        )
        for worker in range(1, self.threads):
            lock = new_lock()
            acquire(lock, 0)
            cells[PoolCell.WORKERS + worker * WorkerCell.END + WorkerCell.LOCK] = lock
        self.is_running = False

    def start(self) -> None:
        """Starts the workers. Runs are right without them too: a caller takes unclaimed tasks."""
        with _changing:
            if self.is_running:
                return
            self.is_running = True
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(
            self._library.address("worker")
        )
        with contextlib.suppress(RuntimeError):  # the system has no more threads to give
            for worker in range(1, self.threads):
                name = f"anyshape-{worker}"
                threading.Thread(
                    target=loop, args=(self.address, worker), name=name, daemon=True
                ).start()


class Team:
    """Runs one frame's calls on the threads of another library's OpenMP, in place of a pool's.

    Those spin for milliseconds after each of that library's operations, and would take our cores.
    """

    def __init__(self, pool: Pool, openmp: ctypes.CDLL, main: int, frame: int) -> None:
        self._block = allocate(
            8 * (TeamCell.END + PoolCell.WORKERS + pool.threads * WorkerCell.END)
        )
        self._cells = cells = self._block.array.view(np.int64)
        cells[:] = 0
        cells[: TeamCell.IS_DONE] = main, frame, address_of(openmp.omp_get_thread_num)
        cells[TeamCell.END + PoolCell.THREADS] = pool.threads
        cells[TeamCell.END + PoolCell.YIELD] = pool.cells[PoolCell.YIELD]
        self.pool_address = self._block.address + 8 * TeamCell.END
        self._parallel = _Parallel(address_of(openmp.GOMP_parallel))
        self._arguments = pool.member, self._block.address, pool.threads, 0

    def run(self) -> int:
        self._cells[TeamCell.IS_DONE] = 0
        self._parallel(*self._arguments)
        return int(self._cells[TeamCell.RESULT])


_Parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
_pools: dict[int, Pool] = {}
_changing = threading.Lock()


def pool_of(threads: int, code: bytes) -> Pool:
    with _changing:
        if threads not in _pools:
            _pools[threads] = Pool(threads, code)
        return _pools[threads]


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _changing
    _changing = threading.Lock()
    for pool in _pools.values():
        pool._reset()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_workers)
