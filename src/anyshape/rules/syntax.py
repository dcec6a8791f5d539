"""The parser of a shape rule's size expressions."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NoReturn

from anyshape.errors import ModelError

# An expression in postfix order: numbers, symbols, and the names in `ARITIES`.
Steps = tuple[int | str, ...]

_FUNCTIONS = {"Div": 2, "Floor": 1, "Ceil": 1, "Pow": 2, "Mod": 2}
ARITIES = {**_FUNCTIONS, "+": 2, "-": 2, "*": 2, "negate": 1}
SYMBOL = re.compile(r"[sv][0-9]+")

_TOKEN = re.compile(r"[0-9]+|[A-Za-z_][A-Za-z0-9_]*|\S")
_DEEPEST, _LONGEST = 64, 4096


def parse(text: str, bound: Container[str]) -> Steps:
    """`bound` has the symbols that `text` may use."""
    if len(text) > _LONGEST:
        raise ModelError(f"it is longer than {_LONGEST} characters")
    parser = _Parser(text, bound)
    parser.sum(depth=0)
    parser.expect("")
    return tuple(parser.steps)


class _Parser:
    def __init__(self, text: str, bound: Container[str]) -> None:
        self.steps: list[int | str] = []
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(text))]  # "" is the end
        self._bound = bound

    def expect(self, token: str) -> None:
        if not self._take(token):
            self._unexpected(repr(token) if token else "an operator or the end")

    def _take(self, *options: str) -> str | None:
        if self._tokens[-1] not in options:
            return None
        return self._tokens.pop() or "the end"

    def _unexpected(self, wanted: str) -> NoReturn:
        found = repr(self._tokens[-1]) if self._tokens[-1] else "the end"
        raise ModelError(f"expected {wanted}, but found {found}")

    def sum(self, depth: int) -> None:
        if depth > _DEEPEST:
            raise ModelError(f"its nesting is deeper than {_DEEPEST}")
        self._product(depth)
        while sign := self._take("+", "-"):
            self._product(depth)
            self.steps.append(sign)

    def _product(self, depth: int) -> None:
        self._signed(depth)
        while self._take("*"):
            self._signed(depth)
            self.steps.append("*")

    def _signed(self, depth: int) -> None:
        is_negated = False
        while sign := self._take("+", "-"):
            is_negated ^= sign == "-"
        self._operand(depth)
        if is_negated:
            self.steps.append("negate")

    def _operand(self, depth: int) -> None:
        token = self._tokens[-1]
        if self._take("("):
            self.sum(depth + 1)
            self.expect(")")
        elif self._take(*_FUNCTIONS):
            for opening in "(,"[: _FUNCTIONS[token]]:
                self.expect(opening)
                self.sum(depth + 1)
            self.expect(")")
            self.steps.append(token)
        elif token.isascii() and token.isdigit():
            self.steps.append(int(self._tokens.pop()))
        elif SYMBOL.fullmatch(token):
            if token not in self._bound:
                raise ModelError(f"no input binds the symbol {token}")
            self.steps.append(self._tokens.pop())
        elif token.isidentifier():
            kind = "function" if self._tokens[-2] == "(" else "symbol"
            raise ModelError(f"unknown {kind} {token!r}")
        else:
            self._unexpected("a number, a symbol or a function")
