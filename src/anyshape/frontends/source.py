"""The interface between a front end and `Model`. Importing this file imports no front end."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias, runtime_checkable

from anyshape.errors import ModelError

if TYPE_CHECKING:
    from anyshape.graph import Array, Module, TensorType

ShapesOption: TypeAlias = Mapping[str, Sequence[int | str | None]]

# For each kind of archive, the module whose `restore(archive)` makes a source of it again.
_RESTORERS = {
    "onnx": "anyshape.frontends.onnx.source",
    "aten": "anyshape.frontends.aten.archive",
}


class NeedsValuesError(Exception):
    """A rank or an axis depends on the values of these graph inputs: pin them and import again."""

    def __init__(self, names: Sequence[str], message: str) -> None:
        super().__init__(message)
        self.names = tuple(names)


class Archive(NamedTuple):
    """A serialized model in its front end's format, which every later release must read."""

    kind: str
    graph: bytes  # refers to the weights by name
    weights: Mapping[str, Array]


@runtime_checkable
class Source(Protocol):
    """A model that can be converted many times."""

    @property
    def optional_inputs(self) -> frozenset[str]: ...

    @property
    def output_names(self) -> tuple[str, ...]: ...

    def signature(self, shapes: ShapesOption | None = None) -> dict[str, TensorType]:
        """The type of every input, optional ones included."""

    def to_module(
        self,
        *,
        shapes: ShapesOption | None = None,
        general: bool = False,
        overridden: Set[str] = frozenset(),
        pinned: Mapping[str, Array] | None = None,
        ones: Set[str] = frozenset(),
    ) -> Module:
        """Imports the model as a module of primitives. May raise `NeedsValuesError`.

        A `general` module assumes nothing, not even that axes of one name agree. Optional inputs
        are constants unless `overridden`. `pinned` inputs become the given constants. `ones` has
        the sizes that decide a rank and are 1.
        """

    def archive(self) -> Archive:
        """Serializes the model, for a saved file to carry."""


def restore(archive: Archive) -> Source:
    if archive.kind not in _RESTORERS:
        raise ModelError(f"a graph of kind {archive.kind!r} needs a newer release of anyshape")
    source: Source = importlib.import_module(_RESTORERS[archive.kind]).restore(archive)
    return source
