"""Converts strings, sequences and maps, as onnxruntime's callers know them, to tensors and back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from anyshape.api.variants import TensorInfo
from anyshape.errors import InputError
from anyshape.frontends.boundary import NO_AXIS, STRING, Boundary, Composite
from anyshape.runtime.arguments import as_array, as_input
from anyshape.runtime.dtypes import dtype_named
from anyshape.runtime.image import Array

OBJECT = np.dtype(object)
_MOST_SPELLED_KEYS = 16


class Marshaller:
    def __init__(self, boundary: Boundary) -> None:
        self._boundary = boundary
        self._inputs = [(name, x, x.parts(name, True)) for name, x in boundary.inputs if x]
        self._outputs: list[tuple[int, Composite | None]] = []  # with the position of its parts
        position = 0
        for name, composite in boundary.outputs:
            self._outputs.append((position, composite))
            position += len(composite.parts(name, False)) if composite else 1
        self._strings = np.array(boundary.strings, OBJECT)
        self._codes = {string: code for code, string in enumerate(boundary.strings)}
        self._gives_strings = any(x and STRING in (x.dtype, x.key) for _, x in boundary.outputs)
        self.output_names = tuple(name for name, _ in boundary.outputs)

    def inputs(self, parts: Iterable[TensorInfo]) -> list[TensorInfo]:
        return _joined(self._boundary.inputs, iter(parts), is_input=True)

    def outputs(self, parts: Iterable[TensorInfo]) -> list[TensorInfo]:
        return _joined(self._boundary.outputs, iter(parts), is_input=False)

    def run(
        self, program: Callable[[Mapping[str, Any]], list[Array]], feed: Mapping[str, Any]
    ) -> list[Any]:
        unknown: dict[str, int] = {}
        parts, results = program(self.arguments(feed, unknown) if self._inputs else feed), []
        strings = self._strings
        if unknown and self._gives_strings:
            strings = np.concatenate([strings, np.array(list(unknown), OBJECT)])
        for at, composite in self._outputs:
            results.append(_assembled(composite, parts, at, strings) if composite else parts[at])
        return results

    def arguments(self, feed: Mapping[str, Any], unknown: dict[str, int]) -> Mapping[str, Any]:
        """The feed of the program. Strings that the model does not have get codes in `unknown`."""
        arrays = dict(feed)
        for name, composite, names in self._inputs:
            if name not in feed:
                continue
            if composite.kind == "strings":
                arrays[name] = self._encoded(name, feed[name], unknown)
            else:
                parts = self._split(name, composite, feed[name], unknown)
                arrays.update(zip(names, parts, strict=False))
        return arrays

    def _split(
        self, name: str, composite: Composite, given: Any, unknown: dict[str, int]
    ) -> list[Array]:
        if composite.kind == "sequence":
            return _packed(name, composite, given)
        if not isinstance(given, Mapping):
            raise InputError(f"input {name!r} must be a dict, not a {type(given).__name__}")
        columns = (composite.dtype, list(given.values())), (composite.key, list(given))
        return [
            self._encoded(name, items, unknown)
            if dtype == STRING
            else as_input(name, items, dtype_named(dtype), ("entries",))
            for dtype, items in columns
        ]

    def _encoded(self, name: str, given: Any, unknown: dict[str, int]) -> Array:
        array = given if type(given) is np.ndarray else as_array(name, given)
        if array.dtype.kind not in "OSTU" and array.size:
            raise InputError(f"input {name!r} must hold strings, not {array.dtype}")
        items = array.ravel().tolist()
        try:
            codes = list(map(self._codes.get, items))
        except TypeError as error:
            raise InputError(f"input {name!r} must hold strings: {error}") from None
        if None in codes:
            for position, item in enumerate(items):
                if codes[position] is None:
                    codes[position] = self._code_of(name, item, unknown)
        return np.array(codes, np.int64).reshape(array.shape)

    def _code_of(self, name: str, item: Any, unknown: dict[str, int]) -> int:
        """As in onnxruntime, another object, such as a missing value, counts as its `str`."""
        try:
            string = item.decode() if isinstance(item, bytes) else str(item)
        except UnicodeDecodeError:
            raise InputError(f"input {name!r} holds {item!r}, which is not UTF-8") from None
        if string in self._codes:
            return self._codes[string]
        return unknown.setdefault(string, len(self._codes) + len(unknown))


def _joined(
    ports: Iterable[tuple[str, Composite | None]], parts: Iterator[TensorInfo], is_input: bool
) -> list[TensorInfo]:
    """Strings are arrays of objects, a sequence is a vector of objects, and a map is one."""
    infos = []
    for name, composite in ports:
        if composite is None:
            infos.append(next(parts))
            continue
        own = [next(parts) for _ in composite.parts(name, is_input)]
        length = own[1 if composite.kind == "sequence" else 0].shape[:1]
        shape = {"strings": own[0].shape, "map": ()}.get(composite.kind, length)
        infos.append(TensorInfo(name, OBJECT, shape))
    return infos


def _packed(name: str, composite: Composite, given: Any) -> list[Array]:
    if not isinstance(given, list | tuple):
        raise InputError(f"input {name!r} must be a list of arrays, not a {type(given).__name__}")
    dtype, declared = dtype_named(composite.dtype), composite.shape
    if declared is None:
        declared = (None,) * (as_array(name, given[0]).ndim if given else 1)
    sizes = tuple("?" if size is None else size for size in declared)
    tensors = [as_input(f"{name}[{i}]", item, dtype, sizes) for i, item in enumerate(given)]
    for position, tensor in enumerate(tensors):
        if any(size not in (None, own) for size, own in zip(declared, tensor.shape, strict=True)):
            raise InputError(
                f"input '{name}[{position}]' must have shape [{', '.join(map(str, sizes))}], "
                f"not {list(tensor.shape)}"
            )
    shapes = np.array([tensor.shape for tensor in tensors], np.int64)
    return [
        np.concatenate([np.empty(0, dtype), *(tensor.ravel() for tensor in tensors)]),
        shapes.reshape(len(tensors), len(declared)),
        np.array(len(declared), np.int64),
    ]


def _assembled(composite: Composite, parts: list[Array], at: int, strings: Array) -> Any:
    kind, dtype, key, _ = composite
    values = np.asarray(parts[at])
    if dtype == STRING:
        values = strings[values] if values.ndim else strings[values[None]].reshape(())
    if kind == "strings":
        return values
    second = np.asarray(parts[at + 1])
    if kind == "sequence":
        tensors, start = [], 0
        for sizes in second.tolist():
            shape = [size for size in sizes if size != NO_AXIS]
            tensors.append(values[start : start + math.prod(shape)].reshape(shape))
            start += tensors[-1].size
        return tensors
    keys = (strings[second] if key == STRING else second).tolist()
    if kind == "map":
        return dict(zip(keys, values.tolist(), strict=True))
    if not 0 < len(keys) <= _MOST_SPELLED_KEYS:
        return [dict(zip(keys, row, strict=True)) for row in values.tolist()]
    return _dict_maker(len(keys))(iter(values.ravel().tolist()), *keys)


@functools.cache
def _dict_maker(count: int) -> Callable[..., list[dict[Any, Any]]]:
    """Makes a dict of every `count` values. A display is over twice as fast as `dict(zip())`."""
    keys, values = (", ".join(f"{stem}{n}" for n in range(count)) for stem in "kv")
    entries = ", ".join(f"k{n}: v{n}" for n in range(count))
    source = f"lambda flat, {keys}: [{{{entries}}} for {values}, in zip({'flat, ' * count})]"
    return eval(source)  # type: ignore[no-any-return]
