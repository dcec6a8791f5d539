"""Converters for shape operators: Shape, Reshape, Transpose, Expand and the like."""

from __future__ import annotations

from collections.abc import Sequence

from anyshape import dims
from anyshape.dims import Facts, Size, eq, le, product
from anyshape.frontends.layers.slicing import AMBIGUOUS, missing_size, tiled
from anyshape.frontends.onnx.context import NodeContext
from anyshape.frontends.onnx.registry import Entry, converter
from anyshape.graph import Value


@converter("Identity")
def identity(n: NodeContext) -> Sequence[Entry | None]:
    return n.inputs


@converter("Shape")
def shape(n: NodeContext) -> Value:
    return n.b.sizes(n[0].shape[n.integer("start", 0) : n.integer("end", n[0].rank)])


@converter("Size")
def size(n: NodeContext) -> Value:
    return n.b.sizes(n[0].count)


@converter("Reshape")
def reshape(n: NodeContext) -> Value:
    b, facts, x = n.b, n.facts, n[0]
    target: list[Size] = list(n.integers("shape")) if n.opset < 5 else n.sizes(n[1])
    source = b.shape_of(x)
    if not n.flag("allowzero"):
        target[: x.rank] = [
            _copied_if_zero(facts, *pair) for pair in zip(target, source, strict=False)
        ]
    for wanted in target:
        facts.require(le(-1, wanted), "a target size cannot be below -1")
    open_axes = [axis for axis, wanted in enumerate(target) if not _is_given(facts, wanted)]
    n.expect(target.count(-1) <= 1, "only one target size may be -1")
    if -1 in target:
        target[target.index(-1)] = missing_size(facts, source, [t for t in target if t != -1])
    elif open_axes:  # only the run tells which size is -1, if any
        given = product(dims.maximum(t, -t) if a in open_axes else t for a, t in enumerate(target))
        unknowns = dims.total(dims.lt(target[axis], 0).truth for axis in open_axes)
        facts.require(le(unknowns, 1), "only one target size may be -1")
        facts.require(le(unknowns, given), AMBIGUOUS)
        missing = dims.floordiv(product(source), given)
        for axis in open_axes:
            target[axis] = dims.if_nonnegative(target[axis], target[axis], missing)
    return b.reshape(x, target)


def _copied_if_zero(facts: Facts, wanted: Size, old: Size) -> Size:
    if isinstance(wanted, int):
        return old if wanted == 0 else wanted
    # Copying changes nothing where `old` is 0 too, as when `wanted` divides it.
    if dims.exact_quotient(old, wanted) is not None or _divides_up_to_scale(wanted, old):
        return wanted
    harmless = eq(dims.if_zero(wanted, old, 0), 0)
    if facts.assume(harmless, "a computed target size of 0 does not copy another size"):
        return wanted
    return facts.simplify(dims.if_zero(wanted, old, wanted))


def _divides_up_to_scale(wanted: Size, old: Size) -> bool:
    return dims.exact_quotient(old * dims.terms_of(wanted)[0][1], wanted) is not None


def _is_given(facts: Facts, wanted: Size) -> bool:
    if facts.proves(le(0, wanted)):
        return True
    return dims.estimate(wanted) >= 0 and facts.assume(le(0, wanted), "a computed size is not -1")


@converter("Flatten")
def flatten(n: NodeContext) -> Value:
    x, axis = n[0], n.integer("axis", 1)
    n.expect(abs(axis) <= x.rank, f"there is no axis {axis} in rank {x.rank}")
    return n.b.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


def _axes(n: NodeContext) -> list[int] | None:
    if given := n.optional(1):
        return n.known_ints(given, "the axes")
    return n.integers("axes") if n.has("axes") else None


@converter("Unsqueeze")
def unsqueeze(n: NodeContext) -> Value:
    axes = _axes(n)
    n.expect(axes is not None, "the axes are missing")
    return n.b.unsqueeze(n[0], axes or [])


@converter("Squeeze")
def squeeze(n: NodeContext) -> Value:
    axes = _axes(n)
    if not axes:
        axes = [a for a, size in enumerate(n[0].shape) if n.scope.model.is_one(n.facts, size)]
    return n.b.squeeze(n[0], axes)


@converter("Transpose")
def transpose(n: NodeContext) -> Value:
    return n.b.transpose(n[0], n.integers("perm", range(n[0].rank)[::-1]))


@converter("Expand")
def expand(n: NodeContext) -> Value:
    target = n.sizes(n[1])
    for size in target:
        n.facts.require(le(0, size), "a size cannot be negative")
    return n.b.broadcast_to(n[0], n.b.broadcast_shapes(n[0].shape, target))


@converter("Tile", since=6)
def tile(n: NodeContext) -> Value:
    b, x, repeats = n.b, n[0], n.sizes(n[1], n[0].rank)
    n.expect(len(repeats) == x.rank, f"there are {len(repeats)} repeats for rank {x.rank}")
    return tiled(b, x, repeats)


@converter("DepthToSpace")
def depth_to_space(n: NodeContext) -> Value:
    b, block = n.b, n.integer("blocksize")
    batch, channels, height, width = n[0].shape
    depth = dims.floordiv(channels, block * block)
    if n.choice("mode", "DCR", "CRD") == "DCR":
        cells, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    else:
        cells, order = (depth, block, block), (0, 1, 4, 2, 5, 3)  # type: ignore[assignment]
    spread = b.transpose(b.reshape(n[0], (batch, *cells, height, width)), order)
    return b.reshape(spread, (batch, depth, height * block, width * block))


@converter("SpaceToDepth")
def space_to_depth(n: NodeContext) -> Value:
    b, block = n.b, n.integer("blocksize")
    batch, channels, height, width = n[0].shape
    rows, columns = dims.floordiv(height, block), dims.floordiv(width, block)
    order = (0, 3, 5, 1, 2, 4) if n.choice("mode", "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    cells = b.transpose(b.reshape(n[0], (batch, channels, rows, block, columns, block)), order)
    return b.reshape(cells, (batch, channels * block * block, rows, columns))
