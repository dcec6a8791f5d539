"""Topological sort of ONNX nodes, which some exporters and editors leave out of order."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

import onnx

from anyshape.errors import ModelError, printable


def describe(node: onnx.NodeProto) -> str:
    """How errors name a node. One without a name goes by its first output."""
    return printable(f"node '{name_of(node)}' ({node.op_type})")


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next((output for output in node.output if output), ""))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """The names that `node` needs from around it, those of its subgraphs included."""
    yield from node.input
    for graph in subgraphs(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(output for inner in graph.node for output in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)]
        yield from (name for name in [*used, *(o.name for o in graph.output)] if name not in own)


def topological_sort(
    nodes: Sequence[onnx.NodeProto], given: Container[str]
) -> list[onnx.NodeProto]:
    """Puts each node after its producers, and otherwise keeps the order.

    The names in `given` may not be redefined.
    """
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for output in filter(None, node.output):
            if output in producers or output in given:
                raise ModelError(f"{describe(node)}: '{output}' is defined twice")
            producers[output] = index
    done: dict[int, None] = {}
    path: dict[int, Iterator[str]] = {}
    for root in range(len(nodes)):
        if root not in done:
            path[root] = names_read(nodes[root])
        while path:
            index = next(reversed(path))
            needed = (producers[name] for name in path[index] if name in producers)
            earlier = next((other for other in needed if other not in done), None)
            if earlier is None:
                del path[index]
                done[index] = None
            elif earlier in path:
                raise ModelError(
                    f"{describe(nodes[earlier])} depends on its own output, in a cycle"
                )
            else:
                path[earlier] = names_read(nodes[earlier])
    return [nodes[index] for index in done]
