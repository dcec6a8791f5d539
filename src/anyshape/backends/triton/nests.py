"""Triton schedules for loop nests: pointwise work, row reductions, scatters and scans."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from anyshape.backends.triton import scalars
from anyshape.backends.triton.points import Point, Running, Tile, bare, walks_along, wants_lanes
from anyshape.backends.triton.routines import Routine, Scene, Writer, fitted
from anyshape.backends.triton.values import Value, all_of
from anyshape.dims import Size, estimate, product, total
from anyshape.loops import Axis, Load, LoopKernel, Nest, Store
from anyshape.loops.functions import identity_of
from anyshape.loops.terms import Apply, Reduce, walk
from anyshape.tiling.blocks import NestBlocks, nest_blocks

_SCANS = {"add": ("sum", "tl.cumsum"), "mul": ("prod", "tl.cumprod")}
_SHORT_ROW = 256
_SHORTEST_NPU_ROW = 32  # its buffer pads shorter ones


def loop_routines(kernel: LoopKernel, scene: Scene) -> Iterator[Routine]:
    for nest in kernel.nests:
        blocks = nest_blocks(scene.device, nest)
        stored = {store.buffer for store in nest.stores}
        reloads = [t for t in walk(nest.stores) if isinstance(t, Load) and t.buffer in stored]
        if nest.ordered and reloads:
            yield _ordered(nest, reloads[0], scene, blocks)
        elif passes := _passes(nest):
            yield from _row_wise(nest, passes, scene, blocks)
        else:
            yield _pointwise(nest, scene, blocks)


def _not_empty(scene: Scene, axes: Sequence[Axis]) -> list[Size]:
    return [scene.count([axis]) - 1 for axis in axes]


def _tiles(scene: Scene, axes: Sequence[Axis], lanes: int, dimension: int = 0) -> list[Tile]:
    """Tiles over `axes`. A GPU flattens them; an NPU has no vector division, so uses the last."""
    if scene.device.is_gpu:
        return [Tile(axes, fitted(scene.most(axes), lanes), dimension)]
    return [Tile(axes[:-1]), Tile(axes[-1:], fitted(scene.most(axes[-1:]), lanes), dimension)]


def _pointwise(nest: Nest, scene: Scene, blocks: NestBlocks) -> Routine:
    axes, split = nest.axes, _crossing(nest)
    if not scene.device.is_gpu and len(axes) > 1:
        columns = fitted(scene.most(axes[-1:]), blocks.elements)
        outer = _tiles(scene, axes[:-1], blocks.elements // max(columns, _SHORTEST_NPU_ROW))
        tiles = [*outer, Tile(axes[-1:], columns, int(outer[-1].lanes > 1))]
    elif split:  # a square, so that both the loads and the stores touch whole lines
        side = fitted(math.isqrt(blocks.elements), blocks.elements)
        rows, columns = (fitted(scene.most(part), side) for part in (axes[:split], axes[split:]))
        tiles = [Tile(axes[:split], rows), Tile(axes[split:], columns, 1)]
    else:
        tiles = _tiles(scene, axes, blocks.elements)
    writer = Writer(scene, "pointwise", tiles[-1].dimension + 1)
    with Point(writer).tiled(*tiles) as point:
        point.run(nest.stores)
    return writer.finish(_not_empty(scene, axes))


def _crossing(nest: Nest) -> int:
    """The number of axes up to the one that a full-sized transposed load walks along, or 0."""
    for term in walk(nest.stores):
        is_full = isinstance(term, Load) and term.axes.issuperset(nest.axes)
        if is_full and nest.axes and not walks_along(term, nest.axes[-1]):
            for count, axis in enumerate(nest.axes, 1):
                if walks_along(term, axis):
                    return count
    return 0


def _passes(nest: Nest) -> list[Reduce]:
    """The reductions whose loops take a block at each step."""
    reductions = [term for term in walk(nest.stores) if isinstance(term, Reduce)]
    return [term for term in reductions if wants_lanes(term.axis, term.operands)]


def _rows_and_rest(nest: Nest) -> tuple[list[Axis], list[Axis]]:
    """The axes that programs share out, and those that each runs through after a reduction."""
    reductions = [term for term in walk(nest.stores) if isinstance(term, Reduce)]
    axes = sorted(nest.axes, key=lambda axis: -sum(axis in term.axes for term in reductions))
    for count in range(len(axes)):
        ready = [term for term in reductions if term.axes.issubset(axes[:count])]
        work = total(_extents(term) for term in ready)
        # Repeating a reduction is better than leaving much more than that to a single program.
        if ready and estimate(product(a.extent for a in axes[count + 1 :])) <= estimate(work):
            return axes[:count], axes[count:]
    return axes, []


def _extents(term: Reduce) -> Size:
    body = bare(term.operands[0])
    return term.axis.extent * (_extents(body) if isinstance(body, Reduce) else 1)


def _row_wise(
    nest: Nest, passes: Sequence[Reduce], scene: Scene, blocks: NestBlocks
) -> Iterator[Routine]:
    rows, rest = _rows_and_rest(nest)
    looped = [term.axis for term in passes] + rest[-1:]
    longest = max(looped, key=lambda axis: scene.most([axis]))
    most, terms = scene.most([longest]), walk(passes)
    is_across = rows and not any(walks_along(t, a) for t in terms for a in looped)
    choices: list[tuple[int, int, list[Size]]]  # rows, lanes, when
    if is_across and any(walks_along(term, rows[-1]) for term in terms):
        lanes = fitted(most, blocks.elements // 32)
        choices = [(blocks.elements // lanes, lanes, [])]
    elif most <= blocks.longest_row:  # each row is loaded once, and stays in registers
        lanes = fitted(most, blocks.longest_row)
        padded = lanes if scene.device.is_gpu else max(lanes, _SHORTEST_NPU_ROW)
        choices = [(max(blocks.elements // padded, 1), lanes, [])]
    elif not rows:
        choices = [(1, blocks.longest_row, [])]
    else:
        excess = scene.count([longest]) - _SHORT_ROW
        choices = [
            (max(blocks.elements // 64, 1), 64, [-excess]),
            (1, blocks.elements, [excess - 1]),
        ]
    for count, lanes, when in choices:
        if scene.is_possible(when):
            tiles = _tiles(scene, rows, count)
            writer = Writer(scene, "reduce", 2 if tiles[-1].lanes > 1 else 1)
            with Point(writer, lanes).tiled(*tiles) as point:
                point.run(nest.stores, rest)
            warps = fitted(tiles[-1].lanes * lanes / 512, 16, 4)
            yield writer.finish([*when, *_not_empty(scene, nest.axes)], warps=warps)


def _ordered(nest: Nest, reload: Load, scene: Scene, blocks: NestBlocks) -> Routine:
    """The routine of a scatter or a scan, whose nest reads what it has written."""
    (store,) = nest.stores
    value = bare(store.operands[0])
    assert isinstance(value, Apply)
    if reload.offset == store.offset:
        if value.function in ("add", "max", "min") and store.dtype.itemsize >= 4:
            return _atomic(nest, value, scene, blocks)
    elif isinstance(step := bare(value.operands[1]), Apply) and step.function in _SCANS:
        return _scan(nest, step, scene, blocks)
    writer = Writer(scene, "in_order", 1)
    free = [axis for axis in nest.axes if axis not in nest.ordered]
    with Point(writer).tiled(*_tiles(scene, free, blocks.elements // 8)) as point:
        _one_by_one(point, store, [axis for axis in nest.axes if axis in nest.ordered])
    return writer.finish(_not_empty(scene, nest.axes))


def _one_by_one(point: Point, store: Store, axes: Sequence[Axis]) -> None:
    if axes:
        with point.loop(axes[0], 1) as inner:
            _one_by_one(inner, store, axes[1:])
    else:
        point.run([store])
        point.fn.barrier()


def _atomic(nest: Nest, combined: Apply, scene: Scene, blocks: NestBlocks) -> Routine:
    (store,), function, writer = nest.stores, combined.function, Writer(scene, "scatter", 1)
    with Point(writer).tiled(*_tiles(scene, nest.axes, blocks.elements)) as point:
        fn, shape = point.fn, point.shape(store.axes)
        place, mask = point.place(store), point.mask(store.axes, store.when)
        update = point.value(combined.operands[1]).spread(shape)
        if function == "add" or not update.type.is_float:
            fn.atomic(function, place, update, mask)
        else:  # floats are compared by their bits, so only a NaN of the right sign always wins
            winner = fn.constant(math.nan if function == "max" else -math.nan, update.type)
            old = fn.atomic(function, place, fn.where(update.ne(update), winner, update), mask)
            fn.atomic(function, place, winner, all_of(mask, old.ne(old)))
    return writer.finish(_not_empty(scene, nest.axes))


def _scan(nest: Nest, step: Apply, scene: Scene, blocks: NestBlocks) -> Routine:
    (store,), (axis,), (kind, running) = nest.stores, nest.ordered, _SCANS[step.function]
    rows, element = [a for a in nest.axes if a is not axis], step.operands[1]
    lanes = fitted(scene.most([axis]), blocks.elements if walks_along(store, axis) else 32, 2)
    tiles = _tiles(scene, rows, max(blocks.elements // lanes, 1))
    writer = Writer(scene, "scan", 2 if tiles[-1].lanes > 1 else 1)
    with Point(writer).tiled(*tiles) as point:
        fn, type = point.fn, scalars.register_type(store.dtype)
        identity = identity_of(kind, store.dtype)
        point.hoist([element], [axis])
        start = fn.constant(identity, type, point.shape(frozenset(rows)))
        before = Running(kind, start, scene.most([axis]) / lanes)
        with point.loop(axis, lanes) as inner:
            block: Value = fn.where(inner.runs[axis].mask, inner.value(element), identity)
            block = block.spread(inner.shape(store.axes))
            # Triton widens small integers before it scans them.
            wide = block.to(type._replace(bits=max(type.bits, 32)))
            within = fn.call(running, wide.type, wide.shape, wide, writer.rank - 1).to(type)
            result = scalars.to_memory(scalars.combine(kind, before.get(), within), store.dtype)
            fn.store(inner.place(store), result, inner.mask(store.axes))
            before.add(scalars.fold(kind, block))
    return writer.finish(_not_empty(scene, nest.axes))
