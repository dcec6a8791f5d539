"""The native half of the work-stealing thread pool.

Each thread has a share of a job's tasks. It takes its own from the front and, when those are
gone, others' from the back. A thread reads the job only after it has claimed a task, and the job
cannot end before that task does; so a worker that wakes late can do no harm, and the caller
waits for tasks, never for workers. Between its own tasks the caller polls; to stop a job, it takes
all that is unclaimed and leaves it undone.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from anyshape.backends.llvm.cells import Cells, poll
from anyshape.backends.llvm.ir import I32, I64, PTR, U8, VOID, Function, Module, Operand, Value
from anyshape.runtime.abi import Header, PoolCell, Status, TeamCell, WorkerCell

_SPINS = 8_000  # a few tenths of a millisecond
_END = 1 << 32
_MOST_UNPOLLED = 32  # tasks


def emit_pool(module: Module) -> None:
    _emit_drain(module)
    _emit_parallel(module)
    _emit_worker(module)
    _emit_member(module)


def _worker(pool: Cells, number: Operand) -> Cells:
    return Cells(pool.address(pool.fn.operand(number, I64) * WorkerCell.END + PoolCell.WORKERS))


class _Polls:
    """Polls after ever more tasks, since a task may take less time than reading the clock."""

    def __init__(self, fn: Function) -> None:
        self._fn, self._due = fn, fn.variable(1)

    @contextmanager
    def when_stopped(self, frame: Cells, done: Value) -> Iterator[None]:
        fn = self._fn
        with fn.when(done >= self._due.get()):
            self._due.set(done + fn.min((done >> 2) + 1, _MOST_UNPOLLED))
            with fn.when(~poll(frame)):
                yield


def _emit_drain(module: Module) -> None:
    fn = module.function("drain", VOID, [PTR, I64])
    pool, me = Cells(fn.parameters[0]), fn.parameters[1]
    threads, done, previous = pool[PoolCell.THREADS], fn.variable(0), fn.variable(-1)
    polls = _Polls(fn)
    with fn.loop(0, threads) as distance:
        share = _worker(pool, (me + distance) % threads).address(WorkerCell.SHARE)
        with fn.forever() as leave:
            unclaimed = fn.atomic_load(share)
            first, end = unclaimed & _END - 1, unclaimed >> 32
            leave.unless(first < end)
            is_own = distance.eq(0)
            with fn.when(
                fn.compare_and_swap(
                    share, unclaimed, fn.select(is_own, unclaimed + 1, unclaimed - _END)
                )
            ):
                task = fn.select(is_own, first, end - 1)
                scratch = fn.at(pool.pointer_in(PoolCell.SCRATCH), pool[PoolCell.STRIDE] * me, U8)
                job = [pool.pointer_in(PoolCell.FRAME), pool.pointer_in(PoolCell.TABLE)]
                fn.call(
                    pool.pointer_in(PoolCell.FUNCTION),
                    VOID,
                    [*job, task, pool[PoolCell.TASKS], previous.get(), scratch],
                )
                previous.set(task)
                done.set(done.get() + 1)
                with (
                    fn.when(me.eq(0)),
                    polls.when_stopped(Cells(job[0]), done.get()),
                    fn.loop(0, threads) as number,
                ):
                    rest = fn.atomic("xchg", _worker(pool, number).address(WorkerCell.SHARE), 0)
                    done.set(done.get() + (rest >> 32) - (rest & _END - 1))
    with fn.when(done.get() > 0):
        fn.atomic("add", pool.address(PoolCell.UNFINISHED), -done.get())


def _emit_parallel(module: Module) -> None:
    fn = module.function("parallel", VOID, [PTR, PTR, PTR, PTR, I64, I64, PTR, I64], exported=True)
    pool, (frame, function, table, tasks, wanted, scratch, stride) = (
        Cells(fn.parameters[0]),
        fn.parameters[1:],
    )
    with fn.when(Cells(frame)[Header.STATUS].eq(Status.PYTHON_ERROR)):
        fn.ret()
    threads = fn.min(wanted, tasks)
    with (
        fn.when((threads > 1) & (tasks < _END // 2)),
        fn.when(fn.compare_and_swap(pool.address(PoolCell.BUSY), 0, 1)),
    ):
        job = {
            PoolCell.FUNCTION: function,
            PoolCell.FRAME: frame,
            PoolCell.TABLE: table,
            PoolCell.TASKS: tasks,
            PoolCell.SCRATCH: scratch,
            PoolCell.STRIDE: stride,
            PoolCell.UNFINISHED: tasks,
        }
        for cell, value in job.items():
            fn.store(pool.address(cell), value)
        with fn.loop(0, threads) as number:
            first, end = tasks * number / threads, tasks * (number + 1) / threads
            fn.atomic_store(_worker(pool, number).address(WorkerCell.SHARE), first | end << 32)
        fn.atomic("add", pool.address(PoolCell.EPOCH), 1)
        with fn.loop(1, threads) as number:
            worker = _worker(pool, number)
            with (
                fn.when(fn.atomic_load(worker.address(WorkerCell.PARKED)).ne(0)),
                fn.when(_unpark(worker)),
            ):
                fn.call(
                    pool.pointer_in(PoolCell.RELEASE), VOID, [worker.pointer_in(WorkerCell.LOCK)]
                )
        fn.call("drain", VOID, [pool.pointer, 0])
        spins = fn.variable(0)
        with fn.forever() as leave:
            leave.unless(fn.atomic_load(pool.address(PoolCell.UNFINISHED)).ne(0))
            fn.pause()
            spins.set(spins.get() + 1)
            with fn.when(spins.get() > _SPINS):  # the task's thread may be waiting for this core
                fn.call(pool.pointer_in(PoolCell.YIELD), I32, [])
        fn.atomic_store(pool.address(PoolCell.BUSY), 0)
        fn.ret()
    polls = _Polls(fn)
    with fn.loop(0, tasks) as task:
        fn.call(function, VOID, [frame, table, task, tasks, task - 1, scratch])
        with polls.when_stopped(Cells(frame), task + 1):
            fn.ret()


def _unpark(worker: Cells) -> Value:
    """Returns whether this thread is the one that took the worker's mark away."""
    return worker.fn.atomic("xchg", worker.address(WorkerCell.PARKED), 0).ne(0)


def _emit_member(module: Module) -> None:
    """What each thread of an OpenMP team runs: the first is the caller, and the others work."""
    fn = module.function("member", VOID, [PTR], exported=True)
    team = Cells(fn.parameters[0])
    frame, is_done = team.pointer_in(TeamCell.FRAME), team.address(TeamCell.IS_DONE)
    me = fn.call(team.pointer_in(TeamCell.THREAD_NUMBER), I32, []).to(I64)
    with fn.when(me.eq(0)):
        team[TeamCell.RESULT] = fn.call(team.pointer_in(TeamCell.MAIN), I64, [frame])
        fn.atomic_store(is_done, 1)
        fn.ret()
    pool, seen, spins = Cells(Cells(frame).pointer_in(Header.POOL)), fn.variable(-1), fn.variable(0)
    with fn.forever() as leave:
        leave.unless(fn.atomic_load(is_done).eq(0))
        epoch = fn.atomic_load(pool.address(PoolCell.EPOCH))
        with fn.when(epoch.ne(seen.get())):
            fn.call("drain", VOID, [pool.pointer, me])
            seen.set(epoch)
            spins.set(0)
        fn.pause()
        spins.set(spins.get() + 1)
        with fn.when(spins.get() > _SPINS):
            fn.call(pool.pointer_in(PoolCell.YIELD), I32, [])


def _emit_worker(module: Module) -> None:
    fn = module.function("worker", VOID, [PTR, I64], exported=True)
    pool, me = Cells(fn.parameters[0]), fn.parameters[1]
    worker, epoch = _worker(pool, me), pool.address(PoolCell.EPOCH)
    with fn.forever():
        seen = fn.atomic_load(epoch)
        fn.call("drain", VOID, [pool.pointer, me])
        spins = fn.variable(0)
        with fn.forever() as leave:
            leave.unless(fn.atomic_load(epoch).eq(seen) & (spins.get() < _SPINS))
            fn.pause()
            spins.set(spins.get() + 1)
        with fn.when(spins.get() >= _SPINS):
            fn.atomic("xchg", worker.address(WorkerCell.PARKED), 1)
            # A job that came just now either saw the mark and will release, or did not.
            sleeps = fn.variable(fn.atomic_load(epoch).eq(seen))
            with fn.when(~sleeps.get()):
                sleeps.set(~_unpark(worker))
            with fn.when(sleeps.get()):
                fn.call(
                    pool.pointer_in(PoolCell.ACQUIRE),
                    I32,
                    [worker.pointer_in(WorkerCell.LOCK), fn.constant(1, I32)],
                )
