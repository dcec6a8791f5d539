"""Loop scheduling: loop order, the vector axis, and loop-invariant code motion.

Each term goes in the outermost loop that binds its axes. So the mean in `x[i, j] - mean[i]`
becomes a first pass over row `i`, and a norm or a softmax needs no rule of its own. A costly
term that one pass over a row computes is saved for the later passes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from anyshape.dims import Call, estimate
from anyshape.loops.access import local_calls
from anyshape.loops.kernels import Nest
from anyshape.loops.terms import (
    Broadcast,
    Reduce,
    Store,
    Term,
    axes_of,
    loaded_positions,
    postorder,
    walk,
)
from anyshape.loops.vectorization import is_transposed, own_cost, suits_vectors, vectorization_of
from anyshape.loops.views import Axis

Item: TypeAlias = "Term | Call"
Step: TypeAlias = "Term | Call | Loop"

STRIP = 64  # a few cache lines of each transposed row
_WORTH_SAVING = 3  # a store and a load cost less than this many instructions


@dataclass(eq=False)
class Loop:
    """A loop of the nest, or the one that computes `reduction`."""

    axis: Axis
    is_vector: bool
    reduction: Reduce | None
    steps: list[Step]
    restored: list[Term]
    saved: list[Term] = field(default_factory=list)
    # The rest follows from `Vectorization`.
    strip: int = 0  # if set, the loop only cuts its axis into strips for one further inside
    transposed: list[Term] = field(default_factory=list)  # in a strip: what goes through tiles
    is_interleaved: bool = False
    is_jammed: bool = False
    is_in_jam: bool = False


def schedule(nest: Nest, cut: Collection[Axis] = ()) -> list[Step]:
    """The steps of `nest`. The caller must bind any axes that are not the nest's own.

    It may run only a part of the `cut` axes.
    """
    reductions = [term for term in walk(nest.stores) if isinstance(term, Reduce)]
    axes, how = list(nest.axes), vectorization_of(nest, cut)
    if not nest.ordered:  # axes that reductions vary along go outside, so no reduction repeats
        axes.sort(key=lambda axis: -sum(axis in term.axes for term in reductions))
    if how.axis and (partner := how.across or how.interleaved):
        axes = [*(axis for axis in axes if axis not in (how.axis, partner)), how.axis, partner]
    outer = frozenset().union(*(store.axes for store in nest.stores)).difference(axes)
    steps = _Scheduler(how.axis).block(nest.stores, outer, set(), axes, None)
    if how.axis and any(how[1:]):
        *around, second, last = nest_loops(steps)
        if how.across:
            terms = (step for step in last.steps if isinstance(step, Term))
            last.transposed = [x for x in terms if is_transposed(x, how.axis, how.across)]
            strips = Loop(how.across, False, None, [second], [], strip=STRIP)
            (around[-1].steps if around else steps)[-1] = strips
        last.is_interleaved = last.axis is how.interleaved
        second.is_jammed = last.is_in_jam = second.axis is how.jammed and last.is_vector
    return steps


def evaluations(steps: Sequence[Step], times: int = 1) -> Iterator[tuple[Item, int]]:
    """Each item with an estimate of how often it is evaluated there."""
    for step in steps:
        if isinstance(step, Loop):
            yield from evaluations(
                step.steps, times * (1 if step.strip else estimate(step.axis.extent))
            )
            if step.reduction:
                yield step.reduction, times
        else:
            yield step, times


def nest_loops(steps: Sequence[Step]) -> list[Loop]:
    """The loops over the nest's own axes, outermost first."""
    last = steps[-1]
    return [last, *nest_loops(last.steps)] if isinstance(last, Loop) and not last.reduction else []


class _Scheduler:
    def __init__(self, vector_axis: Axis | None) -> None:
        self._vector_axis = vector_axis
        self._needs = functools.cache(self._find_needs)
        self._axes = functools.cache(self._find_axes)

    @staticmethod
    def _find_axes(item: Item) -> frozenset[Axis]:
        return item.axes if isinstance(item, Term) else axes_of([item.size])

    def _find_needs(self, item: Item) -> Sequence[Item]:
        """The dependencies of `item`. Those of a reduction are its loop-invariant parts."""
        if isinstance(item, Reduce):

            def inside(part: Item) -> Sequence[Item]:
                return self._needs(part) if item.axis in self._axes(part) else ()

            return [
                x
                for x in postorder(list[Item](item.operands), inside)
                if item.axis not in self._axes(x)
            ]
        sizes = item.sizes if isinstance(item, Term) else item.args
        return [
            *(item.operands if isinstance(item, Term) else ()),
            *loaded_positions(sizes),
            *(call for size in sizes for call in local_calls(size)),
        ]

    def _missing(self, roots: Sequence[Item], known: Set[Item]) -> list[Item]:
        order = postorder(roots, lambda item: () if item in known else self._needs(item))
        return [item for item in order if item not in known]

    def block(
        self,
        roots: Sequence[Term],
        bound: frozenset[Axis],
        known: set[Item],
        inner: Sequence[Axis],
        vector: Axis | None,
    ) -> list[Step]:
        steps: list[Step] = []
        passes: list[Loop] = []

        def add_loop(axis: Axis, body: Sequence[Term], reduction: Reduce | None) -> None:
            around = vector if reduction is None or vector in reduction.axes else None
            if reduction:
                is_vector = around is None and suits_vectors(axis, body)
            else:
                is_vector = axis is self._vector_axis
            kept = {item for item in known if axis not in self._axes(item)}
            restored = [] if vector else self._restore(axis, body, kept, passes)
            rest = () if reduction else inner[1:]
            inside = self.block(
                body, bound | {axis}, kept.union(restored), rest, axis if is_vector else around
            )
            passes.append(Loop(axis, is_vector, reduction, inside, restored))
            steps.append(passes[-1])

        for item in self._missing(roots, known):
            if self._axes(item) <= bound and not (inner and isinstance(item, Store)):
                if isinstance(item, Reduce):
                    add_loop(item.axis, item.operands, item)
                else:
                    steps.append(item)
                known.add(item)
        if inner:
            add_loop(inner[0], roots, None)
        return steps

    def _restore(
        self, axis: Axis, roots: Sequence[Term], known: Set[Item], passes: Sequence[Loop]
    ) -> list[Term]:
        """The terms that a pass should take from the `passes` before it, which then save them."""
        computed: dict[Item, Loop] = {}
        for loop in passes:
            for step in loop.steps if loop.axis is axis else ():
                item = step.reduction if isinstance(step, Loop) else step
                if isinstance(item, Term) and not isinstance(item, Broadcast):
                    computed.setdefault(item, loop)
        restored: list[Term] = []

        def needs(item: Item) -> Sequence[Item]:
            if item in known:
                return ()
            if isinstance(item, Term) and item in computed:
                parts = self._missing([item], known)
                if (
                    sum(_WORTH_SAVING if isinstance(x, Reduce) else own_cost(x) for x in parts)
                    >= _WORTH_SAVING
                ):
                    restored.append(item)
                    if item not in computed[item].saved:
                        computed[item].saved.append(item)
                    return ()
            return self._needs(item)

        postorder(list[Item](roots), needs)
        return restored
