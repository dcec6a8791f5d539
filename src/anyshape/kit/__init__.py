"""The public way to define an operator: one class, from which every way to call it follows."""

from anyshape.dims import (
    ceildiv,
    eq,
    floordiv,
    if_nonnegative,
    if_zero,
    le,
    lt,
    maximum,
    minimum,
    mod,
    ne,
    product,
)
from anyshape.graph import TensorType
from anyshape.kit.checker import check
from anyshape.kit.declarations import Attribute, Call, Input
from anyshape.kit.kernel import Kernel
from anyshape.kit.nesting import apply
from anyshape.kit.operator import Operator
from anyshape.kit.registration import register
from anyshape.kit.scalars import Memory, Scalar
from anyshape.tiling.shares import Shares
from anyshape.tiling.stages import Stage
from anyshape.tiling.targets import Target

__all__ = [
    "Attribute", "Call", "Input", "Kernel", "Memory", "Operator", "Scalar", "Shares", "Stage",
    "Target", "TensorType", "apply", "ceildiv", "check", "eq", "floordiv", "if_nonnegative",
    "if_zero", "le", "lt", "maximum", "minimum", "mod", "ne", "product", "register",
]  # fmt: skip
