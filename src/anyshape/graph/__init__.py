"""The graph IR: typed SSA values with symbolic shapes, and regions."""

from anyshape.graph.dtypes import Array, DType
from anyshape.graph.ir import Graph, Kind, Module, Node, Op, TensorType, Value
from anyshape.graph.printer import format_graph
from anyshape.graph.verifier import verify_graph

__all__ = [
    "Array", "DType", "Graph", "Kind", "Module", "Node", "Op", "TensorType", "Value",
    "format_graph", "verify_graph",
]  # fmt: skip
