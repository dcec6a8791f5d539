"""Finds how a matmul's right operand lies in a live weight, so that it can be read there.

Views only relabel memory. So each axis of a view is a few runs, each with a count and a stride
in the tensor behind it. The transposed filters `[3*3*c, m]` of a convolution, for example, have the
runs `(9, 1), (c, 9)` along their first axis and `(m, 9*c)` along their second.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from anyshape.dims import Size, dense_strides, exact_quotient
from anyshape.graph import Kind, Value
from anyshape.graph.dtypes import is_float, widened
from anyshape.loops.dots import select_dot
from anyshape.loops.kernels import Lines
from anyshape.loops.weight_formats import FORMATS
from anyshape.primitives import GraphBuilder
from anyshape.primitives.matmul import StridedMatMul
from anyshape.primitives.pointwise import Cast
from anyshape.primitives.views import Broadcast, Reshape, Slice, Transpose
from anyshape.target import TargetMachine

_LONGEST_PERMUTATION = 4096  # of a filter's terms; each takes an entry in a table


class _Run(NamedTuple):
    length: Size
    stride: Size


class _Placement(NamedTuple):
    """Where the elements of a view are in `source`. An axis lists its runs, slowest first."""

    source: Value
    offset: Size
    axes: list[list[_Run]]


def live_weight_behind(x: Value) -> Value | None:
    """Returns the live weight or the input that the floats `x` are a view of, if there is one."""
    source = _placement(x).source
    is_live = source.kind == Kind.PARAMETER or source.op is None
    return source if is_live and is_float(x.dtype) else None


def is_transposed(x: Value) -> bool:
    """Whether `x` views a tensor in which its columns are contiguous, and its rows are not."""
    *_, rows, terms = _placement(x).axes
    return len(rows) == 1 and _stride(rows) == 1 and bool(terms)


def multiply_in_place(
    b: GraphBuilder, left: Value, right: Value, target: TargetMachine, turn: Size, *bounds: Value
) -> Value | None:
    """Returns `left @ right`, or None unless the rows or the columns of `right` are contiguous."""
    source, offset, (*batch, inner, columns) = _placement(right)
    if any(len(runs) > 1 for runs in (*batch, columns)):
        return None
    dot = select_dot(right.dtype, target)
    lanes = target.lanes(dot.sum.itemsize)
    match inner, _stride(columns):
        case [] | [(_, 1)], stride:
            lines = Lines(are_columns=True)
        case [(_, stride)], 1:
            lines = Lines(are_columns=False)
        case [(int(taps), 1), (int(channels), step)], stride if step == taps:
            group = channels if channels % lanes else lanes
            if taps * group > _LONGEST_PERMUTATION:
                return None
            lines = Lines(are_columns=True, taps=taps, channels=group)
            cut = b.reshape(left, (*left.shape[:-1], taps, channels // group, group))
            left = b.reshape(b.moveaxis(cut, -3, -2), left.shape)
        case _:
            return None
    format, strides = FORMATS[source.dtype.name], (*map(_stride, batch), stride)
    op = StridedMatMul(right.shape[-1], format, dot, lines, offset, strides, turn=turn)
    return b.emit(op, left, source, *bounds)


def _stride(runs: list[_Run]) -> Size:
    return runs[0].stride if runs else 0


def _placement(x: Value) -> _Placement:
    """Looks behind the views and the widening cast that give `x`, as far as runs describe them."""
    may_be_view = isinstance(x.op, Reshape | Transpose | Slice | Broadcast | Cast)
    if may_be_view and (found := _through(x, _placement(x.operands[0]))):
        return found
    dense = zip(x.shape, dense_strides(x.shape), strict=True)
    return _Placement(x, 0, [_coalesced([_Run(*run)]) for run in dense])


def _through(view: Value, before: _Placement) -> _Placement | None:
    source, offset, axes = before
    match view.op:
        case Cast() if is_float(source.dtype) and view.dtype == widened(source.dtype):
            return before if view.operands[0].dtype == source.dtype else None
        case Transpose(order):
            return _Placement(source, offset, [axes[axis] for axis in order])
        case Slice(axis, start, count, step) if len(axes[axis]) <= 1:
            stride = _stride(axes[axis])
            cut = _coalesced([_Run(count, stride * step)])
            return _Placement(
                source, offset + start * stride, [*axes[:axis], cut, *axes[axis + 1 :]]
            )
        case Broadcast(shape):
            sizes = list(zip(view.operands[0].shape, shape, axes, strict=True))
            if all(old in (1, new) for old, new, _ in sizes):
                spread = [runs if old == new else [_Run(new, 0)] for old, new, runs in sizes]
                return _Placement(source, offset, spread)
        case Reshape(shape) if 0 not in shape:
            runs = _coalesced(run for runs in axes for run in runs)
            taken = [_take(runs, size) for size in shape]
            if not runs and None not in taken:
                return _Placement(source, offset, [each or [] for each in taken])
    return None


def _coalesced(runs: Iterable[_Run]) -> list[_Run]:
    """Drops the runs of one element, and joins those that continue each other."""
    joined: list[_Run] = []
    for length, stride in runs:
        if joined and joined[-1].stride == length * stride:
            joined[-1] = _Run(joined[-1].length * length, stride)
        elif length != 1:
            joined.append(_Run(length, stride))
    return joined


def _take(runs: list[_Run], size: Size) -> list[_Run] | None:
    """Removes the slowest runs, of `size` elements in all. None if no run can be cut there."""
    taken: list[_Run] = []
    while size != 1 and runs:
        length, stride = runs.pop(0)
        if (rest := exact_quotient(size, length)) is not None:
            taken.append(_Run(length, stride))
            size = rest
        elif (rest := exact_quotient(length, size)) is not None:
            runs.insert(0, _Run(rest, stride))
            return [*taken, _Run(size, rest * stride)]
        else:
            return None
    return taken if size == 1 else None
