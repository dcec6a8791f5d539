"""How far two correct engines may be apart on a tensor.

A tensor is *exact* if no rounding went into it, and then engines must agree on every bit. Only
exact tensors may reach an operator that jumps (Floor, Less, ArgMax). Any other tensor has a
*scale*, which follows how each operator amplifies or damps the errors of its operands.
"""

from __future__ import annotations

import numpy as np

from fuzz.tensors import FEEDS, Tensor, count, peak

TOLERANCE = 1e-5  # times the scale: about 80 float32 roundings
TOLERANCES = {"full": TOLERANCE, "half": 1e-3, "int8": 0.04, "int4": 0.3}

# These select or move elements.
_MOVES = """
    Abs Ceil Clip Compress Concat ConstantOfShape DepthToSpace Expand Flatten Floor Gather
    GatherElements GatherND Identity Max MaxPool Min Neg OneHot Pad ReduceMax ReduceMin Relu Reshape
    ReverseSequence Round Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unique
    Unsqueeze Where
""".split()
# These do not round as long as all numbers are short binary fractions.
_ARITHMETIC = """
    Add Cast CastLike CumSum Mod Mul Range ReduceL1 ReduceSum ScatterElements ScatterND Sub Sum
""".split()
_SUMS = "CumSum ReduceL1 ReduceSum ReduceSumSquare ScatterElements ScatterND".split()
_MEANS = "GlobalAveragePool ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean".split()
_PRODUCTS = "Conv ConvTranspose Einsum Gemm MatMul".split()


def _is_short(array: np.ndarray) -> bool:
    """Whether the product of two such numbers, or the sum of many, fits float32."""
    return peak(array) <= 64 and bool((np.round(array * 64.0) == array * 64.0).all())


def fits_half(array: np.ndarray) -> bool:
    """No float16 value may be rounded: onnxruntime leaves out the roundings between its nodes."""
    return bool((np.abs(array) < 16).all() and (array * 8 % 1 == 0).all())


def is_exact(op_type: str, operands: list[Tensor], values: list[np.ndarray]) -> bool:
    if values[0].dtype.kind != "f":
        return True
    if not all(operand.exact for operand in operands):
        return False
    arrays = [*values, *(value for x in operands if x.is_float for value in x.values)]
    return op_type in _MOVES or (op_type in _ARITHMETIC and all(map(_is_short, arrays)))


def _root_mean_square(x: Tensor) -> np.ndarray:
    return np.array([np.linalg.norm(value) / max(value.size, 1) ** 0.5 for value in x.values])


def scale_of(op_type: str, operands: list[Tensor], values: list[np.ndarray]) -> np.ndarray:
    own = np.array([peak(value) for value in values])
    floats = [operand for operand in operands if operand.is_float]
    if not floats:
        return own
    x, y = floats[0], floats[:2][-1]
    inherited = np.max([operand.scale for operand in floats], axis=0)
    sizes = np.array([max(value.size, 1) for value in values])
    if op_type == "Mul":
        inherited = np.maximum(x.scale * y.peaks, y.scale * x.peaks)
    elif op_type == "Div":
        least = np.array([np.abs(value).min(initial=np.inf) for value in y.values])
        inherited = np.maximum(x.scale, y.scale * own) / np.maximum(least, 1e-3)
    elif op_type in ("Exp", "Softmax"):
        inherited = np.maximum(inherited, 1) * own
    elif op_type in _PRODUCTS:
        terms = count(x.shape[-1:]) if op_type == "MatMul" else count(y.shape) ** 0.5
        spread = np.fmax(x.scale * _root_mean_square(y), y.scale * _root_mean_square(x))
        inherited, own = np.sqrt(terms) * spread, own * np.maximum(np.sqrt(terms) / 8, 1)
    elif op_type in (*_SUMS, *_MEANS):
        longest = np.max([np.ones(FEEDS), *x.shape], axis=0)
        terms = longest if op_type == "CumSum" else np.maximum(count(floats[-1].shape) / sizes, 1)
        inherited = inherited * (np.sqrt(terms) if op_type in _SUMS else 1)
        own = own * np.maximum(terms / 256, 1)  # a sum taken in order drifts with its length
    elif op_type not in (*_MOVES, *_ARITHMETIC):
        inherited = np.maximum(inherited, 1)  # onnxruntime's functions have an absolute error
    return np.fmax(own, inherited)


def difference(
    got: np.ndarray, want: np.ndarray, tensor: Tensor, feed: int, precision: str = "full"
) -> str | None:
    """How `got` is wrong, if it is."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if want.dtype.kind == "f":
        slack = 0 if tensor.exact and precision == "full" else TOLERANCES[precision]
        same = np.isclose(got, want, slack, slack * tensor.scale[feed], equal_nan=True)
    else:
        same = got == want
    if same.all():
        return None
    at = tuple(np.argwhere(~same)[0].tolist())
    return (
        f"{list(want.shape)} differs in {np.count_nonzero(~same)} places, "
        f"first at {list(at)}: {got[at]}, not {want[at]}"
    )
