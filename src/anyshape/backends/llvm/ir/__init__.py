"""A typed builder for LLVM IR. Only this package knows LLVM's syntax."""

from anyshape.backends.llvm.ir.functions import Function
from anyshape.backends.llvm.ir.modules import Module
from anyshape.backends.llvm.ir.values import (
    BIT,
    F16,
    F32,
    F64,
    I32,
    I64,
    PTR,
    U8,
    U16,
    U32,
    U64,
    VOID,
    Operand,
    Type,
    Value,
    Variable,
)

__all__ = [
    "BIT",
    "F16",
    "F32",
    "F64",
    "I32",
    "I64",
    "PTR",
    "U8",
    "U16",
    "U32",
    "U64",
    "VOID",
    "Function",
    "Module",
    "Operand",
    "Type",
    "Value",
    "Variable",
]
