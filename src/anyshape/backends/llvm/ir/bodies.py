"""A function's instructions, with CSE and loop-invariant code motion (LICM) as they are added.

LLVM's code generator could hoist the cheap ones itself, but declines where registers are scarce.
A depthwise convolution would then spend more on its addresses than on its sums.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from anyshape.backends.llvm.ir.values import Value


@dataclass
class _Level:
    """A branch or a loop that is still open."""

    before: list[str] | None  # a loop's preheader; None for a branch
    instructions: list[str] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)


class Body:
    """The lines of one function. Values are named by their text, such as `%v7`."""

    def __init__(self) -> None:
        self.count = 0  # the number of names, which is about the number of lines
        self._pieces: list[list[str]] = [[]]
        self._levels = [_Level(None)]
        self._depths: dict[str, int] = {}  # the level where each value is defined, if not 0
        self._available: dict[str, str] = {}  # the available expressions, by instruction text
        self._results: dict[Hashable, Value] = {}

    def __iter__(self) -> Iterator[str]:
        return (line for piece in self._pieces for line in piece)

    def fresh(self, prefix: str) -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def append(self, *lines: str) -> None:
        self._pieces[-1] += lines

    def define(self, instruction: str) -> str:
        return self._define(instruction, self._pieces[-1], len(self._levels) - 1)

    def _define(self, instruction: str, lines: list[str], depth: int) -> str:
        name = self.fresh("%v")
        lines.append(f"{name} = {instruction}")
        self._depths[name] = depth
        return name

    def pure(self, instruction: str, operands: Sequence[str] | None = None) -> str:
        """The result of a pure instruction, reused if it is available.

        Given its `operands`, it is hoisted out of every loop that changes none of them.
        """
        if instruction not in self._available:
            lines, depth = self._pieces[-1], len(self._levels) - 1
            if operands is not None:
                least = max([self._depths.get(name, 0) for name in operands])
                for outer in range(least, depth):
                    if (before := self._levels[outer + 1].before) is not None:
                        lines, depth = before, outer
                        break
            self._available[instruction] = self._define(instruction, lines, depth)
            self._levels[depth].instructions.append(instruction)
        return self._available[instruction]

    def once(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """CSE for a sequence of pure instructions. `key` must cover all that they depend on."""
        if key not in self._results:
            result = self._results[key] = compute()
            self._levels[self._depths.get(result.ref, 0)].keys.append(key)
        return self._results[key]

    @contextmanager
    def inside(self, is_loop: bool = False) -> Iterator[None]:
        """A scope around the lines of a branch, or those of a loop and the jump into it."""
        self._levels.append(_Level(self._pieces[-1] if is_loop else None))
        self._pieces.append([])
        yield
        level = self._levels.pop()
        for instruction in level.instructions:
            del self._available[instruction]
        for key in level.keys:
            del self._results[key]
