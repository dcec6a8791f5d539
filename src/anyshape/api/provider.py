"""Where a model gets its programs. This provider compiles them; its subclasses may have them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from anyshape.api.variants import Options, Outline, TensorInfo, Variant, build, tensor_info
from anyshape.backends.base import Backend
from anyshape.frontends.source import Source

Origin: TypeAlias = Literal["compiled", "cached", "loaded", "rebuilt"]


@dataclass(frozen=True)
class Interface:
    """All that a model needs of its source until it has to compile."""

    declared: tuple[TensorInfo, ...]
    optional: frozenset[str]
    output_names: tuple[str, ...]
    description: dict[str, Any]  # what an ONNX file says about itself

    @property
    def required(self) -> list[TensorInfo]:
        return [info for info in self.declared if info.name not in self.optional]


class ProvidedProgram(NamedTuple):
    outline: Outline
    image: Any
    origin: Origin


# The classes, besides those of an image, that stored programs are made of.
RECORDS = (Interface, Outline, TensorInfo, Variant)


class ProgramProvider:
    """`open_source` is called at most once, and only if the graph itself is needed."""

    # Inputs that are already known to decide a rank or an axis.
    pinned_names: tuple[str, ...] = ()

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
        )

    def program(self, variant: Variant) -> ProvidedProgram:
        """May raise `NeedsValuesError`."""
        return ProvidedProgram(*build(self.source, self.options, variant, self.backend), "compiled")

    def check_unchanged(self) -> None:
        """Raises `ModelError` if a file that the programs were made from has been written to."""

    def stored_variants(self) -> list[Variant]:
        return []
