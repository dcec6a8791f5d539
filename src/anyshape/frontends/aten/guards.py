"""Lowers the tracer's shape guards, which are Python expressions over the inputs' sizes."""

from __future__ import annotations

import ast
import functools
from collections.abc import Mapping

from anyshape.dims import Size
from anyshape.errors import UnsupportedError
from anyshape.frontends.aten.calls import LOWERINGS, Call, Number
from anyshape.primitives import GraphBuilder

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.USub: "neg", ast.Not: "not", ast.And: "and", ast.Or: "or",
    ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip


def lower_guard(b: GraphBuilder, text: str, sizes: Mapping[str, Size]) -> Number:
    """Returns a size that is 1 where the guard holds, and 0 elsewhere."""

    def apply(name: str | None, *operands: Number) -> Number:
        if (op := f"number.{name}") not in LOWERINGS:
            raise UnsupportedError(f"the tracer's condition '{text}' is not supported")
        result: Number = LOWERINGS[op](Call(b, op, [None]), *operands)
        return result

    def visit(node: ast.expr) -> Number:
        match node:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name) if name in sizes:
                return sizes[name]
            case ast.UnaryOp(op, operand):
                return apply(_OPERATORS.get(type(op)), visit(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return apply(_OPERATORS.get(type(op)), visit(left), visit(right))
            case ast.BoolOp(op, parts):
                return fold(_OPERATORS[type(op)], parts)
            case ast.IfExp(test, then, otherwise):
                return apply("ite", visit(test), visit(then), visit(otherwise))
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [only]):
                return apply(name.rpartition("sym_")[2], visit(only))
            case ast.Call(ast.Name("min" | "max" as name), parts):
                return fold(name, parts)
        return apply(None)

    def fold(name: str, parts: list[ast.expr]) -> Number:
        return functools.reduce(functools.partial(apply, name), map(visit, parts))

    return visit(ast.parse(text, mode="eval").body)
