"""From a seed to a model and its feeds."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

import fuzz.families  # noqa: F401 (registers the steps)
from fuzz import oracle
from fuzz.sketch import MOST_ELEMENTS, Sketch, declared, names_read
from fuzz.steps import STEPS, apply
from fuzz.tensors import BOOL, FEEDS, FLOAT32, FLOAT64, INT32, INT64, Tensor, count

_FIRST_DTYPES = [FLOAT32] * 16 + [FLOAT64] * 2 + [INT64, INT32, BOOL, np.uint8, np.int8, np.float16]


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: list[oracle.Feed]
    outputs: list[Tensor]


def case_of(g: Sketch, outputs: list[Tensor]) -> Case:
    """The part of the graph that `outputs` need."""
    needed, nodes = {x.name for x in outputs}, []
    for node in reversed(g.nodes):
        if needed.intersection(node.output):
            nodes.insert(0, node)
            needed.update(names_read(node))
    inputs = [each for each in g.inputs if each.name in needed]
    graph = helper.make_graph(
        nodes,
        "fuzz",
        inputs,
        [declared(x, [None] * x.rank) for x in outputs],
        [each for each in g.initializers if each.name in needed],
    )
    feeds = [{x.name: g.tensors[x.name].values[feed] for x in inputs} for feed in range(FEEDS)]
    return Case(oracle.model_of(graph, g.opset), feeds, outputs)


def disturbed(case: Case, g: Sketch) -> oracle.Feed:
    """One of the feeds with another size or another integer. Often it is no longer valid."""
    feed = dict(g.pick(*case.feeds))
    dims = {x.name: x.type.tensor_type.shape.dim for x in case.model.graph.input}
    free = [
        (name, axis, dim.dim_param or (name, axis))
        for name in feed
        for axis, dim in enumerate(dims[name])
        if not dim.HasField("dim_value")
    ]
    integers = [name for name, x in feed.items() if x.dtype in (INT32, INT64) and x.size]
    if integers and g.chance(0.5):
        name = g.pick(*integers)
        feed[name] = feed[name].copy()
        feed[name].flat[g.random.randrange(feed[name].size)] = g.pick(0, -1, 9, -70, 70)
    elif free:
        name, axis, chosen = g.pick(*free)
        size = g.pick(0, 0, 1, feed[name].shape[axis] + 1, feed[name].shape[axis] // 2)
        for name, axis, _ in (each for each in free if each[2] == chosen):
            shape = feed[name].shape
            feed[name] = np.resize(feed[name], (*shape[:axis], size, *shape[axis + 1 :]))
    return feed


def generate(seed: int, families: Collection[str] = ()) -> tuple[Sketch, list[Tensor], list[str]]:
    """A graph, its outputs and the names of its steps. `families` are made much more likely."""
    g = Sketch(seed)
    # Each graph favours a few families, so that their steps meet each other.
    favoured = families or g.random.sample(sorted({each.family for each in STEPS}), 2)
    weights = [each.weight * (8 if each.family in favoured else 1) for each in STEPS]
    shapes = iter(lambda: g.shape(g.pick(1, 2, 2, 2, 3, 3, 3, 4, 4, 5)), None)
    shape = next(shape for shape in shapes if count(shape).max() <= MOST_ELEMENTS // 2)
    g.pool.append((g.weights if g.chance(0.2) else g.input)(shape, g.pick(*_FIRST_DTYPES)))
    results: list[Tensor] = []
    taken: list[str] = []
    length = g.random.randint(2, 30 if g.chance(0.05) else 9)
    while len(taken) < length:
        (chosen,) = g.random.choices(STEPS, weights)
        x = g.pool[-1] if g.chance(0.65) else g.pick(*g.pool)
        if new := apply(g, chosen, x):
            results += new
            g.pool += [y for y in reversed(new) if y.is_ordinary and y.rank <= 6]
            taken.append(chosen.name)
    read = {name for node in g.nodes for name in names_read(node)}
    outputs = [x for x in results if x.name not in read or g.chance(0.1)]
    if g.chance(0.25):  # a value from the middle of a pattern must survive its fusion
        outputs.append(g.tensors[g.pick(*g.nodes).output[0]])
    if g.chance(0.05):
        outputs.append(g.pool[0])
    return g, list(dict.fromkeys(outputs)), taken
