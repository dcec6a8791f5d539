"""Spares a trace the guards of tests such as `length == 1 and not is_compiling()`.

transformers' attention functions have those, though both ways give one graph. Python tests the
length first, so the prompt and the steps would each need a trace.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from unittest import mock

from transformers import masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_SHORTCUT = "_ignore_causal_mask_sdpa"


@contextlib.contextmanager
def sizes_tested_last() -> Iterator[None]:
    function = ALL_ATTENTION_FUNCTIONS.get("sdpa")
    with contextlib.ExitStack() as undo:
        if isinstance(function, FunctionType) and not function.__closure__:
            undo.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _reordered(function.__code__)
        if hasattr(masking_utils, _SHORTCUT):  # a mask that is spelled out is right at any length
            undo.enter_context(mock.patch.object(masking_utils, _SHORTCUT, _never))
        yield


def _never(*args: object, **kwargs: object) -> bool:
    return False


@functools.cache
def _reordered(code: CodeType) -> CodeType:
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        return code
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    if _function_in(tree, code).co_names != code.co_names:  # the file has changed since
        return code
    for node in ast.walk(tree):
        is_conjunction = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)
        if is_conjunction and isinstance(node, ast.BoolOp) and all(map(_cannot_raise, node.values)):
            node.values.sort(key=_compares_numbers)
    return _function_in(tree, code)


def _function_in(tree: ast.Module, like: CodeType) -> CodeType:
    constants = compile(tree, like.co_filename, "exec", dont_inherit=True).co_consts
    return next(x for x in constants if isinstance(x, CodeType))


def _compares_numbers(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot)


def _cannot_raise(node: ast.expr) -> bool:
    """So no other operand is there to protect it."""
    parts = list(ast.walk(node))
    has_arguments = any(isinstance(x, ast.Call) and (x.args or x.keywords) for x in parts)
    return not has_arguments and not any(
        isinstance(x, ast.Attribute | ast.Subscript | ast.BinOp | ast.NamedExpr) for x in parts
    )
