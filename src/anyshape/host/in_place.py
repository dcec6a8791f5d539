"""In-place analysis: finds results that can overwrite a dead operand, as a residual sum can.

The cache line that a kernel writes is then one that it has just read, so it need not be fetched.
"""

from __future__ import annotations

from collections.abc import Iterator

from anyshape.fusion.fuser import Fused, FusedGraph
from anyshape.graph import Value
from anyshape.loops import Buffer, Kernel, Load, LoopKernel, MatmulKernel, Rows
from anyshape.loops.terms import Reduce, walk
from anyshape.primitives.views import behind_reshapes


def in_place_candidates(fused: FusedGraph) -> dict[Value, list[Value]]:
    """For each single-result kernel, the operands that it may overwrite, by liveness analysis."""
    storage, found = fused.storage, {}
    live = {storage.buffer(behind_reshapes(output)) for output in fused.graph.outputs}
    for step in reversed(fused.steps):
        if not isinstance(step, Fused):
            live.update(storage.buffer(behind_reshapes(x)) for x in step.operands)
            continue
        if step.kernel and len(step.roots) == 1:
            (root,) = step.roots
            found[root] = [
                x
                for x in map(step.values.__getitem__, _read_where_written(step.kernel))
                if x.type.bytes == root.type.bytes and storage.buffer(x) not in live
            ]
        live.update(map(storage.buffer, step.values.values()))
    return found


def _read_where_written(kernel: Kernel) -> Iterator[Buffer]:
    """The buffers that the last nest reads only at the offset where it stores."""
    if not isinstance(kernel, LoopKernel | MatmulKernel):
        return
    *earlier, nest = kernel.all_nests
    terms = walk(nest.stores)
    if len(nest.stores) > 1 or nest.ordered or any(isinstance(t, Reduce) for t in terms):
        return
    if earlier and isinstance(kernel, LoopKernel):
        return
    (store,) = nest.stores
    excluded = {store.buffer, *kernel.private}
    excluded.update(part.buffer for part in vars(kernel).values() if isinstance(part, Rows))
    excluded.update(t.buffer for n in earlier for t in walk(n.stores) if isinstance(t, Load))
    loads = [term for term in terms if isinstance(term, Load)]
    excluded.update(load.buffer for load in loads if load.offset != store.offset)
    for load in loads:
        if load.buffer not in excluded and load.dtype.itemsize == store.dtype.itemsize:
            yield load.buffer
