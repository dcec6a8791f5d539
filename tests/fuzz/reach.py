"""Which primitives, fusions and kernel variants the compilations of a run have reached."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from unittest import mock

from anyshape.host import lowering
from anyshape.loops import AttentionKernel, LoopKernel, MatmulKernel, Nest
from anyshape.loops.functions import FUNCTIONS, REDUCTIONS
from anyshape.passes.fusion import Fused, FusedGraph
from anyshape.primitives.base import Primitive
from anyshape.primitives.pointwise import Elementwise
from anyshape.primitives.reductions import Reduce

_VARIANTS = [
    *(f"product of {right}" for right in "float32 float64 float16 bfloat16 int8 int32".split()),
    *("product of codes", "product staged", "product in place", "product batched"),
    *("attention plain", "attention grouped", "attention skipping"),
    *("loops with siblings", "loops in pieces", "loops ordered", "a kernel used twice"),
]
# Only the operator kit, a GPU or PyTorch makes these.
_OUT_OF_REACH = {"WrittenKernel", "BlockMatMul", "NotNegative", "expm1"}


def everything() -> set[str]:
    def leaves(kind):
        below = [each for each in kind.__subclasses__() if each.__module__.startswith("anyshape.p")]
        return [name for each in below for name in leaves(each)] or [kind.__name__]

    reductions = (f"reduce {kind}" for kind in REDUCTIONS)
    return {*leaves(Primitive), *FUNCTIONS, *reductions, *_VARIANTS} - _OUT_OF_REACH


@contextlib.contextmanager
def recording() -> Iterator[set[str]]:
    reached: set[str] = set()

    def fuse(*arguments, original=lowering.fuse):
        fused = original(*arguments)
        reached.update(_parts_of(fused))
        return fused

    with mock.patch.object(lowering, "fuse", fuse):
        yield reached


def _parts_of(fused: FusedGraph) -> Iterator[str]:
    for node in fused.graph.nodes:
        yield type(node.op).__name__
        if isinstance(node.op, Elementwise):
            yield node.op.function
        elif isinstance(node.op, Reduce):
            yield f"reduce {node.op.kind}"
    steps = [step for step in fused.steps if isinstance(step, Fused) and step.kernel]
    if len({id(step.kernel) for step in steps}) < len(steps):
        yield "a kernel used twice"
    for step in steps:
        match kernel := step.kernel:
            case MatmulKernel():
                yield f"product of {'codes' if kernel.codes else kernel.panels.buffer.dtype}"
                yield f"product {'staged' if isinstance(kernel.a, Nest) else 'in place'}"
                yield from ["product batched"] * bool(kernel.batch)
            case AttentionKernel():
                is_grouped = kernel.row.extent != step.roots[0].shape[-2]
                yield f"attention {'grouped' if is_grouped else 'plain'}"
                yield from ["attention skipping"] * bool(kernel.visible)
            case LoopKernel():
                yield from ["loops with siblings"] * (len(step.roots) > 1)
                yield from ["loops in pieces"] * (len(kernel.nests) > 1)
                yield from ["loops ordered"] * any(nest.ordered for nest in kernel.nests)
