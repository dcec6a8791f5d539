"""Register tiles and task plans for matmuls and attention.

The plans work on numbers and on symbolic sizes alike; generated code evaluates them per call.
None of them changes the order of a sum with the number of threads.
"""

from __future__ import annotations

from typing import NamedTuple

from anyshape.dims import Size, ceildiv, floordiv, if_nonnegative, maximum, minimum
from anyshape.target import TargetMachine
from anyshape.tiling.threads import TASKS_PER_THREAD, useful_threads

_MOST_TILE_ROWS = 12
_MOST_BLOCK_ROWS = 288
_MOST_DOT_ROWS = 64
_ATTENTION_BLOCK_TILES = 8
_MOST_SPLIT_HEADS = 32
KEY_BLOCK = 512
SUMMED_AT_ONCE = 1024  # of attention's values; a longer sum goes in blocks, or it would drift


class Tile(NamedTuple):
    """The part of a matmul's result that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def tile_of_width(target: TargetMachine, element_bytes: int, width: int) -> Tile:
    lanes = target.lanes(element_bytes)
    vectors = width // lanes
    # Beside the sums, registers hold one row of the right operand and one number of the left.
    rows = (target.vector_registers - vectors - 2) // vectors
    return Tile(min(rows, 24 // vectors, _MOST_TILE_ROWS), vectors, lanes)


def matmul_tile(target: TargetMachine, element_bytes: int, columns: Size) -> Tile:
    """Returns the widest tile among those that pad `columns` least."""
    lanes = target.lanes(element_bytes)
    widths = [n * lanes for n in ((4, 3, 2) if target.vector_registers > 16 else (2,))]
    if isinstance(columns, int):
        widths = [lanes] if columns <= lanes else widths
        widths.sort(key=lambda width: -columns % width * 32 // max(columns, 1))
    return tile_of_width(target, element_bytes, widths[0])


def attention_tile(target: TargetMachine, element_bytes: int) -> Tile:
    """Attention's tile is narrow, since heads are narrow and sequences may be short."""
    return tile_of_width(target, element_bytes, 2 * target.lanes(element_bytes))


def round_up(size: Size, multiple: int) -> Size:
    return ceildiv(size, multiple) * multiple


class MatmulPlan(NamedTuple):
    """A task multiplies one block of rows by one panel, `block_inner` terms at a time."""

    block_rows: Size
    row_blocks: Size
    panels: Size
    block_inner: Size
    threads: Size


def plan_matmul(
    target: TargetMachine,
    tile: Tile,
    staged: bool,
    batch: Size,
    rows: Size,
    columns: Size,
    inner: Size,
    threads: Size,
    unit: int,
) -> MatmulPlan:
    """`inner` is in steps, and is only cut at multiples of `unit`.

    `staged` says that each thread first copies its block of rows.
    """
    panels = ceildiv(columns, tile.width)
    # The panel in use and the one being prefetched share the cache with the rows.
    most_inner = target.cache_bytes // 5 // (tile.vectors * target.vector_bytes)
    block_inner = round_up(ceildiv(inner, maximum(ceildiv(inner, most_inner), 1)), unit)
    most_rows: Size = _MOST_BLOCK_ROWS
    if staged:
        fitting = floordiv(target.cache_bytes // 2 * tile.lanes // target.vector_bytes, inner + 1)
        most_rows = minimum(maximum(fitting, 8 * tile.rows), most_rows)
    # A few rows cost as much as a full tile: the panel must be read all the same.
    threads = useful_threads(
        batch * (rows + tile.rows) * panels * (inner + 8) * tile.vectors, threads
    )
    wanted = ceildiv(TASKS_PER_THREAD * (threads - 1), maximum(batch * panels, 1))
    blocks = maximum(maximum(ceildiv(rows, most_rows), wanted), 1)
    block_rows = maximum(round_up(ceildiv(rows, blocks), tile.rows), tile.rows)
    return MatmulPlan(
        block_rows, ceildiv(rows, block_rows), panels, maximum(block_inner, 1), threads
    )


def most_dot_rows(inner: Size) -> Size:
    """Up to this many rows, summing the lanes of dot products costs less than transposing."""
    return minimum(maximum(floordiv(inner, 5), 4), _MOST_DOT_ROWS)


class AttentionPlan(NamedTuple):
    """A task takes one block of the queries of one head, or else one of its `key_blocks`."""

    block_rows: Size
    row_blocks: Size
    key_blocks: Size
    threads: Size
    phase: Size = 0  # which launch this is, of those that several key blocks need


def plan_attention(
    tile: Tile, batch: Size, rows: Size, keys: Size, depths: Size, threads: Size
) -> AttentionPlan:
    """`depths` is the length of a key plus that of a value."""
    work = batch * (rows + tile.rows) * ceildiv(keys, tile.width) * tile.vectors * (depths + 32)
    threads = useful_threads(work, threads)
    # A few queries of a few heads, as in decoding, have nothing else to share between threads.
    margin = minimum(minimum(tile.rows - rows, _MOST_SPLIT_HEADS - batch), keys - 2 * KEY_BLOCK)
    key_blocks = if_nonnegative(margin, ceildiv(keys, KEY_BLOCK), 1)
    # With fewer heads than threads, blocks get shorter, though each thread packs its own keys.
    blocks = maximum(floordiv(threads, maximum(batch, 1)), 1)
    blocks = if_nonnegative(margin, 1, blocks)
    block_rows = maximum(minimum(ceildiv(rows, blocks), _ATTENTION_BLOCK_TILES * tile.rows), 1)
    return AttentionPlan(block_rows, ceildiv(rows, block_rows), key_blocks, threads)
