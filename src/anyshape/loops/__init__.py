"""The kernel IR: terms with views over loop axes, and the kernels made of them."""

from anyshape.loops.builder import TermBuilder
from anyshape.loops.kernels import (
    AttentionKernel,
    Kernel,
    LoopKernel,
    MatmulKernel,
    Nest,
    Rows,
    SortKernel,
)
from anyshape.loops.terms import Buffer, Failure, Index, Load, Store, Term, When
from anyshape.loops.views import Axis, View

__all__ = [
    "AttentionKernel", "Axis", "Buffer", "Failure", "Index", "Kernel", "Load", "LoopKernel",
    "MatmulKernel", "Nest", "Rows", "SortKernel", "Store", "Term", "TermBuilder", "View", "When",
]  # fmt: skip
