"""Sets the modes that torch's tracer runs in, and translates its errors."""

from __future__ import annotations

import contextlib
import logging
import operator
import threading
import traceback
import warnings
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from anyshape.errors import Error, ModelError
from anyshape.pytorch.capture.graphs import WRAPPED, user_line

# torch's tracer keeps its state in globals.
_tracing = threading.RLock()
_LOGS = ("_subclasses.fake_tensor", "_export.non_strict_utils", "fx.experimental.symbolic_shapes")


@contextlib.contextmanager
def plain_inference() -> Iterator[None]:
    """A trace serves later calls, so it must not depend on the modes around this one."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        plain_gpu_operators(),
    ):
        yield


@contextlib.contextmanager
def plain_gpu_operators() -> Iterator[None]:
    """On a GPU torch picks among fused kernels by the sizes, and a trace would keep the choice."""
    with contextlib.ExitStack() as modes:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            modes.enter_context(sdpa_kernel(SDPBackend.MATH))
            modes.enter_context(torch.backends.cudnn.flags(enabled=False))
        yield


@contextlib.contextmanager
def _pooling_any_size() -> Iterator[None]:
    """torch 2.11 floors a quotient by asking for its remainder, which ties a trace to a parity."""
    shapes = vars(torch._meta_registrations)
    original = {name: shapes[name] for name in shapes.keys() & {"div_rtn"}}
    shapes.update(dict.fromkeys(original, operator.floordiv))
    try:
        yield
    finally:
        shapes.update(original)


@contextlib.contextmanager
def tracer(subject: str) -> Iterator[None]:
    """Whatever torch or the traced code raises becomes a `ModelError`, and is not also logged."""
    logs = [logging.getLogger(f"torch.{name}") for name in _LOGS]

    def hide(_: logging.LogRecord) -> bool:
        return False

    with (
        _tracing,
        plain_inference(),
        _pooling_any_size(),
        warnings.catch_warnings(),
        explaining(subject),
    ):
        warnings.filterwarnings("ignore", r".*LeafSpec")  # about torch's use of itself
        for log in logs:
            log.addFilter(hide)
        try:
            yield
        finally:
            for log in logs:
                log.removeFilter(hide)


@contextlib.contextmanager
def explaining(subject: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:
        place = user_line("".join(traceback.format_tb(error.__traceback__)))
        message = str(error).strip().partition("\n")[0].replace(f"{WRAPPED}.", "")
        cause = f"{type(error).__name__}: {message}"
        if depends_on_data(error):
            cause = "Python code depends on the contents of a tensor; use torch.cond for a branch"
        raise ModelError(f"{subject} cannot be traced{place}: {cause}") from error


def depends_on_data(error: BaseException | None) -> bool:
    return "DataDependent" in type(error).__name__
