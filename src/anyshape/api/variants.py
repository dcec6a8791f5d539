"""The programs of a model: what each is compiled for, and how it is built."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from anyshape import progress
from anyshape.errors import ModelError, UnsupportedError, refusing_excess
from anyshape.target import building_for

if TYPE_CHECKING:
    from anyshape.backends.base import Backend
    from anyshape.dims import Size
    from anyshape.frontends.source import ShapesOption, Source
    from anyshape.graph import Array, Module

# Inputs whose values are compiled in: the name, shape and bytes of each.
Pinned: TypeAlias = tuple[tuple[str, tuple[int, ...], bytes], ...]


class TensorInfo(NamedTuple):
    """A size is a number, or a Python expression over the names of the inputs' sizes."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class Options(NamedTuple):
    shapes: ShapesOption | None = None
    strict: bool = False

    @classmethod
    def of(cls, shapes: Any, strict: Any) -> Options:
        """A copy as plain data. Whatever is malformed stays, for the front end to refuse."""

        def plain_size(size: Any) -> Any:
            with contextlib.suppress(TypeError):
                return operator.index(size)
            return size

        def plain(entry: Any) -> Any:
            entry = entry.tolist() if isinstance(entry, np.ndarray) else entry
            if isinstance(entry, Sequence) and not isinstance(entry, str):
                return list(map(plain_size, entry))
            return entry

        if isinstance(shapes, Mapping):
            shapes = {name: plain(entry) for name, entry in shapes.items()}
        return cls(shapes, bool(strict))


class Variant(NamedTuple):
    """What a program is compiled for. Nearly every model only ever needs `Variant()`."""

    general: bool = False  # it assumes nothing, not even that axes of one name agree
    overridden: frozenset[str] = frozenset()
    pinned: Pinned = ()


def pinned_values(arrays: Mapping[str, Array]) -> Pinned:
    return tuple((name, array.shape, array.tobytes()) for name, array in arrays.items())


@dataclass(frozen=True)
class Outline:
    """What callers can learn about a program."""

    inputs: tuple[str, ...]
    outputs: tuple[TensorInfo, ...]
    constraints: tuple[str, ...]
    kernels: int


def tensor_info(name: str, dtype: np.dtype[Any], shape: Sequence[Size]) -> TensorInfo:
    return TensorInfo(
        name, dtype, tuple(size if isinstance(size, int) else str(size) for size in shape)
    )


def convert(source: Source, options: Options, variant: Variant) -> Module:
    types = source.signature(options.shapes) if variant.pinned else {}
    pinned = {
        name: np.frombuffer(data, types[name].dtype).reshape(shape)
        for name, shape, data in variant.pinned
    }
    to_module = functools.partial(
        source.to_module, shapes=options.shapes, overridden=variant.overridden, pinned=pinned
    )
    try:
        return to_module(general=variant.general)
    except ModelError as error:
        if variant.general or options.strict or isinstance(error, UnsupportedError):
            raise
        try:  # the names may be what makes the model impossible
            return to_module(general=True)
        except ModelError:
            raise error from None


def build(
    source: Source,
    options: Options,
    variant: Variant,
    backend: Backend,
    on_converted: Callable[[], None] = lambda: None,
) -> tuple[Outline, Any]:
    """A program's outline and its image. May raise `NeedsValuesError`."""
    from anyshape.compiler import without_collections

    with without_collections(), refusing_excess():
        with progress.stage("Reading the graph"), building_for(backend.target.device):
            module = convert(source, options, variant)
        on_converted()
        facts = module.graph.facts
        constraints = tuple(map(str, facts.constraints))
        outputs = tuple(
            tensor_info(name, value.dtype, [facts.simplify(size) for size in value.shape])
            for name, value in zip(module.output_names, module.graph.outputs, strict=True)
        )
        with progress.stage("Optimising and fusing"):
            program = backend.lower(module)
        outline = Outline(module.input_names, outputs, constraints, program.launches)
        with progress.stage(f"Generating code for {len(program.kernels)} kernels"):
            return outline, backend.build(program)
