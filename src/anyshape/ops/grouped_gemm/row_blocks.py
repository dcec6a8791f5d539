"""Cuts consecutive groups of rows into blocks, and loops over those in a graph.

A loop's results are stacked, so they must all be equally tall. A block is therefore a group, or a
part of one that has more than twice the mean number of rows. Only real rows are computed, empty
groups have no block, and the stack has at most about three times the rows, however uneven they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape import kit
from anyshape.dims import Size
from anyshape.errors import InputError
from anyshape.graph import Array, Value
from anyshape.graph.dtypes import INT64
from anyshape.kit import Attribute, Input, Memory, TensorType, lt
from anyshape.ops.routing.modes import ENDS, PAIRS
from anyshape.primitives import GraphBuilder
from anyshape.primitives.regions import build_loop

NEGATIVE_SIZE = "group_list gives a group {value} rows"
UNKNOWN_GROUP = "group_list names group {value}, which has no weight"


class RowBlocks(NamedTuple):
    table: Value  # for each block its group, its first row and its number of rows
    places: Value  # for each row its row in the stack, or -1 if it is in no group
    blocks: Size
    height: Size  # the most rows in a block
    rows: Size  # the number of rows that are in a group


def cut_into_blocks(
    b: GraphBuilder, group_list: Value, kind: int, rows: Size, groups: Size, start: Size = 0
) -> RowBlocks:
    """Cuts the groups into blocks. `start` is the id of the first group in a list of pairs."""
    table, places, summary = kit.apply(b, _Cut, group_list, kind, rows, groups, start)
    return RowBlocks(table, places, *(b.item(b.slice(summary, 0, i, 1), 0) for i in range(3)))


def map_blocks(
    b: GraphBuilder, cut: RowBlocks, x: Value, compute: Callable[[GraphBuilder, Value, Size], Value]
) -> Value:
    """The stack of `compute(builder, rows of x, their group)` over all blocks, as a matrix."""

    def body(inner: GraphBuilder, block: Size, _: list[Value]) -> Any:
        entry = inner.slice(cut.table, 0, block, 1)
        group, first, count = (inner.item(inner.slice(entry, 1, i, 1), 0) for i in range(3))
        result = compute(inner, inner.slice(x, 0, first, count), group)
        inner.facts.require(kit.le(count, cut.height), "a block fits its place in the stack")
        return inner.constant(True), [], [inner.pad(result, 0, 0, cut.height - count)]

    (stack,) = build_loop(b, cut.blocks, [], body)
    return b.reshape(stack, (stack.shape[0] * stack.shape[1], stack.shape[2]))


def member(b: GraphBuilder, tensor: Value, group: Size) -> Value:
    """`tensor[group]`. If the tensor is constant, its matrices are packed once, all together."""
    return b.squeeze(b.slice(tensor, 0, group, 1), [0])


def groups_of(
    group_list: Array, kind: int, rows: int, groups: int, start: int
) -> Iterator[tuple[int, int, int]]:
    """The group, first row and number of rows of each group that has any."""
    entries, first = group_list.tolist(), 0
    if kind == ENDS:
        entries = [end - before for before, end in zip([0, *entries], entries, strict=False)]
    for group, size in entries if kind == PAIRS else enumerate(entries, start):
        if size < 0:
            raise InputError(NEGATIVE_SIZE.format(value=size))
        if kind == PAIRS and size == 0:
            return
        if not 0 <= group - start < groups:
            raise InputError(UNKNOWN_GROUP.format(value=group))
        if count := min(size, rows - first):
            yield group - start, first, count
        first += count


class _Cut(kit.Operator):
    name = "row_blocks"
    writes_everything = True
    inputs = (Input("group_list"),)
    attributes = (
        Attribute("kind", int),
        *(Attribute(name, int, varies=True) for name in ("rows", "groups", "start")),
    )
    outputs = ("table", "places", "summary")

    def infer(self, call: kit.Call) -> Sequence[TensorType]:
        shapes = (2 * call.group_list.shape[0], 3), (call.rows,), (3,)
        return [TensorType(INT64, shape) for shape in shapes]

    def kernel(self, k: kit.Kernel, call: kit.Call, plan: None) -> None:
        table, places, summary = k.results
        filled = k.workspace(INT64, call.group_list.shape[0], 3)
        with k.tasks(1):
            count, rows, largest = _read_groups(k, call, filled)
            height = k.size(kit.minimum(largest, 2 * kit.ceildiv(rows, kit.maximum(count, 1))))
            blocks = k.local(INT64)
            blocks[()] = 0
            with k.loop(0, count) as entry:
                first, size = k.size(filled[entry, 1]), k.size(filled[entry, 2])
                with k.loop(first, first + size, height) as top:
                    block, length = k.size(blocks[()]), kit.minimum(height, first + size - top)
                    table[block, 0], table[block, 1] = filled[entry, 0], top
                    table[block, 2], blocks[()] = length, block + 1
                    with k.vector(length) as i:
                        places[top + i] = block * height + i
            with k.vector(call.rows - rows) as i:
                places[rows + i] = -1
            summary[0], summary[1], summary[2] = blocks[()], height, rows

    def reference(self, group_list: Array, **attributes: int) -> Any:
        filled = list(groups_of(group_list, **attributes))
        sizes = [size for _, _, size in filled]
        height = min(max(sizes), 2 * -(-sum(sizes) // len(sizes))) if sizes else 0
        blocks = [
            (group, top, min(height, first + size - top))
            for group, first, size in filled
            for top in range(first, first + size, height)
        ]
        table = np.zeros((2 * len(group_list), 3), INT64)
        places = np.full(attributes["rows"], -1, INT64)
        for block, (group, top, length) in enumerate(blocks):
            table[block] = group, top, length
            places[top : top + length] = block * height + np.arange(length)
        return table, places, np.array([len(blocks), height, sum(sizes)], INT64)


def _read_groups(k: kit.Kernel, call: kit.Call, filled: Memory) -> tuple[Size, Size, Size]:
    """Writes what `groups_of` yields. Returns their number, their rows, and the most in one."""
    entries, goes_on = k.reads(call.group_list), k.local(bool)
    count, rows, largest, end = (k.local(INT64) for _ in range(4))
    count[()] = rows[()] = largest[()] = end[()] = 0
    goes_on[()] = True
    with k.loop(0, entries.shape[0]) as entry, k.when(goes_on[()]):
        given = (entries[entry, 1] if call.kind == PAIRS else entries[entry]).to(INT64)
        before = k.keep(end[()])
        size = k.keep(k.checked(given - before, given >= before, NEGATIVE_SIZE))
        group = k.number(entry)
        if call.kind == ENDS:
            end[()] = given
        elif call.kind == PAIRS:
            goes_on[()] = size > 0
            named = entries[entry, 0].to(INT64)
            is_known = (named >= call.start) & (named - call.start < call.groups)
            group = k.keep(k.checked(named, is_known | (size <= 0), UNKNOWN_GROUP) - call.start)
        kept = k.size(size.apply("min", k.number(call.rows) - rows[()]))
        with k.when(lt(0, kept)):
            place = k.size(count[()])
            filled[place, 0], filled[place, 1], filled[place, 2] = group, rows[()], kept
            count[()], largest[()] = place + 1, largest[()].apply("max", kept)
            rows[()] += kept
    return k.size(count[()]), k.size(rows[()]), k.size(largest[()])
