"""Runs a function under Dynamo, with every size of its inputs symbolic from the first trace on."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Set
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, convert_frame, exc
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic

from anyshape.errors import Error
from anyshape.pytorch.capture import size_one
from anyshape.pytorch.capture.functional import plain_operators
from anyshape.pytorch.capture.graphs import user_line
from anyshape.pytorch.capture.recurrent import rnns_kept_whole
from anyshape.runtime.system import forks

_CONFIG = {
    "allow_rnn": True,
    "capture_dynamic_output_shape_ops": False,
    "capture_scalar_outputs": False,
    "recompile_limit": 64,
    "accumulated_recompile_limit": 1024,
    "suppress_errors": False,
    "use_numpy_random_stream": True,
}
_MANY_TRACES = 8
_serial_numbers = itertools.count()


def traced(
    function: Callable[..., Any],
    backend: Callable[[fx.GraphModule, list[Any]], Callable[..., Any]],
    *,
    before_trace: Callable[[dict[str, Any]], None] = lambda _: None,
    before_eager: Callable[[], None] = lambda: None,
    free: Set[int] | None = None,
) -> Callable[..., Any]:
    """Returns `function` under Dynamo, which gives each graph to `backend` and guards it.

    `before_trace` gets the `args` and `kwargs` of a call that needs a trace, and `before_eager`
    precedes a call that Dynamo gives up on. With `free`, the identities of the only tensors that
    may vary, the call must be one graph, and Python's numbers are constants.
    """
    is_whole = free is not None
    settings = _CONFIG | {"specialize_int": is_whole, "specialize_float": is_whole}

    def checked(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        size_one.check_graph(module, may_break=not is_whole)
        return backend(module, inputs)

    root, traces = _root_frame(function, before_eager), itertools.count(1)
    context: Any = torch._dynamo.optimize(checked, nopython=is_whole)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set
        return root  # type: ignore[no-any-return]
    convert = context.callback

    @functools.wraps(convert)
    def convert_in_our_modes(frame: Any, *state: Any) -> Any:
        if frame.f_code is root.__code__:
            before_trace(frame.f_locals)
            if next(traces) == _MANY_TRACES:
                warnings.warn(
                    f"anyshape has traced a module {_MANY_TRACES} times, and compiles each trace. "
                    "TORCH_LOGS=recompiles shows why",
                    stacklevel=1,
                )
        with forks.held_off(), convert_frame.compile_lock, config.patch(settings):
            return _most_general(lambda: convert(frame, *state), free)

    context.callback = convert_in_our_modes
    call: Callable[..., Any] = context(root)
    # The compiled graphs are globals of the root frame, which Dynamo itself never lets go of.
    scope = root.__globals__
    weakref.finalize(call, lambda: scope.update(dict.fromkeys(scope))).atexit = False
    return call


def _most_general(trace: Callable[[], Any], free: Set[int] | None) -> Any:
    """Each attempt asks less of Dynamo than the one before."""
    with (
        _modes(free),
        config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True),
    ):
        with contextlib.suppress(Exception), size_one.included():
            return trace()
        try:
            return trace()
        except Exception as error:
            if free is not None or own_error(error) or isinstance(error, exc.TorchRuntimeError):
                raise
    with contextlib.suppress(Exception), _modes(free):  # it breaks where data decides a size
        return trace()
    with _modes(free=set()), config.patch(automatic_dynamic_shapes=False):
        return trace()  # torch cannot write the guards for some inputs that are views


def _root_frame(function: Callable[..., Any], before_eager: Callable[[], None]) -> Any:
    """Dynamo keeps traces, and what it has learned of their inputs, by code object and name."""

    def root(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            before_eager()
        torch.empty(0)  # so a call always starts with a graph, before any side effect
        return function(*args, **kwargs)

    code = root.__code__.replace(co_name=f"forward_{next(_serial_numbers)}")
    scope = {"torch": torch, "__name__": __name__, "__builtins__": __builtins__}
    return types.FunctionType(code, scope, closure=root.__closure__)


@contextlib.contextmanager
def _modes(free: Set[int] | None) -> Iterator[None]:
    choose = builder._automatic_dynamic

    def with_free_sizes(
        x: Any, tx: Any, source: Any, is_static: bool, *rest: Any, **more: Any
    ) -> Any:
        """Frees the sizes of tensors. `dynamic=True` would also free every int and float."""
        chosen: Any = choose(x, tx, source, is_static, *rest, **more)
        if not is_static and (free is None or id(x) in free):
            for axis, size in enumerate(x.shape):
                is_free = size > 1 and axis not in getattr(x, "_dynamo_static_indices", ())
                chosen.dynamic_sizes[axis] = DimDynamic.DYNAMIC if is_free else DimDynamic.STATIC
                chosen.constraint_sizes[axis] = None
        return chosen

    with (
        mock.patch.object(builder, "_automatic_dynamic", with_free_sizes),
        plain_operators(),
        rnns_kept_whole(),
    ):
        yield


def explain(error: BaseException) -> str:
    """Where in the user's code a trace or a call failed, and why, as " at model.py:12: ..."."""
    frames = getattr(error, "real_stack", None) or traceback.extract_tb(error.__traceback__)
    message = str(error).strip()
    # Dynamo quotes the error of an operator that fails on its fake tensors.
    quoted = re.search(r"\): got \w+\(.(.*).\)$", message, re.MULTILINE)
    cause = quoted[1] if quoted else message.partition("\n")[0]
    return f"{user_line(''.join(traceback.format_list(frames)))}: {cause or type(error).__name__}"


def own_error(error: BaseException) -> Error | None:
    """The error that the backend raised, if Dynamo has wrapped one."""
    inner = getattr(error, "inner_exception", error)
    return inner if isinstance(inner, Error) else None
