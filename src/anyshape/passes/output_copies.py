"""Copy insertion: no output shares memory with an input, a weight or another output."""

from __future__ import annotations

from anyshape.graph import Graph, Node, Value
from anyshape.primitives.control import Loop
from anyshape.primitives.sources import Parameter
from anyshape.primitives.views import Copy, behind_reshapes


def copy_aliased_outputs(graph: Graph) -> Graph:
    nodes, outputs = [], []
    for node in graph.nodes:
        if node.op.regions:  # the graph is fresh from the pass before, so nothing else holds it
            node.op = node.op.with_regions(tuple(map(copy_aliased_outputs, node.op.regions)))
        nodes.append(node)
    taken: set[Value] = set()
    for output in graph.outputs:
        base = behind_reshapes(output)
        if (
            base.op is None
            or base.is_static
            or base in taken
            or isinstance(base.op, Loop | Parameter)
        ):
            copy = Node(Copy(), (output,), base.producer.origin if base.producer else "an output")
            copy.results = (Value(output.type, copy),)
            nodes.append(copy)
            output = copy.results[0]
        taken.add(base)
        outputs.append(output)
    return Graph(graph.facts, graph.inputs, nodes, outputs)
