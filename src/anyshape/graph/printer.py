"""Prints the graph IR as text."""

from __future__ import annotations

from anyshape.graph.ir import Graph, Value

_LONGEST_SHOWN_CONTENTS = 8


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}))


def _lines(graph: Graph, names: dict[Value, str]) -> list[str]:
    def define(value: Value) -> str:
        names[value] = f"%{len(names)}"
        return f"{names[value]}: {value.type}"

    lines = [f"graph({', '.join(map(define, graph.inputs))})"]
    for guard in graph.facts.guards:
        lines.append(f"  {'assume' if guard.is_assumption else 'require'} {guard.condition}")
    for node in graph.nodes:
        arguments = [names[operand] for operand in node.operands]
        contents = node.results[0].contents if node.results else None
        if contents is None:
            attributes = node.op.attributes.items()
            arguments += [f"{k}={v}" for k, v in attributes if not isinstance(v, Graph)]
        elif contents.size <= _LONGEST_SHOWN_CONTENTS:
            arguments.append(str(contents.tolist()))
        results = ", ".join(map(define, node.results))
        lines.append(f"  {results} = {type(node.op).__name__}({', '.join(arguments)})")
        lines += ["    " + line for region in node.op.regions for line in _lines(region, names)]
    return [*lines, f"  return {', '.join(names[value] for value in graph.outputs)}"]
