"""Lets clients catch anyshape's errors as the exceptions of onnxruntime."""

from __future__ import annotations

import functools
import sys
from typing import Any

from anyshape import peer_options
from anyshape.errors import ChangedFileError, Error, InputError, ModelError, UnsupportedError

# What onnxruntime raises for the same causes. Its choice among them is not predictable.
_PEER_ERRORS = {
    InputError: ("InvalidArgument", "Fail", "RuntimeException"),
    UnsupportedError: ("NotImplemented", "InvalidGraph", "Fail"),
    ChangedFileError: ("Fail",),
    ModelError: ("NoSuchFile", "InvalidProtobuf", "InvalidGraph", "InvalidArgument", "Fail"),
}


def catchable(error: Error) -> Error:
    """Makes an error an instance of onnxruntime's exceptions too, if a client has imported them."""
    peer = sys.modules.get(peer_options.PEER)
    if peer is None or type(error) not in _PEER_ERRORS:
        return error
    own: type = type(error)
    return _with_peer_bases(own, peer)(*error.args).with_traceback(error.__traceback__)


@functools.cache
def _with_peer_bases(own: type[Error], peer: Any) -> type[Error]:
    bases = (getattr(peer, name) for name in _PEER_ERRORS[own] if hasattr(peer, name))
    members = {"__module__": own.__module__, "__reduce__": lambda self: (own, self.args)}
    return type(own.__name__, (own, *bases), members)
