"""The Triton matmul template. Its operands are any terms, so it does convolutions too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from anyshape.backends.triton import scalars
from anyshape.backends.triton.points import Point, Tile, walks_along
from anyshape.backends.triton.routines import Routine, Scene, Writer, fitted
from anyshape.backends.triton.values import I32, Name, Value, Variable
from anyshape.dims import Size, as_atom, ceildiv, minimum, mod, total
from anyshape.loops import Axis, Load, Nest
from anyshape.loops.block_kernels import BlockMatmulKernel
from anyshape.loops.terms import walk
from anyshape.tiling.blocks import SMALLEST_SIDE, VECTOR_BYTES, MatmulBlock, matmul_blocks

# Programs that run together take this many blocks of rows, so that they share cached loads.
_BAND = 8


def side_for(scene: Scene, axis: Axis, longest: int) -> int:
    """The side of a block that the matrix units take, no longer than `axis` needs."""
    return fitted(scene.most([axis]), longest, SMALLEST_SIDE)


def operand(point: Point, hook: Nest, summed: Axis) -> Value:
    """A hook's block as the matrix units take it: zero beyond the end of the axis `summed`."""
    (store,), (term,) = hook.stores, hook.stores[0].operands
    value = point.value(term)
    if not (isinstance(term, Load) and summed in term.axes and term.buffer not in point.given):
        value = point.fn.where(point.runs[summed].mask, value, 0)
    return scalars.to_memory(value, store.dtype).spread(point.shape(frozenset(hook.axes)))


def dot(a: Value, b: Value, sums: Value) -> Value:
    """`a @ b + sums`, in full float32: Triton's default would round the operands to TF32."""
    type, shape = sums.type, (a.shape[0], b.shape[1])
    return a.fn.call(
        "tl.dot", type, shape, a, b, sums, input_precision="ieee", out_dtype=Name(str(type))
    )


def banded(number: Value, height: Value, width: Value) -> tuple[Value, Value]:
    """The row and the column of block `number`, counting down the columns of one band at a time."""
    top = number // (width * _BAND) * _BAND
    band, within = number.fn.map("tl.minimum", height - top, _BAND), number - top * width
    return top + within % band, within // band


def matmul_routines(kernel: BlockMatmulKernel, scene: Scene) -> Iterator[Routine]:
    """The routines of a matmul, by block size and by alignment.

    Rows are loaded in whole vectors only if Triton can see that their lengths allow it.
    """
    element_bytes = kernel.a.stores[0].dtype.itemsize
    multiple = VECTOR_BYTES // element_bytes
    is_across = any(walks_along(term, kernel.column) for term in walk(kernel.b.stores))
    lengths = [scene.count([axis]) for axis in [kernel.inner, *[kernel.column] * is_across]]
    doubtful = [length for length in lengths if mod(length, multiple) != 0]
    atoms = [atom for length in doubtful if (atom := as_atom(length))]
    is_odd: list[Size] = []
    if not doubtful or (scene.device.is_gpu and len(atoms) == len(doubtful)):
        rest = total(mod(length, multiple) for length in doubtful)
        for block, when in _choices(kernel, scene, matmul_blocks(scene.device, element_bytes)):
            writer = Writer(scene, "matmul", 2, dict.fromkeys(atoms, multiple))
            yield _routine(kernel, writer, block, [-rest, *when])
        is_odd = [rest - 1]
    if doubtful:
        blocks = matmul_blocks(scene.device, element_bytes, is_aligned=False)
        for block, when in _choices(kernel, scene, blocks):
            yield _routine(kernel, Writer(scene, "matmul", 2), block, [*is_odd, *when])


def _choices(
    kernel: BlockMatmulKernel, scene: Scene, choices: Sequence[MatmulBlock]
) -> Iterator[tuple[MatmulBlock, list[Size]]]:
    """Each block with its launch condition: the largest that gives enough programs runs."""
    earlier: list[Size] = []
    height, width = scene.count([kernel.row]), scene.count([kernel.column])
    for choice in choices:
        rows = side_for(scene, kernel.row, choice.rows)
        columns = side_for(scene, kernel.column, choice.columns)
        inner = side_for(scene, kernel.inner, choice.inner)
        if kernel.a.stores[0].dtype.itemsize == 1:
            inner = max(inner, 2 * SMALLEST_SIDE)  # an instruction sums 32 bytes
        programs = scene.count(kernel.batch) * ceildiv(height, rows) * ceildiv(width, columns)
        # The margin is not negative if there are enough programs and rows are not mostly padding.
        margin = minimum(programs - choice.fewest_programs, height - rows // 2 - 1)
        when = [*earlier, 0 if choice is choices[-1] else margin]
        if scene.is_possible(when):
            yield choice._replace(rows=rows, columns=columns, inner=inner), when
        earlier.append(-margin - 1)


def _routine(
    kernel: BlockMatmulKernel, writer: Writer, block: MatmulBlock, when: list[Size]
) -> Routine:
    scene = writer.scene
    fn, start, inner = writer.fn, Point(writer, 32), kernel.inner
    rows, columns = Tile([kernel.row], block.rows), Tile([kernel.column], block.columns, 1)
    down, across = start.blocks(rows), start.blocks(columns)
    with start.program(scene.count(kernel.batch) * down * across) as number:
        height, width = start.size(down, I32), start.size(across, I32)
        matrix, number = number // (height * width), number % (height * width)
        top, left = banded(number, height, width)
        point = start.at(
            start.block(Tile(kernel.batch), matrix),
            start.block(rows, top),
            start.block(columns, left),
        )
        point.hoist([*kernel.a.stores, *kernel.b.stores], [inner])
        type = scalars.register_type(kernel.tile.dtype)
        sums = Variable(fn.constant(0, type, (block.rows, block.columns)))
        with point.starts(inner, block.inner) as first:
            a, b = (
                operand(point.at(point.run_at([inner], first, block.inner, dimension)), hook, inner)
                for hook, dimension in ((kernel.a, 1), (kernel.b, 0))
            )
            sums.set(dot(a, b, sums.get()))
        result = sums.get()
        point.given[kernel.tile] = lambda *_: result
        point.run(kernel.epilogue.stores)
    warps = fitted(block.rows * block.columns / 128, block.warps)
    return writer.finish(when, warps=warps, stages=block.stages, contracts=True)
