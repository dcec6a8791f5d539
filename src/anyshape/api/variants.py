"""Specialization: the variants that a model may be compiled for, and the module of each."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from anyshape import progress
from anyshape.compiler import Options, without_collections
from anyshape.errors import ModelError, UnsupportedError, refusing_excess

if TYPE_CHECKING:
    from anyshape.dims import Size
    from anyshape.frontends.source import Source
    from anyshape.graph import Array, Module

# Inputs whose values are compiled in: the name, shape and bytes of each.
Pinned: TypeAlias = tuple[tuple[str, tuple[int, ...], bytes], ...]


class TensorInfo(NamedTuple):
    """A size is a number, or a Python expression over the names of the inputs' sizes."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class Variant(NamedTuple):
    """What a program is compiled for. Nearly every model only ever needs `Variant()`."""

    general: bool = False  # it assumes nothing, not even that axes of one name agree
    overridden: frozenset[str] = frozenset()
    pinned: Pinned = ()
    ones: frozenset[str] = frozenset()  # the sizes that decide a rank, and are 1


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


def outline_of(module: Module) -> Outline:
    """Its kernels are not counted yet."""
    facts = module.graph.facts
    outputs = tuple(
        tensor_info(name, value.dtype, [facts.simplify(size) for size in value.shape])
        for name, value in zip(module.output_names, module.graph.outputs, strict=True)
    )
    return Outline(module.input_names, outputs, tuple(map(str, facts.constraints)), kernels=0)


def module_of_variant(source: Source, options: Options, variant: Variant) -> Module:
    """Runs the front end for one variant. May raise `NeedsValuesError`."""
    module = _imported(source, options, variant)
    if (mask := options.skip_padding) is None:
        return module
    from anyshape.passes.padding.option import padded_outputs, zero_padding

    # Only the names of axes tell which outputs have the mask's.
    named = (
        _imported(source, options, variant._replace(general=False)) if variant.general else module
    )
    return zero_padding(module, mask, padded_outputs(named, mask))


def _imported(source: Source, options: Options, variant: Variant) -> Module:
    types = source.signature(options.shapes) if variant.pinned else {}
    pinned = {
        name: np.frombuffer(data, types[name].dtype).reshape(shape)
        for name, shape, data in variant.pinned
    }
    to_module = functools.partial(
        source.to_module,
        shapes=options.shapes,
        overridden=variant.overridden,
        pinned=pinned,
        ones=variant.ones,
    )
    with progress.stage("Reading the graph"), without_collections(), refusing_excess():
        try:
            return to_module(general=variant.general)
        except ModelError as error:
            if variant.general or options.strict or isinstance(error, UnsupportedError):
                raise
            try:  # the names may be what makes the model impossible
                return to_module(general=True)
            except ModelError:
                raise error from None
