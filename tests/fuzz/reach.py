"""Which primitives, passes, fusions and kernel variants the compilations of a run have reached."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from unittest import mock

from anyshape.api.provider import ProgramProvider
from anyshape.compiler import Options, graph_passes
from anyshape.dims import dense_strides
from anyshape.fusion.fuser import Fused, FusedGraph, FusedModule
from anyshape.graph import Graph, Module, Node
from anyshape.host.scope import Scope
from anyshape.host.sharing import generalize_similar
from anyshape.loops import AttentionKernel, LoopKernel, MatmulKernel, Nest
from anyshape.loops.functions import FUNCTIONS, REDUCTIONS
from anyshape.loops.schedule import Loop, schedule
from anyshape.loops.vectorization import vectorization_of
from anyshape.loops.weight_formats import Quantized
from anyshape.primitives.base import Primitive
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.reductions import Reduce
from anyshape.primitives.tile_transform import TileTransform
from anyshape.target import resolve_target

_VARIANTS = [
    *(f"product of {right}" for right in "float32 float64 float16 bfloat16 int8 int32".split()),
    *(f"product of {bits}-bit weights" for bits in (2, 4, 8)),
    "product through addresses",
    *("product with zero points", "product staged", "product in place", "product batched"),
    *("product by rows", "product by columns", "product by filters", "product transposed"),
    *("attention plain", "attention grouped", "attention skipping", "attention ragged"),
    *("loops with siblings", "loops in pieces", "loops ordered", "loops with saved rows"),
    *("loops across", "loops interleaved", "loops jammed"),
    *("a kernel used twice", "a kernel in init", "a scatter in place", "a value stored transposed"),
    *("a kernel generalized", "an operand overwritten", "tiles of 2 outputs", "tiles of 4 outputs"),
]
# Only the operator kit, a GPU or PyTorch makes these, or no kernel is made of them on a CPU.
_OUT_OF_REACH = {
    "Cumulative",
    "Fourier",
    "RandomBits",  # onnxruntime draws other numbers
    "OperatorCall",
    "pass lower-operators",
    "WrittenKernel",
    "BlockMatMul",
    "NotNegative",
    "DropoutScales",
    "SegmentMatMul",
}


def everything() -> set[str]:
    def leaves(kind):
        below = [each for each in kind.__subclasses__() if each.__module__.startswith("anyshape.p")]
        return [name for each in below for name in leaves(each)] or [kind.__name__]

    reductions = (f"reduce {kind}" for kind in REDUCTIONS)
    passes = (f"pass {name}" for name in graph_passes(resolve_target("cpu"), Options()))
    return {*leaves(Primitive), *FUNCTIONS, *reductions, *passes, *_VARIANTS} - _OUT_OF_REACH


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    reached: set[str] = set()

    census = collections.Counter()

    def observe(stage, result):
        nonlocal census
        if isinstance(result, Module):
            if census != (census := _census(result.graph)) and stage != "imported":
                reached.add(f"pass {stage}")
        elif isinstance(result, FusedModule):
            reached.update(_parts_of(result.main))
            if any(own is not each.code for own, each in generalize_similar(result.main).values()):
                reached.add("a kernel generalized")

    def is_temporary(scope, cell, original=Scope.is_temporary):
        if found := original(scope, cell):
            reached.add("an operand overwritten")
        return found

    with (
        mock.patch.object(ProgramProvider, "observer", staticmethod(observe)),
        mock.patch.object(Scope, "is_temporary", is_temporary),
    ):
        yield reached


def _name(node: Node) -> str:
    if isinstance(node.op, Reduce):
        return f"reduce {node.op.kind}"
    return node.op.function if isinstance(node.op, Elementwise) else type(node.op).__name__


def _census(graph: Graph) -> collections.Counter:
    """What a pass changes if it finds anything to do."""
    return collections.Counter(
        (_name(node), *(x.type for x in node.results)) for node in graph.nodes
    )


def _saves_rows(steps) -> bool:
    return any(isinstance(step, Loop) and (step.saved or _saves_rows(step.steps)) for step in steps)


def _parts_of(fused: FusedGraph) -> Iterator[str]:
    for region in fused.regions.values():
        yield from _parts_of(region)
    for node in fused.graph.nodes:
        yield from (type(node.op).__name__, _name(node))
        if isinstance(node.op, TileTransform) and len(node.op.matrix) < len(node.op.matrix[0]):
            yield f"tiles of {len(node.op.matrix)} outputs"
    steps = [step for step in fused.steps if isinstance(step, Fused) and step.kernel]
    if len({id(step.kernel) for step in steps}) < len(steps):
        yield "a kernel used twice"
    for step in steps:
        yield from (name for name, holds in _variants(step, fused).items() if holds)


def _variants(step: Fused, fused: FusedGraph) -> dict[str, object]:
    root, storage = step.roots[0], fused.storage
    common = {
        "a kernel in init": root.is_static,
        "a scatter in place": storage.donor(root),
        "a value stored transposed": storage.strides(root) != dense_strides(root.shape),
    }
    match kernel := step.kernel:
        case MatmulKernel(format=format, lines=lines):
            is_quantized = isinstance(format, Quantized)
            right = f"{format.bits}-bit weights" if is_quantized else format.name
            return common | {
                f"product of {right}": True,
                f"product {'staged' if isinstance(kernel.a, Nest) else 'in place'}": True,
                "product through addresses": kernel.runs,
                "product with zero points": is_quantized and format.has_zero_points,
                "product batched": kernel.batch,
                "product transposed": getattr(kernel.a, "is_transposed", False),
                f"product by {'columns' if lines and lines.are_columns else 'rows'}": lines,
                "product by filters": lines and lines.taps > 1,
            }
        case AttentionKernel():
            return common | {
                f"attention {'plain' if kernel.row.extent == root.shape[-2] else 'grouped'}": True,
                "attention skipping": kernel.visible,
                "attention ragged": kernel.live,
            }
        case LoopKernel(nests=nests):
            return common | {
                "loops with siblings": len(step.roots) > 1,
                **{
                    f"loops {way}": any(getattr(vectorization_of(nest), way) for nest in nests)
                    for way in ("across", "interleaved", "jammed")
                },
                "loops in pieces": len(nests) > 1,
                "loops ordered": any(nest.ordered for nest in nests),
                "loops with saved rows": any(_saves_rows(schedule(nest)) for nest in nests),
            }
    return common
