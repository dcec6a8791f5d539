"""NonMaxSuppression, as one loop that picks the next box of every image and class at once."""

from __future__ import annotations

from anyshape import dims
from anyshape.dims import Size, le
from anyshape.frontends.layers.formula import Formula
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import converter
from anyshape.graph import Value
from anyshape.graph.dtypes import BOOL, INT64
from anyshape.primitives import GraphBuilder, build_loop
from anyshape.primitives.base import require_same_shape
from anyshape.primitives.regions import Turn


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

    order, alive = _candidates(b, scores, floor)
    width = order.shape[2]
    edges = [b.gather(edge.value, order, 1, batch_dims=1) for edge in _edges(n, Formula(b, boxes))]

    def pick(r: GraphBuilder, _: Size, states: list[Value]) -> Turn:
        left, ranks = Formula(r, states[0]), Formula(r, r.iota(width))
        best = left.choose(ranks, width).reduce("min", 2)
        chosen = [r.gather(edge, best.min(width - 1).value, 2, batch_dims=2) for edge in edges]
        left = left & (ranks > best) & ~(_overlap(r, edges, chosen) > allowed.value)
        return left.reduce("max", 0, 1, 2).value, [left.value], [r.squeeze(best.value, [2])]

    picks = build_loop(b, dims.minimum(b.item(most), width), [alive], pick)[1]
    picks = b.moveaxis(picks, 0, -1)
    found = n.call("NonZero", b.apply("lt", picks, width))
    image, kind, turn = (b.slice(b.transpose(found, (1, 0)), 1, axis, 1) for axis in range(3))
    box = b.take(order, [image, kind, b.take(picks, [image, kind, turn])])
    return b.concat([image, kind, box], 1)


def _candidates(b: GraphBuilder, scores: Value, floor: Value | None) -> tuple[Value, Value]:
    """Returns the boxes by falling score, and a mask of those above `floor`.

    It keeps as many boxes as any class has above `floor`.
    """
    if floor is None:
        return b.argsort(scores, 2, descending=True), b.full(scores.shape, True, BOOL)
    passes = Formula(b, scores) > floor
    passed = passes.to(INT64).reduce("sum", 2)
    width = b.item(passed.reduce("max", 0, 1).max(0).value, 0, scores.shape[2])
    order = b.argsort(passes.choose(scores, -float("inf")).value, 2, width, descending=True)
    return order, (passed > b.iota(width)).value


def _edges(n: NodeContext, boxes: Formula) -> list[Formula]:
    """The low edges of each box on both axes, then the high ones."""
    p, q, r, s = (boxes.slice(2, index).reshape(*boxes.value.shape[:2]) for index in range(4))
    if n.flag("center_point_box"):
        return [p - r / 2, q - s / 2, p + r / 2, q + s / 2]
    return [p.min(r), q.min(s), p.max(r), q.max(s)]


def _overlap(b: GraphBuilder, these: list[Value], those: list[Value]) -> Formula:
    """Intersection over union."""
    first, second = ([Formula(b, edge) for edge in box] for box in (these, those))
    height, width = (
        (first[axis + 2].min(second[axis + 2]) - first[axis].max(second[axis])).max(0)
        for axis in (0, 1)
    )
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    return height * width / (areas[0] + areas[1] - height * width)
