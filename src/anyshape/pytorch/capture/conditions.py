"""Evaluates the tracer's shape guards. They come from torch, never from a saved model."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

_SCOPE = {"math": math, "torch": torch}
_SMALL_SIZES = range(2, 10)


def names_in(text: str, sizes: Mapping[str, Any]) -> list[str]:
    return [name for name in dict.fromkeys(re.findall(r"\w+", text)) if name in sizes]


def renamed(text: str, names: Mapping[str, int | str]) -> str:
    return re.sub(r"\w+", lambda word: str(names.get(word[0], word[0])), text)


def failing(conditions: Sequence[str], sizes: Mapping[str, int]) -> tuple[str, ...]:
    return tuple([text for text in conditions if not _value_of(text, sizes)])


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> Any:
    return compile(text, "<condition>", "eval")


def _value_of(text: str, sizes: Mapping[str, int]) -> Any:
    try:
        return eval(_compiled(text), _SCOPE, sizes)
    except ArithmeticError:
        return False


def is_zero_one_guard(
    text: str, example: Mapping[str, int], inner_sizes: Sequence[str], ties: Sequence[str]
) -> bool:
    """Whether a guard fails only where an input or an inner tensor has a size of 0 or 1.

    `(n - 1) // 2 != 0` does after a strided convolution, but `n % 2 != 0` is a real branch.
    `ties` are the equations between the sizes of the inputs.
    """
    return _compares_with_zero_or_one(ast.parse(text, mode="eval").body) and all(
        any(_value_of(size, sizes) < 2 for size in inner_sizes)
        for sizes in _probes(names_in(text, example), example)
        if not _value_of(text, sizes) and not failing(ties, sizes)
    )


def _probes(names: Sequence[str], example: Mapping[str, int]) -> Iterator[dict[str, int]]:
    for group in (names, *([name] for name in names if len(names) > 1)):
        for size in _SMALL_SIZES:
            yield {**example, **dict.fromkeys(group, size)}
        for step in (-1, 1):
            yield {**example, **{name: max(example[name] + step, 2) for name in group}}


def _compares_with_zero_or_one(node: ast.expr) -> bool:
    match node:
        case ast.BoolOp(ast.Or(), parts):
            return any(map(_compares_with_zero_or_one, parts))
        case ast.BoolOp(ast.And(), parts):
            return all(map(_compares_with_zero_or_one, parts))
        case (
            ast.Compare(ast.BinOp(op=ast.Mod()))
            | ast.Compare(comparators=[ast.BinOp(op=ast.Mod())])
        ):
            return False
        case (
            ast.Compare(_, [ast.NotEq() | ast.Gt()], [ast.Constant(0 | 1)])
            | ast.Compare(ast.Constant(0 | 1), [ast.NotEq() | ast.Lt()], _)
            | ast.Compare(_, [ast.GtE()], [ast.Constant(1 | 2)])
            | ast.Compare(ast.Constant(1 | 2), [ast.LtE()], _)
        ):
            return True
    return False
