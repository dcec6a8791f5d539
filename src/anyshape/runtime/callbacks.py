"""Callbacks from native code into Python: allocation, fallbacks and polling for signals."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, Protocol

from anyshape.errors import Error
from anyshape.runtime.abi import Header, Request
from anyshape.runtime.system.libraries import address_of

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64)
_NEVER = 2**63 - 1

# Called now and then during a long run of this thread. It raises to end the run.
stop_check: ContextVar[Callable[[], None] | None] = ContextVar("stop_check", default=None)


class Owner(Protocol):
    def answer(self, request: int, first: int, second: int, third: int) -> None:
        """Does what any `Request` but `POLL` asks."""


class Callback:
    """A frame's callback. It stores any exception, which cannot pass through native code.

    The callback resumes a generator. A function would not do: a pending signal's handler runs
    before its first line, outside any `try`, and ctypes would swallow what that raises.
    """

    def __init__(self, frame: Any, owner: Owner) -> None:
        # No cycles, so memory goes as soon as the model does.
        self._frame, self._owner = frame, weakref.proxy(owner)
        self._raised: list[BaseException] = []
        self._install()

    def _install(self) -> None:
        answers = _answers(self._frame, self._owner, self._raised)
        next(answers)
        function = _Callback(answers.send)
        self._frame[Header.CALLBACK] = address_of(function)
        self._function = function

    def take_error(self) -> BaseException:
        """Returns the exception that ended a run with `Status.PYTHON_ERROR`."""
        self._install()
        return self._raised.pop() if self._raised else Error("the interpreter is shutting down")


def _answers(frame: Any, owner: Owner, raised: list[BaseException]) -> Generator[None, int, None]:
    try:
        while True:
            request = yield
            if request == Request.POLL:
                _poll(frame)
            else:
                owner.answer(request, *frame[Header.ARGUMENTS : Header.ANSWERED])
            frame[Header.ANSWERED] = 1
    except GeneratorExit:
        return
    except BaseException as error:
        frame[Header.ANSWERED] = 0
        raised.append(error)
    yield


def _poll(frame: Any) -> None:
    ctypes.pythonapi.PyErr_CheckSignals()
    if check := stop_check.get():
        check()
    elif threading.current_thread() is not threading.main_thread():
        frame[Header.NEXT_POLL] = _NEVER  # no signal comes here, so spare it the waits for the GIL
