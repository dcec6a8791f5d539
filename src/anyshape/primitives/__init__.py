"""The primitive operations that front ends decompose into, the graph builder, the interpreter."""

from anyshape.primitives.builder import GraphBuilder
from anyshape.primitives.interpreter import BrokenAssumptionError, interpret
from anyshape.primitives.regions import build_if, build_loop

__all__ = ["BrokenAssumptionError", "GraphBuilder", "build_if", "build_loop", "interpret"]
