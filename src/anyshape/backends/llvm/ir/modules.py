"""LLVM modules: functions, declarations and tables, compiled in parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from anyshape.backends.llvm.ir.bodies import Body
from anyshape.backends.llvm.ir.functions import Function
from anyshape.backends.llvm.ir.values import Type
from anyshape.target import TargetMachine


class Module:
    """An LLVM module. The target's `features`, such as "avx512f", select faster code."""

    def __init__(self, target: TargetMachine) -> None:
        self.features, self.triple = target.features, target.triple
        self.functions: dict[str, Function] = {}
        self._declarations: dict[str, str] = {}
        self._tables: dict[tuple[int, ...], str] = {}
        self._pending: dict[str, Function] = {}
        # Functions that are called here. Whoever compiles the module defines them, in any module.
        self.routines: dict[str, Callable[[Module], None]] = {}

    def function(
        self,
        name: str,
        result: Type,
        parameters: Sequence[Type],
        exported: bool = False,
        optimised: bool = True,
    ) -> Function:
        """A new function. Pass `optimised=False` for code that runs only once for each launch."""
        assert name not in self.functions, name
        function = Function(self, name, result, parameters, exported, optimised)
        self.functions[name] = self._pending[name] = function
        return function

    def declare(self, name: str, result: Type, parameters: Sequence[Type]) -> None:
        self._declarations[name] = f"declare {result} @{name}({', '.join(map(str, parameters))})"

    def table(self, numbers: Sequence[int]) -> str:
        """The name of a constant array of int64."""
        return self._tables.setdefault(tuple(numbers), f"table{len(self._tables)}")

    @property
    def pending_lines(self) -> int:
        return sum(function.body.count for function in self._pending.values())

    def take_part(self) -> str:
        """Removes and returns the IR of the functions added since the last part.

        They must be finished. Parts are linked by name.
        """
        text = str(self)
        for function in self._pending.values():
            function.body = Body()
        self._pending, self._declarations, self._tables = {}, {}, {}
        return text

    def __str__(self) -> str:
        parts = [text for name, text in self._declarations.items() if name not in self._pending]
        for numbers, name in self._tables.items():
            items = ", ".join(f"i64 {number}" for number in numbers)
            contents = f"[{items}]" if any(numbers) else "zeroinitializer"
            parts.append(f"@{name} = private constant [{len(numbers)} x i64] {contents}")
        # Without this, LLVM splits 512-bit vectors in two.
        attributes = 'attributes #0 = { nounwind noinline "min-legal-vector-width"="512" }'
        return "\n".join([*parts, *map(str, self._pending.values()), attributes])
