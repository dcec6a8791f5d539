"""What onnxruntime's own option objects are told, and would not tell anyone but onnxruntime.

They take weights and sizes through methods that have no getters. So those are wrapped, as soon as
both packages are imported, to note their arguments.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from typing import Any

from anyshape.errors import UnsupportedError

PEER = "onnxruntime.capi.onnxruntime_pybind11_state"

_NOTED = {
    "SessionOptions": (
        "add_initializer",
        "add_external_initializers",
        "add_external_initializers_from_files_in_memory",
        "add_free_dimension_override_by_denotation",
        "add_free_dimension_override_by_name",
        "register_custom_ops_library",
    ),
    "RunOptions": ("add_active_adapter",),
}
_calls = weakref.WeakKeyDictionary[Any, list[tuple[str, tuple[Any, ...]]]]()


def note_calls() -> None:
    for class_name, methods in _NOTED.items():
        kind = getattr(sys.modules[PEER], class_name)
        for name in ("__init__", *methods):
            if hasattr(kind, name):
                setattr(kind, name, _noting(name, getattr(kind, name)))


def _noting(name: str, method: Any) -> Any:
    @functools.wraps(method)
    def noting(options: Any, *arguments: Any) -> None:
        method(options, *arguments)
        if name == "__init__":
            _calls[options] = []
        else:
            _calls.setdefault(options, []).append((name, arguments))

    return noting


def calls_on(options: Any) -> list[tuple[str, tuple[Any, ...]]]:
    """The name and the arguments of each call on `options` that could change a result."""
    peer = sys.modules.get(PEER)
    if peer is None or not isinstance(options, peer.SessionOptions | peer.RunOptions):
        return []
    if options not in _calls:
        # The options only borrow what they are given, so without such an object they have none.
        wrappers = "OrtValue", "LoraAdapter"
        if any(type(each).__name__ in wrappers for each in gc.get_objects()):
            raise UnsupportedError(
                f"these {type(options).__name__} were made before anyshape was imported, so it "
                "cannot see whether they replace weights: import anyshape first"
            )
        _calls[options] = []
    return _calls[options]
