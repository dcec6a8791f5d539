"""The converter for NonMaxSuppression."""

from __future__ import annotations

import numpy as np

from anyshape import dims
from anyshape.dims import le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.layers.indexing import nonzero_places
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import INT64, widened
from anyshape.primitives.base import require_same_shape
from anyshape.primitives.selection import Suppress


@converter("NonMaxSuppression")
def non_max_suppression(n: NodeContext) -> Value:
    b, boxes, scores = n.b, n[0], n[1]
    n.expect(scores.rank == 3, f"the scores must have rank 3, not {scores.rank}")
    images, _, count = scores.shape
    require_same_shape(n.facts, boxes.shape, (images, count, 4), "the boxes and their scores")
    most, overlap, floor = (
        None if x is None or x.count == 0 else b.reshape(x, ()) for x in map(n.optional, (2, 3, 4))
    )
    if most is None:
        return b.full((0, 3), 0, INT64)
    allowed = Formula(b, overlap or b.scalar(0, boxes.dtype))
    valid = b.item(((allowed >= 0) & (allowed <= 1)).value)
    n.facts.require(le(1, valid), "iou_threshold must be between 0 and 1")

    keys = b.sort_keys(b.cast(scores, widened(scores.dtype)), descending=True)
    if floor is not None:
        keys = b.where(b.apply("lt", floor, scores), keys, np.iinfo(keys.dtype).max)
    wide = widened(boxes.dtype)
    edges = [edge.value for edge in _edges(n, Formula(b, boxes).to(wide))]
    limit = dims.minimum(dims.maximum(b.item(most), 0), count)
    picks = b.emit(Suppress(limit), keys, *edges, allowed.to(wide).value)
    found = b.transpose(nonzero_places(b, b.apply("le", 0, picks)), (1, 0))
    image, kind, turn = (b.slice(found, 1, axis, 1) for axis in range(3))
    return b.concat([image, kind, b.take(picks, [image, kind, turn])], 1)


def _edges(n: NodeContext, boxes: Formula) -> list[Formula]:
    """The low edges of each box on both axes, then the high ones."""
    p, q, r, s = (boxes.slice(2, index).reshape(*boxes.value.shape[:2]) for index in range(4))
    if n.flag("center_point_box"):
        return [p - r / 2, q - s / 2, p + r / 2, q + s / 2]
    return [p.min(r), q.min(s), p.max(r), q.max(s)]
