"""Follows one factor of an axis, such as `seq` in `batch*seq`, backwards through the graph."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import TypeVar

from anyshape.dims import Size, exact_quotient, product
from anyshape.graph import Node, Value
from anyshape.primitives.matmul import MatMul
from anyshape.primitives.pointwise import Pointwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import Broadcast, Concat, Reshape, Slice, Transpose, Window


@dataclass(frozen=True)
class Factor:
    """The middle of `axis`, seen as `[outer, extent, inner]`."""

    axis: int
    extent: Size
    _: KW_ONLY
    outer: Size = 1
    inner: Size = 1


FactorT = TypeVar("FactorT", bound=Factor)


def factors_behind(node: Node, factor: FactorT) -> list[FactorT | None] | None:
    """Where each operand has the factor along which `node` works position by position.

    An operand without it gets None. The whole result is None if `node` mixes the positions.
    """
    op, result, axis = node.op, node.results[0], factor.axis
    if result.is_weight or not node.operands:
        return None
    source = node.operands[0]
    if (
        isinstance(op, Pointwise)
        or (isinstance(op, Slice | Concat) and op.axis != axis)
        or (isinstance(op, Reduce) and axis not in op.axes)
    ):
        return [factor] * len(node.operands)
    if isinstance(op, MatMul) and axis < result.rank - 1 and not _is_window_view(source):
        return [factor, factor if axis < result.rank - 2 else None]
    if isinstance(op, Transpose):
        return [replace(factor, axis=op.order[axis])]
    if isinstance(op, Broadcast) and source.shape[axis] in (1, result.shape[axis]):
        return [factor if source.shape[axis] == result.shape[axis] else None]
    if isinstance(op, Reshape):
        before = product(result.shape[:axis]) * factor.outer
        after = product(result.shape[axis + 1 :]) * factor.inner
        for position, size in enumerate(source.shape if 0 not in source.shape else ()):
            outer = exact_quotient(before, product(source.shape[:position]))
            inner = exact_quotient(after, product(source.shape[position + 1 :]))
            if outer is not None and inner is not None and outer * factor.extent * inner == size:
                return [replace(factor, axis=position, outer=outer, inner=inner)]
    return None


def _is_window_view(x: Value) -> bool:
    """Whether `x` is a convolution's windows, whose faster forms need whole images."""
    while isinstance(x.op, Reshape | Transpose):
        x = x.operands[0]
    return isinstance(x.op, Window)
