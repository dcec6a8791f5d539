"""Chooses what to store around sliding windows, so that they read and write whole vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

from anyshape.dims import estimate
from anyshape.fusion.runs import common_width
from anyshape.graph import Node, Value
from anyshape.primitives.pointwise import Pointwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.views import (
    Broadcast,
    Concat,
    Window,
    behind_reshapes,
    moves_last_axis,
    viewed_operand,
)
from anyshape.target import TargetMachine

_SHORTEST_RUN = 16


def stored_for_windows(
    image: Value, users: Sequence[Node], roots: Set[Value], is_reread: bool, target: TargetMachine
) -> Iterator[Value]:
    """Yields what to store, if `users` slide windows over `image` for the kernels of `roots`.

    An image `is_reread` if a matmul reads it.
    """
    windows = [user.op for user in users if isinstance(user.op, Window)]
    if isinstance(image.op, Window) or not windows:
        return
    source = image
    while isinstance(source.op, Concat):
        source = viewed_operand(source)
    is_across, is_single = moves_last_axis(source), all(window.size == 1 for window in windows)
    is_narrow = estimate(image.shape[-1]) < target.lanes(4)
    if is_single:
        if is_across and is_reread and not target.device:
            yield image
        return
    if not (is_reread or target.device):
        # Along the rows, large windows and short rows cost more than two transpositions.
        is_dear = image.rank > 3 and any(
            window.size not in (window.stride, 2, 3) or window.count in range(target.lanes(4))
            for window in windows
        )
        if is_across and (is_narrow or not is_dear) and all(map(moves_last_axis, roots)):
            return
        results = (root.operands[0] for root in roots if moves_last_axis(root))
        if is_dear and not is_narrow:
            yield from (x for x in results if isinstance(behind_reshapes(x).op, Pointwise | Reduce))
    if is_narrow and (is_across or source is not image):
        yield image  # with its padding, so that a window's rows are contiguous
    elif is_across:
        yield image if target.device else source


def _joins_tensors(x: Value) -> bool:
    """Whether `x` is a concatenation other than padding."""
    tensors = [piece for piece in x.operands if not isinstance(piece.op, Broadcast)]
    return isinstance(x.op, Concat) and len(tensors) > 1


def is_read_piecemeal(x: Value, is_reread: bool, target: TargetMachine) -> bool:
    """Whether `x` joins tensors, so that each tap of a window would choose between them.

    A matmul on a CPU can find two halves of a pixel where they are.
    """
    is_addressed = is_reread and not target.device and common_width(x) >= _SHORTEST_RUN
    return _joins_tensors(x) and not (is_addressed and len(x.operands) == 2)
