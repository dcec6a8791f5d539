"""Control flow: builds If and Loop nodes from Python functions that build their regions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyshape import dims
from anyshape.dims import Atom, Call, Size, Symbol
from anyshape.errors import ModelError, UnsupportedError
from anyshape.graph import TensorType, Value
from anyshape.graph.dtypes import BOOL
from anyshape.loops.terms import postorder
from anyshape.primitives.base import expect
from anyshape.primitives.builder import GraphBuilder
from anyshape.primitives.control import If, Loop


class Joined(NamedTuple):
    """A vector that a loop concatenates instead of stacking, so its length may change."""

    vector: Value


Branch = Callable[[GraphBuilder], Sequence[Value]]
Turn = tuple[Value, Sequence[Value], Sequence[Value | Joined]]  # go on?, next states, what to stack
Body = Callable[[GraphBuilder, Size, list[Value]], Turn]  # of the iteration and the states

# More iterations than any run can finish, and far from overflowing.
ENDLESS = 2**60


class RanksDifferError(UnsupportedError):
    """The branches give different ranks. Moving later nodes into both branches may cure that."""


def build_if(
    b: GraphBuilder, test: Size, then: Branch, otherwise: Branch, informs: bool = True
) -> Sequence[Value]:
    """The results of `then`, or of `otherwise` if `test` is 0. Both may use outer values.

    Unless it `informs` them, the branches learn nothing from `test`, so like ones share kernels.
    """
    verdict = b.facts.prove(dims.ne(test, 0))
    if verdict is not None:
        return (then if verdict else otherwise)(b)
    origin = b.facts.origin
    regions = b.region(), b.region()
    results: list[Sequence[Value]] = []
    for region, build, other, taken in zip(
        regions, (then, otherwise), (otherwise, then), (dims.ne, dims.eq), strict=True
    ):
        try:
            if informs:
                region.facts.require(taken(test, 0), "the branch is taken")
            results.append(build(region))
        except UnsupportedError:
            raise
        except ModelError as error:  # the model is still good for calls that never get here
            b.facts.origin = origin
            b.facts.require(
                (dims.eq if taken is dims.ne else dims.ne)(test, 0),
                f"a branch that cannot run is taken ({error})",
            )
            return other(b)
    b.facts.origin = origin
    expect(
        len(results[0]) == len(results[1]),
        b.facts,
        "the branches differ in their number of results",
    )
    learned: list[Symbol] = []
    types = tuple(_joined(b, test, regions, pair, learned) for pair in zip(*results, strict=True))
    graphs = [region.finish(outputs) for region, outputs in zip(regions, results, strict=True)]
    op = If(types, tuple(learned), test, *graphs)
    return b.emit_control(op, *regions[0].captured, *regions[1].captured)


def is_outer(size: Size, region: GraphBuilder, also_inner: Sequence[Symbol] = ()) -> bool:
    """Whether `size` means the same outside. A `bcast` needs its guard, which may stay inside."""
    if any(guard.condition.relation == "broadcasts with" for guard in region.facts.guards):
        atoms = postorder(dims.atoms_of(size), _parts)
        if any(isinstance(atom, Call) and atom.function == "bcast" for atom in atoms):
            return False
    inner = {symbol for node in region.graph.nodes for symbol in node.op.binds}.union(also_inner)
    return inner.isdisjoint(dims.symbols_of(size))


def _parts(atom: Atom) -> list[Atom]:
    arguments = atom.args if isinstance(atom, Call) else ()
    return [part for argument in arguments for part in dims.atoms_of(argument)]


def _joined(
    b: GraphBuilder,
    test: Size,
    regions: Sequence[GraphBuilder],
    pair: Sequence[Value],
    learned: list[Symbol],
) -> TensorType:
    x, y = pair
    expect(x.dtype == y.dtype, b.facts, f"one branch gives {x.dtype} and the other {y.dtype}")
    if x.rank != y.rank:
        ranks = f"the branches give ranks {x.rank} and {y.rank}"
        raise RanksDifferError(f"{b.facts.origin}: {ranks}, but ranks must be fixed")
    shape: list[Size] = []
    for left, right in zip(x.shape, y.shape, strict=True):
        if is_outer(left, regions[0]) and regions[1].facts.same(left, right):
            shape.append(left)
        elif is_outer(right, regions[1]) and regions[0].facts.same(left, right):
            shape.append(right)
        elif is_outer(left, regions[0]) and is_outer(right, regions[1]):
            # Clamped, since each size is only known to be valid where its branch is taken.
            shape.append(dims.maximum(dims.if_zero(test, right, left), 0))
        else:
            learned.append(b.facts.fresh())
            shape.append(learned[-1].size)
    return TensorType(x.dtype, tuple(shape))


def build_loop(
    b: GraphBuilder, limit: Size, states: Sequence[Value], body: Body
) -> Sequence[Value]:
    """Runs `body` at most `limit` times. Returns the last states, then the stacked values."""
    origin = b.facts.origin
    shapes = [list(b.shape_of(state)) for state in states]
    learned: list[Symbol] = []
    iteration = b.facts.fresh(0, limit - 1)
    settled = False
    while not settled:  # each round frees the sizes that the body was seen to change
        region = b.region()
        carried = [
            TensorType(s.dtype, tuple(shape)) for s, shape in zip(states, shapes, strict=True)
        ]
        go_on, updated, stacked = body(region, iteration.size, [region.input(t) for t in carried])
        b.facts.origin = origin
        settled = _free_changed_sizes(b, region, carried, updated, shapes, learned)
    go_on = region.reshape(region.cast(go_on, BOOL), ())
    graph = region.finish(
        [go_on, *updated, *(x.vector if isinstance(x, Joined) else x for x in stacked)]
    )
    types, varying = carried, (*learned, iteration)
    count = dims.maximum(limit, 0)
    joined = tuple(n for n, x in enumerate(stacked, len(states)) if isinstance(x, Joined))
    if len(stacked) > len(joined) and not (go_on.constant is not None and go_on.constant.all()):
        learned.append(b.facts.fresh(0, count))
        count = learned[-1].size
    for value in stacked:
        if isinstance(value, Joined):
            learned.append(b.facts.fresh())
            types.append(TensorType(value.vector.dtype, (learned[-1].size,)))
            continue
        shape = [count]
        for size in value.shape:
            if not is_outer(size, region, varying):
                learned.append(b.facts.fresh())
                size = learned[-1].size
            shape.append(dims.maximum(size, 0))
        types.append(TensorType(value.dtype, tuple(map(b.facts.simplify, shape))))
    op = Loop(tuple(types), tuple(learned), limit, iteration, len(states), graph, joined)
    return b.emit_control(op, *states, *region.captured)


def _free_changed_sizes(
    b: GraphBuilder,
    region: GraphBuilder,
    carried: Sequence[TensorType],
    updated: Sequence[Value],
    shapes: list[list[Size]],
    learned: list[Symbol],
) -> bool:
    """Gives a fresh symbol to each size of a state that changes. True if there was none."""
    known = len(learned)
    expect(len(updated) == len(carried), b.facts, "the body must return every state")
    for before, after, shape in zip(carried, updated, shapes, strict=True):
        expect(after.dtype == before.dtype, b.facts, "a state must keep its dtype")
        if after.rank != len(shape):
            raise UnsupportedError(f"{b.facts.origin}: a loop state changes its rank")
        for axis, size in enumerate(before.shape):
            if dims.as_atom(size) not in learned and not region.facts.same(size, after.shape[axis]):
                learned.append(b.facts.fresh())
                shape[axis] = learned[-1].size
    return len(learned) == known
