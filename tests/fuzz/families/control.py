"""If, Loop and Scan, whose bodies are random steps that also read the enclosing graph."""

import numpy as np

from fuzz.families.sizes import expression, length
from fuzz.sketch import require
from fuzz.steps import step, wander
from fuzz.tensors import BOOL, FEEDS, INT64, count

_MOST_TRIPS = 4


def condition(g, x):
    if x.rank and g.chance(0.5):
        return g.op("Less", g.scalar(expression(g, x, 1)), g.pick(1, 2, 6, 20))
    if x.exact and x.is_number and x.rank and g.chance(0.4):
        total = g.op("ReduceSum", g.cast(x, INT64), keepdims=0)
        return g.op("Greater", total, 0)
    return g.constant(g.chance(0.5), BOOL) if g.chance(0.1) else g.input((), BOOL)


def carried(g, x):
    """A body's input. Its values change with the iteration, so nothing may round them."""
    state = g.placeholder(x.values)
    state.exact, state.scale = False, np.maximum(x.scale, 2)
    return state


def inheriting(results, sources, gain=1):
    """Gives a region's results the precision of the values that its body returns."""
    for result in results:
        result.exact = not result.is_float or all(source.exact for source in sources)
        result.scale = np.max([result.peaks, *(gain * source.scale for source in sources)], axis=0)
    return results


@step(1.5)
def branch(g, x):
    test, alike = condition(g, x), g.chance(0.5)
    (then, a), (otherwise, b) = (
        g.subgraph([], lambda: [wander(g, x, g.pick(0, 1, 2), alike)]) for _ in range(2)
    )
    return inheriting([g.op("If", test, then_branch=then, else_branch=otherwise)], a + b)


@step(1.5)
def loop(g, x):
    require(x.is_float and count(x.shape).max() < 50_000)
    stacks = g.chance(0.4)
    # onnxruntime cannot know the shape of a stack of nothing.
    trips = g.fed(g.random.randint(int(stacks), _MOST_TRIPS) for _ in range(FEEDS))
    if x.rank and not stacks and g.chance(0.4):
        trips = g.scalar(length(g, x, _MOST_TRIPS))
    turn, go_on, state = g.placeholder([0] * FEEDS), g.placeholder([True] * FEEDS), carried(g, x)

    def body():
        y = g.op("Tanh", g.tamed(wander(g, state, g.pick(1, 2), keep_shape=True)))
        y = g.op("Add", y, g.op("Mul", g.cast(turn, x.dtype), 0.125))
        again = g.op("Less", turn, g.pick(0, 1, 2)) if g.chance(0.3) else go_on
        return [again, y, *([g.op("Sub", y, state)] if stacks else [])]

    graph, (_, *returned) = g.subgraph([turn, go_on, state], body)
    results = g.ops(len(returned), "Loop", trips, g.constant(True, BOOL), x, body=graph)
    return inheriting(results, [state, *returned], _MOST_TRIPS)


@step()
def growing_loop(g, x):
    """A state that gets longer, as the cache of a decoder does."""
    require(x.rank and count(x.shape).max() < 20_000)
    axis = g.axis(x.rank)
    turn, go_on, state = (g.placeholder(each) for each in ([0] * FEEDS, [True] * FEEDS, x.values))

    def body():
        piece = g.op("Slice", g.pick(state, x), starts=[0], ends=[g.pick(1, 3)], axes=[axis])
        return [go_on, g.op("Concat", state, piece, axis=axis)]

    graph, _ = g.subgraph([turn, go_on, state], body)
    trips = g.fed(g.random.randint(0, _MOST_TRIPS) for _ in range(FEEDS))
    return inheriting([g.op("Loop", trips, g.constant(True, BOOL), x, body=graph)], [x])


@step()
def rotating_loop(g, x):
    """States that trade places, and so shapes. The body may return what it captured."""
    require(x.rank and count(x.shape).max() < 20_000)
    firsts = [x, *(g.operand(g.shape(x.rank), x.dtype) for _ in range(g.pick(1, 2)))]
    turn, go_on = g.placeholder([0] * FEEDS), g.placeholder([True] * FEEDS)
    states = [g.placeholder(first.values) for first in firsts]
    nexts = [*states[1:], g.pick(states[0], states[0], states[1], x)]
    graph, _ = g.subgraph([turn, go_on, *states], lambda: [go_on, *nexts])
    trips = g.fed(g.random.randint(0, _MOST_TRIPS) for _ in range(FEEDS))
    results = g.ops(len(states), "Loop", trips, g.constant(True, BOOL), *firsts, body=graph)
    return inheriting(results, firsts)


@step()
def scan(g, x):
    require(x.is_float and x.rank and count(x.shape).all())
    axis = g.random.randrange(x.rank)
    require(max(x.shape[axis]) <= 65)
    first = g.input(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)
    state, item = carried(g, first), carried(g, first)

    def body():  # a contraction, so that errors do not pile up over a long axis
        y = g.op("Tanh", g.op("Add", g.op("Mul", state, 0.5), item))
        return [y, g.op("Mul", y, item)]

    graph, returned = g.subgraph([state, item], body)
    results = g.ops(
        2,
        "Scan",
        first,
        x,
        body=graph,
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[g.pick(0, 1)],
        scan_output_axes=[g.random.randrange(x.rank)],
        scan_output_directions=[g.pick(0, 1)],
    )
    return inheriting(results, [x, *returned], 4)
