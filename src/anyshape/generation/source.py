"""An ONNX decoder as a `Source` that reads its KV cache in place and returns only new entries."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Any

from anyshape.api.variants import Variant, module_of_variant, pinned_values
from anyshape.compiler import Options
from anyshape.errors import Error, InputError, ModelError
from anyshape.frontends.onnx import OnnxSource
from anyshape.frontends.source import Archive, NeedsValuesError, ShapesOption
from anyshape.graph import Array, Module, TensorType
from anyshape.passes import kv_cache
from anyshape.runtime.arguments import as_input


class DecoderSource:
    """`types` has the types of the inputs before the KV cache rewrite."""

    optional_inputs: frozenset[str] = frozenset()

    def __init__(
        self, given: Any, shapes: ShapesOption | None, constants: Mapping[str, Any], narrows: bool
    ) -> None:
        self._onnx, self._shapes, self._narrows = OnnxSource(given), shapes, narrows
        self._onnx.kv_cache_appends = True
        self.output_names = self._onnx.output_names
        types = self._onnx.signature(shapes)
        if unknown := sorted(constants.keys() - types.keys()):
            raise InputError(f"constants names {unknown[0]!r}, which is no input of the model")
        self._constants = {
            name: as_input(name, value, types[name].dtype, types[name].shape).copy()
            for name, value in constants.items()
        }
        variant = Variant(pinned=pinned_values(self._constants))
        try:
            module = module_of_variant(self._onnx, Options(shapes), variant)
        except NeedsValuesError as error:
            raise ModelError(f"{error}: give {list(error.names)} as constants") from None
        self._first_module: Module | None = module  # kept for the first compilation
        self.types = dict(zip(module.input_names, module.input_types, strict=True))
        self.caches = kv_cache.find_caches(module, narrows)
        if not self.caches:
            switches = [name for name, each in self.types.items() if each.dtype == bool]
            raise ModelError(
                "the model has no key-value cache: no output is an input with new positions "
                "appended"
                + (f". If {switches[0]!r} turns it on, give that in constants" if switches else "")
            )

    def signature(self, shapes: ShapesOption | None = None) -> dict[str, TensorType]:
        return kv_cache.input_types(self.types, self.caches)

    def to_module(
        self,
        *,
        shapes: ShapesOption | None = None,
        general: bool = False,
        overridden: Set[str] = frozenset(),
        pinned: Mapping[str, Array] | None = None,
        ones: Set[str] = frozenset(),
    ) -> Module:
        module, self._first_module = self._first_module, None
        if module is None or general or ones:
            module = self._onnx.to_module(
                shapes=self._shapes, general=general, pinned=self._constants, ones=ones
            )
        if kv_cache.find_caches(module, self._narrows) != self.caches:
            raise InputError("with these sizes, the model does not simply append to its cache")
        return kv_cache.update_caches_in_place(module, self.caches)

    def archive(self) -> Archive:
        raise Error("a decoder cannot be saved")
