"""The graph passes in their order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from anyshape.graph import Graph, Node, Value, verify_graph
from anyshape.passes.byte_products import multiply_bytes
from anyshape.passes.devices import (
    block_products,
    narrow_products,
    split_long_reductions,
    widen_scatters,
)
from anyshape.passes.hidden_keys import skip_hidden_keys
from anyshape.passes.layout import pack_products
from anyshape.passes.log_sums import keep_small_terms
from anyshape.passes.merge_products import merge_products
from anyshape.passes.narrowing import narrow
from anyshape.passes.reciprocals import use_reciprocals
from anyshape.passes.simplify import simplify
from anyshape.passes.sink_views import sink_views
from anyshape.passes.storage import behind_reshapes
from anyshape.passes.winograd import use_winograd
from anyshape.primitives.control import Loop
from anyshape.primitives.views import Copy
from anyshape.target import Target

Pass = Callable[[Graph], Graph]


def _passes(target: Target) -> dict[str, Pass]:
    if target.device:
        early: dict[str, Pass] = {"narrow products": narrow_products}
        late: dict[str, Pass] = {
            "split long reductions": split_long_reductions,
            "widen scatters": widen_scatters,
            "block products": block_products,
        }
    else:
        early = {"multiply bytes": lambda graph: multiply_bytes(graph, target)}
        late = {
            "skip hidden keys": skip_hidden_keys,
            "winograd": use_winograd,
            "pack products": lambda graph: pack_products(graph, target),
        }
    return {
        "simplify": simplify,
        "keep small terms": keep_small_terms,
        **early,
        "use reciprocals": use_reciprocals,
        "narrow": narrow,
        "sink views": sink_views,
        "merge products": merge_products,
        **late,
        "own outputs": _with_own_outputs,
    }


def stages(graph: Graph, target: Target) -> Iterator[tuple[str, Graph]]:
    """The graph after each pass, verified. The last is ready for fusion."""
    for name, run in _passes(target).items():
        before, graph = graph, run(graph)
        if graph is not before:
            verify_graph(graph)
        yield name, graph


def optimise(graph: Graph, target: Target) -> Graph:
    return dict(stages(graph, target)).popitem()[1]


def _with_own_outputs(graph: Graph) -> Graph:
    """Copies each output that would share memory with an input, a constant or another output."""
    nodes, outputs = [], []
    for node in graph.nodes:
        if node.op.regions:  # the graph is fresh from the pass before, so nothing else holds it
            node.op = node.op.with_regions(tuple(map(_with_own_outputs, node.op.regions)))
        nodes.append(node)
    taken: set[Value] = set()
    for output in graph.outputs:
        base = behind_reshapes(output)
        if base.op is None or base.is_static or base in taken or isinstance(base.op, Loop):
            copy = Node(Copy(), (output,), base.producer.origin if base.producer else "an output")
            copy.results = (Value(output.type, copy),)
            nodes.append(copy)
            output = copy.results[0]
        taken.add(base)
        outputs.append(output)
    return Graph(graph.facts, graph.inputs, nodes, outputs)
