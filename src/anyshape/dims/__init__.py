"""Symbolic shapes: size expressions, their ranges, and three-valued proofs about them."""

from anyshape.dims.conditions import Condition, Guard, eq, le, lt, ne
from anyshape.dims.expr import (
    Atom,
    Call,
    Expr,
    Size,
    Symbol,
    as_atom,
    atoms_of,
    product,
    split_linear,
    symbol,
    symbols_of,
    terms_of,
    total,
)
from anyshape.dims.facts import Facts
from anyshape.dims.functions import (
    bcast,
    ceildiv,
    evaluate,
    exact_quotient,
    floordiv,
    if_nonnegative,
    if_zero,
    maximum,
    minimum,
    mod,
    opaque,
    remainder,
    substitute,
    truncdiv,
    without_remainders,
)
from anyshape.dims.shapes import Shape, dense_strides, estimate, flatten, unflatten

__all__ = [
    "Atom", "Call", "Condition", "Expr", "Facts", "Guard", "Shape", "Size", "Symbol", "as_atom",
    "atoms_of", "bcast", "ceildiv", "dense_strides", "eq", "estimate", "evaluate", "exact_quotient",
    "flatten", "floordiv", "if_nonnegative", "if_zero", "le", "lt", "maximum", "minimum", "mod",
    "ne", "opaque", "product", "remainder", "split_linear", "substitute", "symbol",
    "symbols_of", "terms_of", "total", "truncdiv", "unflatten", "without_remainders",
]  # fmt: skip
