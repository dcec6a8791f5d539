"""onnxruntime's switches for the whole process. anyshape has no log and sends no telemetry."""

from __future__ import annotations

from typing import Any

from anyshape.api import Model
from anyshape.errors import UnsupportedError
from anyshape.runtime.random_numbers import RandomKeys

_is_seeded = False


def set_default_logger_severity(level: int) -> None:
    """Has no effect."""


def set_default_logger_verbosity(level: int) -> None:
    """Has no effect."""


def disable_telemetry_events() -> None:
    """Has no effect."""


def enable_telemetry_events() -> None:
    """Has no effect."""


def preload_dlls(*_: Any, **__: Any) -> None:
    """Has no effect: on a GPU, anyshape loads only the driver."""


def set_seed(seed: int) -> None:
    """Later sessions refuse a model whose results would depend on this seed."""
    global _is_seeded
    _is_seeded = True


def check_seeds(model: Model) -> None:
    for call in model._first.executable.fallbacks if _is_seeded and model._first else ():
        if isinstance(call.function, RandomKeys) and call.function.seed is None:
            raise UnsupportedError(
                f"set_seed does not reach {call.name}: give that a seed attribute"
            )
