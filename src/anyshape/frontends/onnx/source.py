"""The `Source` for an ONNX model: loads it, and imports it as a module of primitives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from anyshape.dims import Facts
from anyshape.errors import ModelError, refusing_excess
from anyshape.frontends.model_files import ModelFiles
from anyshape.frontends.onnx import boundary, files
from anyshape.frontends.onnx.archive import archive_of
from anyshape.frontends.onnx.description import describe_model
from anyshape.frontends.onnx.replacements import Replacements
from anyshape.frontends.onnx.scope import ModelContext, Scope
from anyshape.frontends.onnx.signature import check_interface, declared_input
from anyshape.frontends.onnx.support import check_support
from anyshape.frontends.onnx.tensors import TensorReader
from anyshape.frontends.signature import DeclaredInput, Signature
from anyshape.frontends.source import Archive, ShapesOption
from anyshape.graph import Array, Module, TensorType, Value
from anyshape.primitives import GraphBuilder

Given: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

# Before this IR version every initializer had to be listed as an input, and none is a default.
_FIRST_IR_WITH_DEFAULTS = 4


@dataclass(frozen=True)
class Conversion:
    """`values` has the tensors of the main graph by their ONNX names, in order of definition.

    Pass their sizes through `module.graph.facts.simplify`, which knows what later nodes require.
    """

    module: Module
    values: dict[str, Value]
    choices: frozenset[str]  # the sizes that decide a rank by being 1 or not


class OnnxSource:
    """A model that can be converted many times. One from a file is read again each time."""

    def __init__(
        self,
        source: Given | ModelFiles,
        external: Callable[[str], Any] | None = None,
        replacements: Replacements | None = None,
    ) -> None:
        """`external` gives the external data of a model that is not a file."""
        if isinstance(source, str | os.PathLike):
            source = ModelFiles(os.fspath(source))
        self._files = source if isinstance(source, ModelFiles) else None
        self._external = self._files.read if self._files else external
        self._replacements = replacements
        if replacements:
            self._external = replacements.reader(self._external)
        self.path = self._files.path if self._files else None
        # Whether GroupQueryAttention is required to append to its KV cache, and do no more.
        self.kv_cache_appends = False
        self.uses_extensions = False  # as far as the conversions so far have seen
        if isinstance(source, onnx.ModelProto):
            model = onnx.ModelProto()
            model.CopyFrom(source)  # its owner may go on to edit it
        elif isinstance(source, bytes | bytearray | memoryview):
            model = files.parse_model(bytes(source), "the given data")
        elif isinstance(source, ModelFiles):
            model = files.read_model(source, maps_weights=True)
            source.fetch(files.external_files(model))
        else:
            raise ModelError(f"a model cannot be given as {type(source).__name__}")
        check_interface(model.graph)
        self.description = describe_model(model)
        self._model: onnx.ModelProto | None = model
        defaults = {tensor.name: tensor for tensor in model.graph.initializer}
        inputs = [
            info
            for info in model.graph.input
            if info.name not in defaults or model.ir_version >= _FIRST_IR_WITH_DEFAULTS
        ]
        self.boundary = boundary.boundary_of(model, inputs)
        self._composites = (
            {name: x for name, x in self.boundary.inputs if x} if self.boundary else {}
        )
        self._declared: dict[str, DeclaredInput] = {}
        for info in inputs:
            if composite := self._composites.get(info.name):
                self._declared.update(boundary.declared_parts(info, composite))
            else:
                self._declared[info.name] = declared_input(info, defaults.get(info.name))
        self.optional_inputs = frozenset(self._declared).intersection(defaults)
        plain = tuple((info.name, None) for info in model.graph.output)
        self._outputs = self.boundary.outputs if self.boundary else plain
        self.output_names: tuple[str, ...] = tuple(
            part for name, x in self._outputs for part in (x.parts(name, False) if x else [name])
        )
        if not self.output_names:
            raise ModelError("the model has no outputs")

    def load(self) -> onnx.ModelProto:
        """The model as it is stored, without its external data."""
        if self._files:
            return files.read_model(self._files)
        assert self._model is not None
        return self._model

    def _take_model(self) -> onnx.ModelProto:
        if self._files:
            self._files.check_unchanged()
            first, self._model = self._model, None
            model = first or files.read_model(self._files, maps_weights=True)
        else:
            model = self.load()
        if self._replacements:
            self._replacements.apply(model)
        return model

    def archive(self) -> Archive:
        return archive_of(self._take_model(), TensorReader(self._external))

    def signature(self, shapes: ShapesOption | None = None) -> dict[str, TensorType]:
        """The type of every graph input, optional ones included."""
        return Signature(self._declared, shapes, general=False).types

    def to_module(
        self,
        *,
        shapes: ShapesOption | None = None,
        general: bool = False,
        overridden: Set[str] = frozenset(),
        pinned: Mapping[str, Array] | None = None,
        ones: Set[str] = frozenset(),
    ) -> Module:
        """Like `convert`, but returns only the module."""
        try:
            return self.convert(
                shapes=shapes, general=general, overridden=overridden, pinned=pinned, ones=ones
            ).module
        finally:  # also if it needs values, and so is converted again at the first call
            if self._files:
                with contextlib.suppress(OSError):  # the next conversion names a missing file
                    self._files.seal()

    @refusing_excess()
    def convert(
        self,
        *,
        shapes: ShapesOption | None = None,
        general: bool = False,
        overridden: Set[str] = frozenset(),
        pinned: Mapping[str, Array] | None = None,
        ones: Set[str] = frozenset(),
        weights_are_needed: bool = True,
        has_corner_cases: bool = False,
    ) -> Conversion:
        """Decomposes the model into primitives.

        A `general` module assumes nothing, not even that axes of one name agree. Optional inputs
        are constants unless `overridden`. `pinned` inputs become the given constants. `ones` has
        the sizes that decide a rank and are 1. Unless `weights_are_needed`, weights may go unread,
        and the result only serves to look at shapes. If `has_corner_cases`, its sizes cover those
        of ONNX, though axes of one name still agree.
        """
        pinned = pinned or {}
        proto = self._take_model()
        read = TensorReader(self._external, weights_are_needed)
        model = ModelContext(proto, read, weights_are_needed)
        model.kv_cache_appends, model.ones = self.kv_cache_appends, ones
        check_support(model)
        signature = Signature(self._declared, shapes, general)
        facts = Facts(optimistic=not (general or has_corner_cases), assumes_ranges=not general)
        facts.reserved_names.update(signature.names)
        builder = GraphBuilder(facts)
        scope = Scope(model, builder, model.opsets)
        for name, declared in signature.types.items():
            if name in pinned:
                scope.values[name] = builder.constant(np.array(pinned[name], declared.dtype))
            elif name in overridden or name not in self.optional_inputs:
                scope.values[name] = model.inputs[name] = builder.input(declared, name)
        names = tuple(model.inputs)
        signature.require_bounds(facts, names)
        for name, composite in self._composites.items():
            if name in scope.values:
                given = map(scope.values.pop, composite.parts(name, True))
                parts = [part for part in given if isinstance(part, Value)]
                scope.values[name] = boundary.joined(builder, name, composite, parts)
        outputs = zip(self._outputs, scope.convert_graph(proto.graph), strict=True)
        graph = builder.finish(
            [part for port, entry in outputs for part in boundary.split(builder, *port, entry)]
        )
        self.uses_extensions |= model.uses_extensions
        if not ones:
            signature.check_freed(facts)
        module = Module(
            graph, names, tuple(map(signature.types.__getitem__, names)), self.output_names
        )
        values = {name: x for name, x in scope.values.items() if isinstance(x, Value)}
        return Conversion(module, values, frozenset(model.choices))


def restore(archive: Archive) -> OnnxSource:
    return OnnxSource(archive.graph, archive.weights.__getitem__)
