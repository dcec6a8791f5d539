"""Provides a model's programs: by compiling, or in a subclass from the cache or a saved file."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from anyshape.api.variants import (
    Outline,
    TensorInfo,
    Variant,
    module_of_variant,
    outline_of,
    tensor_info,
)
from anyshape.backends.base import Backend
from anyshape.compiler import Observer, Options, compile_module, without_collections
from anyshape.frontends.boundary import Boundary, Composite
from anyshape.frontends.source import Source
from anyshape.runtime.system.heap import trim_heap

if TYPE_CHECKING:
    from anyshape.graph import Module

Origin: TypeAlias = Literal["compiled", "cached", "loaded", "rebuilt"]

_FEWEST_KERNELS_TO_TRIM = 10  # fewer leave little behind, and trimming a large heap takes time


@dataclass(frozen=True)
class Interface:
    """A model's inputs, outputs and metadata: all that `Model` needs until it has to compile."""

    declared: tuple[TensorInfo, ...]
    optional: frozenset[str]
    output_names: tuple[str, ...]
    description: dict[str, Any]  # what an ONNX file says about itself
    boundary: Boundary | None = None  # with one, the inputs and outputs above are its parts

    @property
    def required(self) -> list[TensorInfo]:
        return [info for info in self.declared if info.name not in self.optional]


class ProvidedProgram(NamedTuple):
    outline: Outline
    image: Any
    origin: Origin


# The classes, besides those of an image, that stored programs are made of.
RECORDS = (Boundary, Composite, Interface, Outline, TensorInfo, Variant)


class ProgramProvider:
    """`open_source` is called at most once, and only if the graph itself is needed."""

    # Inputs that are already known to decide a rank or an axis.
    pinned_names: tuple[str, ...] = ()
    observer: Observer | None = None

    def __init__(self, open_source: Callable[[], Source], options: Options, backend: Backend):
        self._open_source, self.options, self.backend = open_source, options, backend

    @functools.cached_property
    def source(self) -> Source:
        return self._open_source()

    @functools.cached_property
    def interface(self) -> Interface:
        source = self.source
        types = source.signature(self.options.shapes)
        return Interface(
            tuple(tensor_info(name, each.dtype, each.shape) for name, each in types.items()),
            source.optional_inputs,
            source.output_names,
            getattr(source, "description", {}),
            getattr(source, "boundary", None),
        )

    def with_options(self, **changes: Any) -> ProgramProvider:
        """Provides for the same source, and always by compiling."""
        return ProgramProvider(lambda: self.source, replace(self.options, **changes), self.backend)

    def module(self, variant: Variant) -> Module:
        return module_of_variant(self.source, self.options, variant)

    def program(self, variant: Variant) -> ProvidedProgram:
        """May raise `NeedsValuesError`."""
        with without_collections():
            provided = self._compile(self.module(variant))
        if provided.outline.kernels >= _FEWEST_KERNELS_TO_TRIM:
            trim_heap()
        return provided

    def _compile(self, module: Module) -> ProvidedProgram:
        outline = outline_of(module)  # before the passes add to its facts

        def observe(stage: str, result: Any) -> None:
            nonlocal outline
            if stage == "host":
                outline = replace(outline, kernels=result.launches)
            if self.observer:
                self.observer(stage, result)

        image = compile_module(module, self.backend, self.options, observer=observe)
        return ProvidedProgram(outline, image, "compiled")

    def check_unchanged(self) -> None:
        """Raises `ModelError` if a file that the programs were made from has been written to."""

    def stored_variants(self) -> list[Variant]:
        return []
