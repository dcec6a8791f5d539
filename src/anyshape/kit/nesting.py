"""Calls one operator from the body of another."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from anyshape.graph import Value
from anyshape.kit.operator import Operator, expand
from anyshape.primitives import GraphBuilder
from anyshape.tiling.targets import Target

if TYPE_CHECKING:
    from anyshape.kit.registration import Registered

_planning: ContextVar[tuple[Target | None, bool]] = ContextVar("planning", default=(None, False))


@contextlib.contextmanager
def planning_for(target: Target | None, checked: bool) -> Iterator[None]:
    """The operators inside a body are planned and checked as the one around them is."""
    token = _planning.set((target, checked))
    try:
        yield
    finally:
        _planning.reset(token)


def apply(
    builder: GraphBuilder, operator: Registered | type[Operator], /, *given: Any, **named: Any
) -> Sequence[Value]:
    """The results of `operator`: a registered one, or a class that is only a part of others."""
    from anyshape.kit.registration import Registered

    function = operator if isinstance(operator, Registered) else Registered(operator())
    definition = function.definition
    names = [declared.name for declared in definition.parameters()]
    arguments = dict(zip(names, function.arguments(*given, **named), strict=True))
    return expand(definition, builder, arguments, *_planning.get())
