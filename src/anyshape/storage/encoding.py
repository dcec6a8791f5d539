"""Serializes images and other plain records into a container, as JSON with blobs beside it.

Unlike pickle, it can only make the classes that the reader lists. An array that lies inside a
known region of memory, such as a weight or a mapped file, is written as a reference to that.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from anyshape.runtime import image
from anyshape.runtime.cuda.abi import Cubin, CudaImage
from anyshape.runtime.dtypes import dtype_named
from anyshape.runtime.image import Array
from anyshape.runtime.random_numbers import NumPyUniforms, RandomKeys
from anyshape.storage.container import Container, Span, Writer

_IMAGE_CLASSES = (
    *(image.Image, image.Layout, image.Port, image.FailureReport, image.Witness),
    *(image.PythonCall, NumPyUniforms, RandomKeys, CudaImage, Cubin),
)


def is_storable(layout: image.Layout) -> bool:
    """Whether all fallbacks are random generators.

    Others are closures, which only a front end can make again.
    """
    return all(isinstance(call.function, NumPyUniforms | RandomKeys) for call in layout.fallbacks)


def bytes_of(array: Array) -> Array:
    """Returns the bytes in row-major order, as a view if `array` is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Regions:
    """Contiguous arrays, by name, that the reader will have too."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays  # their addresses mean nothing once they are gone
        self._bounds = sorted((*byte_bounds(array), name) for name, array in arrays.items())

    def find(self, array: Array) -> tuple[str, int] | None:
        """The region that holds `array`, and the offset of its first element there."""
        low, high = byte_bounds(array)
        position = bisect.bisect(self._bounds, low, key=lambda bounds: bounds[0])
        if position and array.size:
            start, end, name = self._bounds[position - 1]
            if high <= end:
                return name, array.ctypes.data - start
        return None


def encode(record: Any, writer: Writer, regions: Regions) -> Span:
    return writer.add(json.dumps(_plain(writer, regions, record), separators=(",", ":")).encode())


# This and `_made` are no closures: a recursive one is a cycle, which would keep files mapped.
def _plain(writer: Writer, regions: Regions, value: Any) -> Any:
    """Every list in the JSON starts with a word that says what it stands for."""
    plain = functools.partial(_plain, writer, regions)
    match value:
        case None | bool() | int() | float() | str():
            return value
        case np.integer():
            return int(value)
        case bytes():
            return ["bytes", *writer.add(value)]
        case np.dtype():
            return ["dtype", value.name]
        case np.ndarray():
            dtype, shape = value.dtype.name, plain(value.shape)
            if place := regions.find(value):
                return ["view", dtype, shape, plain(value.strides), *place]
            return ["array", dtype, shape, *writer.add(bytes_of(value))]
        case dict():
            return ["dict", *map(plain, value.items())]
        case tuple() | list() | frozenset():
            return [type(value).__name__, *map(plain, value)]
    fields = (getattr(value, field.name) for field in dataclasses.fields(value))
    return [type(value).__name__, *map(plain, fields)]


def decode(
    container: Container, span: Span, classes: Iterable[type], region: Callable[[str], Any]
) -> Any:
    """`region` gives the buffer of each name."""
    makers: dict[str, Callable[..., Any]] = {
        **{each.__name__: each for each in (*_IMAGE_CLASSES, *classes)},
        "tuple": lambda *items: items,
        "list": lambda *items: list(items),
        "frozenset": lambda *items: frozenset(items),
        "dict": lambda *pairs: dict(pairs),
        "bytes": lambda *blob: bytes(container.blob(blob)),
        "dtype": dtype_named,
        "array": lambda dtype, shape, *blob: _array(dtype, shape, None, container.blob(blob), 0),
        "view": lambda dtype, shape, strides, name, offset: _array(
            dtype, shape, strides, region(name), offset
        ),
    }
    return _made(makers, json.loads(bytes(container.blob(span))))


def _made(makers: dict[str, Callable[..., Any]], value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return makers[value[0]](*(_made(makers, each) for each in value[1:]))


def _array(dtype: str, shape: Any, strides: Any, buffer: Any, offset: int) -> Array:
    return np.ndarray(shape, dtype_named(dtype), buffer, offset, strides)
