"""An executor for background work, which falls back to the calling thread."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundWork:
    """Python refuses new work once the main thread has ended, though a server's threads go on.

    It may also be out of threads. The caller then does the work itself.
    """

    def __init__(self, threads: int) -> None:
        self._workers = ThreadPoolExecutor(threads, "anyshape-compiler")

    def __enter__(self) -> BackgroundWork:
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.shutdown(cancel_futures=True)

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        result: Future[T] = Future()
        unclaimed = [work]  # a job that found no thread may still be in the queue

        def run() -> None:
            try:
                claimed = unclaimed.pop()
            except IndexError:
                return
            try:
                result.set_result(claimed(*arguments))
            except Exception as error:
                result.set_exception(error)

        try:
            self._workers.submit(run)
        except RuntimeError:
            run()
        return result
