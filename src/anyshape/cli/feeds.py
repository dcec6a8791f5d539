"""The inputs of a call: read from files, and random where no file gives them."""

from __future__ import annotations

import contextlib
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anyshape.cli import composites, default_sizes
from anyshape.errors import InputError
from anyshape.graph.dtypes import Array, DType, is_float

if TYPE_CHECKING:
    from anyshape.api import Model, TensorInfo
    from anyshape.api.provider import ProgramProvider

Feed = dict[str, Any]  # arrays, and the lists and dicts of sequences and maps


class Call(NamedTuple):
    feed: Feed
    sizes: dict[str, int]  # of every dimension
    drawn: frozenset[str]  # the inputs that are random
    tensors: Mapping[str, Array]  # the feed as the program takes it

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        """A model may refuse inputs that the user never saw, so say how they were chosen."""
        try:
            yield
        except InputError as error:
            if not self.drawn:
                raise
            listed = ",".join(f"{name}={size}" for name, size in self.sizes.items())
            advice = f"with --size {listed}: give other sizes, or" if self.sizes else "so give"
            raise InputError(
                f"{error} (some inputs were random, {advice} arrays with -i)"
            ) from None


def parse_sizes(texts: Sequence[str] | None) -> dict[str, int]:
    sizes = {}
    for item in (item for text in texts or () for item in text.split(",")):
        name, _, number = (part.strip() for part in item.rpartition("="))
        if not name or not number.isdecimal():
            raise InputError(f"--size takes NAME=N, such as batch=2, not '{item}'")
        sizes[name] = int(number)
    return sizes


def _read_files(items: Sequence[str], inputs: Sequence[TensorInfo]) -> Feed:
    """Each item is an .npz file, NAME=FILE.npy or, for a model with one input, FILE.npy."""
    feed: Feed = {}
    for item in items:
        name, path = ("", item) if item.endswith(".npz") else _name_and_path(item)
        found = _read(path)
        if isinstance(found, dict):
            feed.update(found)
        elif name or len(inputs) == 1:
            feed[name or inputs[0].name] = found
        else:
            names = ", ".join(each.name for each in inputs)
            raise InputError(f"say which input '{path}' is, as NAME={path}: there are {names}")
    dtypes = {each.name: each.dtype for each in inputs}
    return {name: _restored(x, dtypes.get(name, x.dtype)) for name, x in feed.items()}


def _stored_dtype(dtype: DType) -> DType:
    """NumPy's files cannot name bfloat16, float8 or int4, and hold them as raw bytes."""
    return np.dtype(f"V{dtype.itemsize}") if dtype.type.__module__ == "ml_dtypes" else dtype


def storable(array: Array) -> Array:
    return array.view(_stored_dtype(array.dtype))


def _restored(array: Array, dtype: DType) -> Array:
    return array.view(dtype) if array.dtype == _stored_dtype(dtype) else array


def _name_and_path(item: str) -> tuple[str, str]:
    """Either may have a `=` in it, so the file that exists decides."""
    cuts = [(item[:at], item[at + 1 :]) for at, sign in enumerate(item) if sign == "="]
    ways = [*reversed(cuts), ("", item)]
    return next((way for way in ways if os.path.exists(way[1])), ways[0])


def _read(path: str) -> Array | Feed:
    try:
        with open(path, "rb") as file:
            found = np.load(file, allow_pickle=False)
            if isinstance(found, np.ndarray):
                return found
            return {name: np.asarray(member) for name, member in found.items()}
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"'{path}' is not an .npy or .npz file of numbers") from None


def prepare(
    files: Sequence[str] | None,
    model: Model | ProgramProvider,
    wanted: Mapping[str, int],
    seed: int,
) -> Call:
    """The arrays in `files`, and random ones for the other inputs."""
    from anyshape.api import Model
    from anyshape.api.boundary import Marshaller

    interface = (model._provider if isinstance(model, Model) else model).interface
    boundary, inputs = interface.boundary, interface.required
    if boundary:
        declared = Marshaller(boundary).inputs(interface.declared)
        inputs = [each for each in declared if each.name not in interface.optional]
    given = _read_files(files or [], inputs)
    names = dict.fromkeys(size for each in inputs for size in each.shape if isinstance(size, str))
    if unknown := [name for name in wanted if name not in names]:
        known = ", ".join(names) or "none"
        raise InputError(f"--size names {', '.join(unknown)}, but the dimensions are: {known}")
    sizes = dict(wanted)
    for each in (each for each in inputs if each.name in given):
        for name, actual in zip(each.shape, given[each.name].shape, strict=False):
            if isinstance(name, str):
                if wanted.get(name, actual) != actual:
                    raise InputError(
                        f"--size has {name}={wanted[name]}, but it is {actual} in '{each.name}'"
                    )
                sizes[name] = actual
    constraints: Sequence[str] = ()
    if len(sizes) < len(names):
        constraints = (
            model.constraints if isinstance(model, Model) else default_sizes.constraints_of(model)
        )
    sizes = default_sizes.complete(inputs, constraints, sizes)
    generator = np.random.default_rng(seed)
    drawn: Feed = {}
    for each in (each for each in inputs if each.name not in given):
        shape = [sizes[size] if isinstance(size, str) else size for size in each.shape]
        if boundary and (composite := dict(boundary.inputs)[each.name]):
            drawn[each.name] = composites.draw(composite, shape, boundary.strings, generator)
        else:
            drawn[each.name] = _draw(each, shape, generator)
    feed = {**given, **drawn}
    tensors = Marshaller(boundary).arguments(feed, {}) if boundary else feed
    return Call(feed, sizes, frozenset(drawn), tensors)


def _draw(info: TensorInfo, shape: list[int], generator: np.random.Generator) -> Array:
    """A mask hides nothing. Other integers are 0 or 1, which index almost any table."""
    try:
        if "mask" in info.name.lower():
            return np.ones(shape, info.dtype)
        if is_float(info.dtype):
            return generator.standard_normal(shape, np.float32).astype(info.dtype)
        return generator.integers(0, 2, shape).astype(info.dtype)
    except (ValueError, MemoryError):
        raise InputError(f"input '{info.name}' of shape {shape} does not fit in memory") from None
