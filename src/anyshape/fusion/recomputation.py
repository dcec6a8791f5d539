"""The cost model of recomputation: finds inlined values that a kernel would compute many times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from anyshape.dims import estimate, product
from anyshape.fusion.elements import Elements
from anyshape.graph import Value
from anyshape.loops import Kernel, LoopKernel
from anyshape.loops.schedule import Item, evaluations, schedule
from anyshape.loops.terms import Reduce, Term, walk
from anyshape.loops.vectorization import own_cost
from anyshape.primitives.base import Fusible

_MOST_REPEATS = 3.5  # the passes of a norm over one row stay below this
_NEGLIGIBLE_COST = 5  # no more than it costs to store and load
_WORTH_THREADS = 16_384


def recomputed_values(kernel: Kernel, elements: Elements, members: Sequence[Value]) -> list[Value]:
    """The `members` to materialize because the kernel recomputes them too often.

    `members` are in topological order. The producers of a value that is returned are left out,
    since materializing it may end their recomputation too.
    """
    counts: Counter[Item] = Counter()
    for nest in kernel.all_nests:
        outer = set().union(*(store.axes for store in nest.stores)).difference(nest.axes)
        times = estimate(product(axis.extent for axis in outer))
        is_large = estimate(product(axis.extent for axis in nest.axes)) >= _WORTH_THREADS
        for item, count in evaluations(schedule(nest), times):
            # A reduction outside all loops would keep the whole nest on one thread.
            blocks_threads = (
                isinstance(kernel, LoopKernel)
                and isinstance(item, Reduce)
                and not item.axes
                and is_large
            )
            counts[item] += _WORTH_THREADS if blocks_threads else count
    recomputed: list[Value] = []
    excused: set[Value] = set()
    for value in reversed(members):
        terms = set(elements.inlined.get(value, {}).values())
        computes = isinstance(value.op, Fusible) and not value.op.is_view and value.operands
        if value not in excused and computes and value not in elements.unstorable:
            repeats = sum(counts[term] for term in terms) / max(estimate(value.count), 1)
            if repeats > _MOST_REPEATS and any(_is_costly(term) for term in terms):
                recomputed.append(value)
                excused.add(value)
        if value in excused:
            excused.update(value.operands)
    return recomputed


def _is_costly(term: Term) -> bool:
    parts = walk([term])
    if any(isinstance(part, Reduce) for part in parts):
        return True
    return bool(term.axes) and sum(map(own_cost, parts)) > _NEGLIGIBLE_COST
