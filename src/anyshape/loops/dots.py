"""The dot instructions that a CPU's matmul micro-kernel can be built from, as one table."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from anyshape.graph.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from anyshape.target import TargetMachine

# Narrower operands of a matmul are widened to one of these dtypes.
SUM_DTYPES = ("float32", "float64", "int32", "int64", "uint32", "uint64")


@dataclass(frozen=True)
class Dot:
    """An instruction that adds `terms` products of `left` and `right` to each lane of a sum.

    The `terms` numbers of either operand fill one lane. So the micro-kernel always broadcasts a
    lane of the left operand and loads vectors of the right, whichever the instruction is.
    """

    instruction: str
    left: DType
    right: DType
    sum: DType
    terms: int = 1
    feature: str | None = None  # what the CPU must have
    most_vector_bytes: int = 64
    largest_right: int | None = None  # a larger magnitude could saturate it

    def __str__(self) -> str:
        return f"{self.instruction}_{self.left}"

    def runs_on(self, target: TargetMachine) -> bool:
        has_feature = self.feature is None or self.feature in target.features
        return has_feature and target.vector_bytes <= self.most_vector_bytes


# Among the rows for one right operand, the faster come first. All but int16 run anywhere.
DOTS = [
    *(Dot("multiply_add", dtype, dtype, dtype) for dtype in map(np.dtype, SUM_DTYPES)),
    Dot("vpdpbusd", UINT8, INT8, INT32, 4, "avx512vnni"),
    Dot("vpdpbusd", UINT8, INT8, INT32, 4, "avxvnni", most_vector_bytes=32),
    Dot("pmaddubsw", UINT8, INT8, INT32, 4, "avx512bw", largest_right=64),
    Dot("pmaddubsw", UINT8, INT8, INT32, 4, "ssse3", most_vector_bytes=32, largest_right=64),
    Dot("pmaddwd", UINT8, INT8, INT32, 4, "avx512bw"),
    Dot("pmaddwd", UINT8, INT8, INT32, 4, "sse2", most_vector_bytes=32),
    Dot("sdot", INT8, INT8, INT32, 4, "dotprod"),
    Dot("smull", INT8, INT8, INT32, 4, "neon", largest_right=127),
    Dot("shift_multiply_add", INT8, INT8, INT32, 4, "neon"),
    Dot("shift_multiply_add", UINT8, INT8, INT32, 4),
    Dot("vpdpwssd", INT16, INT16, INT32, 2, "avx512vnni"),
    Dot("vpdpwssd", INT16, INT16, INT32, 2, "avxvnni", most_vector_bytes=32),
    Dot("pmaddwd", INT16, INT16, INT32, 2, "avx512bw"),
    Dot("pmaddwd", INT16, INT16, INT32, 2, "sse2", most_vector_bytes=32),
]


def _rows_for(right: DType) -> list[Dot]:
    if right.name == "bfloat16":  # not in the table, since its dtype takes long to import
        return [Dot("vdpbf16ps", right, right, FLOAT32, 2, "avx512bf16")]
    return [dot for dot in DOTS if dot.right == right]


def multiplies(right: DType, target: TargetMachine) -> bool:
    return any(dot.runs_on(target) for dot in _rows_for(right))


def select_dot(
    right: DType, target: TargetMachine, is_within: Callable[[int], bool] = lambda _: False
) -> Dot:
    """Returns the target's fastest instruction for a right operand of this dtype.

    `is_within` tells whether that operand is known not to exceed a magnitude.
    """
    usable = (dot for dot in _rows_for(right) if dot.runs_on(target))
    return next(dot for dot in usable if not dot.largest_right or is_within(dot.largest_right))
