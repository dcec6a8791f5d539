"""`replace_onnxruntime`: puts anyshape behind the names that onnxruntime's clients use."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from anyshape import session
from anyshape.compiler import checked_precision
from anyshape.session import stand_in

# The rest of an installed onnxruntime stays, with its enums, its errors and its tools.
_REPLACED = (
    "InferenceSession", "IOBinding", "OrtValue", "RunOptions", "SessionOptions",
    "get_available_providers", "get_device", "set_seed",
)  # fmt: skip


class InferenceSession(session.InferenceSession):
    """What clients get. Its precision leaves alone the sessions that name anyshape."""


def replace_onnxruntime(*, precision: str = "full") -> None:
    """Every session that this process makes through onnxruntime from now on runs on anyshape.

    onnxruntime may be imported before or after, or not be installed. Older sessions stay on it.
    """
    InferenceSession._precision = checked_precision(precision)
    _replace_once()


@functools.cache
def _replace_once() -> None:
    ours = {name: getattr(session, name) for name in session.__all__}
    ours["InferenceSession"] = InferenceSession
    try:
        peer = importlib.import_module("onnxruntime")
    except ImportError:
        stand_in.install(ours)
        return
    # A program may have swapped a class in the package itself already.
    classes = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    _take_over_sessions(classes.InferenceSession)
    _take_over_bindings(classes.IOBinding)
    theirs = {name: getattr(classes, name, None) or getattr(classes.C, name) for name in _REPLACED}
    _rebind_globals({id(theirs[name]): ours[name] for name in _REPLACED})
    vars(peer).update((name, ours[name]) for name in _REPLACED)


def _rebind_globals(replacements: dict[int, Any]) -> None:
    """Redoes each `from onnxruntime import X`. Its core keeps its own, for the older sessions."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not name.startswith("onnxruntime.capi"):
            names = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
            for key, value in list(names.items()):
                if id(value) in replacements:
                    names[key] = replacements[id(value)]


def _is_older(instance: Any) -> bool:
    """Only onnxruntime's constructor stores a `_sess`."""
    return "_sess" in vars(instance)


def _take_over_sessions(theirs: type) -> None:
    """Changes the class itself, for its subclasses and for references that are not globals."""

    def either(name: str, older: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(older)
        def method(self: Any, *arguments: Any, **named: Any) -> Any:
            chosen = older if _is_older(self) else getattr(InferenceSession, name)
            return chosen(self, *arguments, **named)

        return method

    for name, own in vars(session.InferenceSession).items():
        if inspect.isfunction(own) and hasattr(theirs, name):
            setattr(theirs, name, either(name, getattr(theirs, name)))
    theirs.__bases__ = (*theirs.__bases__, InferenceSession)


def _take_over_bindings(theirs: Any) -> None:
    def new(kind: type, session: Any) -> Any:
        return object.__new__(kind) if _is_older(session) else session.io_binding()

    theirs.__new__ = staticmethod(new)
