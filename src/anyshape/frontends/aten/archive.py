"""The `Source` for an ATen program and its weights, fresh from torch or from a saved model."""

from __future__ import annotations

import json
from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import TYPE_CHECKING

from anyshape.dims import Facts
from anyshape.errors import ModelError
from anyshape.frontends.aten.program import VERSION, Program
from anyshape.frontends.signature import DeclaredInput, Signature
from anyshape.frontends.source import Archive, ShapesOption
from anyshape.runtime.dtypes import dtype_named

if TYPE_CHECKING:
    from anyshape.graph import Array, Module, TensorType


# The last input of a model with live parameters: an int64 vector of their addresses.
PARAMETER_TABLE = "<parameters>"


class AtenSource:
    """A weight is either a constant in `weights`, or one of the live `parameters`.

    Those are dense, and every call reads them in place. Their table lists them in this order.
    """

    optional_inputs: frozenset[str] = frozenset()

    def __init__(
        self,
        program: Program,
        weights: Mapping[str, Array],
        parameters: Mapping[str, TensorType] = MappingProxyType({}),
    ) -> None:
        self._program, self._weights, self._parameters = program, weights, parameters
        self.output_names = tuple(program["outputs"])
        self._declared = {
            entry["name"]: DeclaredInput(dtype_named(entry["dtype"]), tuple(entry["shape"]))
            for entry in program["inputs"]
        }
        if parameters:
            self._declared[PARAMETER_TABLE] = DeclaredInput(
                dtype_named("int64"), (len(parameters),)
            )

    @property
    def uses_extensions(self) -> bool:
        from anyshape.frontends.aten.lowering import has_extensions

        traces = self._program, *self._program.get("alternatives", ())
        return any(has_extensions(trace["graph"]) for trace in traces)

    def signature(self, shapes: ShapesOption | None = None) -> dict[str, TensorType]:
        return Signature(self._declared, shapes, general=False).types

    def archive(self) -> Archive:
        if self._parameters:
            raise ModelError("a model that reads its weights in place has none to save")
        text = json.dumps(self._program, separators=(",", ":"), allow_nan=False)
        return Archive("aten", text.encode(), self._weights)

    def to_module(
        self,
        *,
        shapes: ShapesOption | None = None,
        general: bool = False,
        overridden: Set[str] = frozenset(),
        pinned: Mapping[str, Array] | None = None,
        ones: Set[str] = frozenset(),
    ) -> Module:
        from anyshape.frontends.aten.lowering import check_support
        from anyshape.frontends.aten.traces import lower_program
        from anyshape.graph import Module
        from anyshape.primitives import GraphBuilder
        from anyshape.primitives.sources import Parameter

        check_support(self._program["graph"])
        signature = Signature(self._declared, shapes, general)
        facts = Facts(optimistic=not general)
        facts.reserved_names.update(signature.names)
        b, types = GraphBuilder(facts), signature.types
        inputs = [b.input(declared, name) for name, declared in types.items()]
        signature.require_bounds(facts, list(types))
        arguments = inputs[: len(self._program["inputs"])]
        live = {name: Parameter(n, each) for n, (name, each) in enumerate(self._parameters.items())}
        finished = b.finish(lower_program(self._program, {**self._weights, **live}, b, arguments))
        signature.check_freed(facts)
        parameters = tuple(self._parameters.values())
        return Module(finished, tuple(types), tuple(types.values()), self.output_names, parameters)


def restore(archive: Archive) -> AtenSource:
    program: Program = json.loads(archive.graph)
    if program["version"] > VERSION:
        raise ModelError(
            f"a PyTorch graph of version {program['version']} needs a newer release of anyshape"
        )
    return AtenSource(program, archive.weights)
