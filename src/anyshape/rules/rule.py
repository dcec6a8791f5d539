"""`ShapeRule`: parses a rule's JSON, binds its symbols to the inputs, and evaluates its shapes."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anyshape.dims import Facts, Shape, Size, eq, lt
from anyshape.errors import InputError, ModelError
from anyshape.rules import syntax
from anyshape.rules.arithmetic import Arithmetic
from anyshape.runtime.dtypes import dtype_named

_DTYPES = {
    0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16",
    8: "uint32", 9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: "bfloat16",
}  # fmt: skip
_PLACEHOLDER = re.compile(r"([+-]?[0-9]+)?")
_LONGEST_QUOTE = 200


class Contents(NamedTuple):
    """The elements of an input, in flat order."""

    dtype: np.dtype[Any]
    length: Size
    element: Callable[[int], Size]


class _Binding(NamedTuple):
    symbol: str
    input: int
    position: int


class ShapeRule:
    """The shapes of an operator's outputs, as expressions over the sizes of its inputs.

    `dtypes` has the dtype of each output, or is None if the rule leaves them out.
    """

    def __init__(self, text: str) -> None:
        try:
            document = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise ModelError(f"shape rule {_quoted(text)} is not valid JSON: {error}") from None
        shape = document.get("shape") if isinstance(document, dict) else None
        if not isinstance(shape, dict) or "outputs" not in shape:
            raise ModelError(f'shape rule {_quoted(text)} has no "shape" object with "outputs"')
        self._bindings = [
            _Binding(item.strip(), index, position)
            for index, items in enumerate(_lists("inputs", shape.get("inputs")))
            for position, item in enumerate(items)
            if _binds(item)
        ]
        bound = {binding.symbol for binding in self._bindings}
        self._outputs = [
            [(_label(item), _parsed(item, bound)) for item in items]
            for items in _lists("outputs", shape["outputs"])
        ]
        self.dtypes = _dtypes(document.get("dtype"), len(self._outputs))

    def shapes(
        self, inputs: Sequence[Sequence[int] | None], values: Mapping[int, Any] | None = None
    ) -> list[tuple[int, ...]]:
        """The shape of each output. `values` has the contents of inputs, by their positions."""

        def contents(index: int) -> Contents | None:
            if values is None or values.get(index) is None:
                return None
            array = np.asarray(values[index])
            return Contents(array.dtype, array.size, lambda position: int(array.flat[position]))

        facts = Facts(optimistic=False)
        facts.origin = "cannot infer shapes"
        try:
            shapes = self._apply(facts, list(map(_numbers, inputs)), contents)
        except ModelError as error:
            raise InputError(str(error)) from None
        return [tuple(size for size in shape if isinstance(size, int)) for shape in shapes]

    def _apply(
        self,
        facts: Facts,
        shapes: Sequence[Shape | None],
        contents: Callable[[int], Contents | None],
    ) -> list[Shape]:
        symbols: dict[str, Size] = {}
        for symbol, index, position in self._bindings:
            item = Arithmetic(facts, _label(symbol))
            if index >= len(shapes) or (shape := shapes[index]) is None:
                item.refuse(f"input {index} is absent")
            if symbol.startswith("s"):
                if position >= len(shape):
                    item.refuse(f"input {index} is too short, with rank {len(shape)}")
                size = shape[position]
            else:
                if (tensor := contents(index)) is None:
                    item.refuse(f"the contents of input {index} are absent")
                if tensor.dtype.kind not in "iu":
                    item.refuse(f"input {index} must hold integers, not {tensor.dtype}")
                reason = f"input {index} is too short to have an element {position}"
                item.require(lt(position, tensor.length), reason)
                size = tensor.element(position)
            if (first := symbols.setdefault(symbol, size)) != size:
                item.require(eq(first, size), f"its values {first} and {size} are unequal")
        return [
            tuple(Arithmetic(facts, label).size(steps, symbols) for label, steps in items)
            for items in self._outputs
        ]


def _quoted(item: Any) -> str:
    text = item if isinstance(item, str) else json.dumps(item, default=repr)
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def _label(item: Any) -> str:
    return f"shape rule item {_quoted(item)}"


def _lists(key: str, given: Any) -> list[list[Any]]:
    if not isinstance(given, list | None):
        raise ModelError(f'{_label(given)}: "{key}" must be a list of lists')
    for items in given or ():
        if not isinstance(items, list | None):
            raise ModelError(f'{_label(items)}: each of "{key}" must be a list or null')
    return [items or [] for items in given or ()]


def _binds(item: Any) -> bool:
    if item is None or type(item) is int:
        return False
    if isinstance(item, str) and syntax.SYMBOL.fullmatch(item.strip()):
        return True
    if isinstance(item, str) and _PLACEHOLDER.fullmatch(item.strip()):
        return False
    raise ModelError(f"{_label(item)}: an input item must be one symbol or a placeholder")


def _parsed(item: Any, bound: set[str]) -> syntax.Steps:
    if type(item) is int:
        return (item,)
    if not isinstance(item, str):
        raise ModelError(f"{_label(item)}: an output item must be an integer or an expression")
    try:
        return syntax.parse(item, bound)
    except ModelError as error:
        raise ModelError(f"{_label(item)}: {error}") from None


def _dtypes(codes: Any, outputs: int) -> list[np.dtype[Any]] | None:
    if codes is None:
        return None
    if not isinstance(codes, list):
        raise ModelError(f'{_label(codes)}: "dtype" must be a list of codes')
    for code in codes:
        if type(code) is not int or code not in _DTYPES:
            raise ModelError(f"{_label(code)}: it is not a supported dtype code")
    if len(codes) != outputs:
        raise ModelError(f'{_label(codes)}: "dtype" must have a code for each of {outputs} outputs')
    return [dtype_named(_DTYPES[code]) for code in codes]


def _numbers(shape: Sequence[int] | None) -> Shape | None:
    try:
        sizes = None if shape is None else tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(f"a shape must be a sequence of integers or None, not {shape!r}") from None
    if sizes and min(sizes) < 0:
        raise InputError(f"the shape {sizes} has a negative size")
    return sizes
