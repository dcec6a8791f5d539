"""Stand-ins: operators that are traced in place of ATen's, so that each stays one node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

STAND_INS = "anyshape_tracing"  # their namespace

_library: Any = torch.library.Library(STAND_INS, "FRAGMENT")  # type: ignore[no-untyped-call]


@functools.cache
def stand_in_for(
    operator: Any, shape_function: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Any:
    """It has the name and the kernel of `operator`, but never returns a view."""
    name = operator._name.removeprefix("aten::")
    _library.define(str(operator._schema).removeprefix("aten::").replace("(a)", ""))
    _library.impl(name, shape_function, "Meta")
    _library.impl(name, operator, "CompositeExplicitAutograd")
    if backward:
        torch.library.register_autograd(f"{STAND_INS}::{name}", backward, lib=_library)
    packet = getattr(getattr(torch.ops, STAND_INS), operator._opname)
    return getattr(packet, operator._overloadname)
