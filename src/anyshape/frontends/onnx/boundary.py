"""Reads which inputs and outputs of a model are not tensors of numbers, and splits them up."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.boundary import STRING, Boundary, Composite
from anyshape.frontends.onnx.packing import packed, unpacked
from anyshape.frontends.onnx.registry import Entry, Maps, Sequences, Strings, TensorList
from anyshape.frontends.onnx.signature import declared_dimensions
from anyshape.frontends.onnx.strings import strings_of
from anyshape.frontends.onnx.tensors import numpy_dtype
from anyshape.frontends.signature import DeclaredInput
from anyshape.frontends.source import NeedsValuesError
from anyshape.graph import DType, Value
from anyshape.graph.dtypes import INT64
from anyshape.primitives import GraphBuilder
from anyshape.runtime.dtypes import dtype_named


def boundary_of(model: onnx.ModelProto, inputs: Sequence[onnx.ValueInfoProto]) -> Boundary | None:
    """None if there are only tensors of numbers."""
    sides = [
        tuple((info.name, _composite(info.type, f"{side} '{info.name}'")) for info in infos)
        for side, infos in (("input", inputs), ("output", model.graph.output))
    ]
    composites = [composite for side in sides for _, composite in side if composite]
    if not composites:
        return None
    has_strings = any(STRING in (composite.dtype, composite.key) for composite in composites)
    return Boundary(sides[0], sides[1], strings_of(model) if has_strings else ())


def _composite(declared: onnx.TypeProto, owner: str) -> Composite | None:
    def element(code: int) -> str:
        return STRING if code == onnx.TensorProto.STRING else numpy_dtype(code, owner).name

    if declared.tensor_type.elem_type == onnx.TensorProto.STRING:
        return Composite("strings", STRING)
    is_sequence = declared.HasField("sequence_type")
    inner = declared.sequence_type.elem_type if is_sequence else declared
    if inner.HasField("map_type") and not (is_sequence and owner.startswith("input")):
        if inner.map_type.value_type.HasField("tensor_type"):
            values, keys = inner.map_type.value_type.tensor_type.elem_type, inner.map_type.key_type
            return Composite("maps" if is_sequence else "map", element(values), element(keys))
    elif is_sequence and inner.HasField("tensor_type"):
        dtype, sizes = numpy_dtype(inner.tensor_type.elem_type, owner), declared_dimensions(inner)
        fixed = tuple(size if isinstance(size, int) else None for size in sizes or ())
        return Composite("sequence", dtype.name, shape=None if sizes is None else fixed)
    if is_sequence or inner.HasField("map_type"):
        raise UnsupportedError(f"{owner} nests sequences or maps in a way that is not supported")
    return None


def _stored(name: str) -> DType:
    return INT64 if name == STRING else dtype_named(name)


def declared_parts(info: onnx.ValueInfoProto, composite: Composite) -> dict[str, DeclaredInput]:
    name, dtype = info.name, _stored(composite.dtype)
    if composite.kind == "strings":
        parts = [DeclaredInput(dtype, declared_dimensions(info.type))]
    elif composite.kind == "sequence":
        rank = None if composite.shape is None else len(composite.shape)
        shapes = DeclaredInput(INT64, (f"{name}_length", rank))
        parts = [DeclaredInput(dtype, (f"{name}_elements",)), shapes, DeclaredInput(INT64, ())]
    else:
        parts = [DeclaredInput(x, (f"{name}_length",)) for x in (dtype, _stored(composite.key))]
    return dict(zip(composite.parts(name, True), parts, strict=False))


def joined(b: GraphBuilder, name: str, composite: Composite, parts: Sequence[Value]) -> Entry:
    """An input, from its parts."""
    values = Strings(parts[0]) if composite.dtype == STRING else parts[0]
    if composite.kind == "strings":
        return values
    if composite.kind == "map":
        return Maps(Strings(parts[1]) if composite.key == STRING else parts[1], values)
    if (shape := composite.shape) is None:
        if parts[2].constant is None:
            message = f"input '{name}' does not declare the rank of its tensors"
            raise NeedsValuesError(composite.parts(name, True)[2:], message)
        shape = (None,) * int(parts[2].constant)
    return unpacked(b, parts[0], b.reshape(parts[1], (parts[1].shape[0], len(shape))), shape)


def split(
    b: GraphBuilder, name: str, composite: Composite | None, entry: Entry | None
) -> list[Value]:
    """The parts of an output."""

    def plain(part: Value | Strings, dtype: str) -> Value:
        if isinstance(part, Strings) != (dtype == STRING):
            raise mismatch
        return part.codes if isinstance(part, Strings) else part

    mismatch = ModelError(f"output '{name}' is not of the kind that the model declares")
    b.facts.origin = f"output '{name}'"
    if composite is None:
        if not isinstance(entry, Value):
            raise UnsupportedError(
                f"output '{name}' is not a tensor of numbers, nor declared as strings, "
                "a sequence or a map"
            )
        return [entry]
    if composite.kind == "strings" and isinstance(entry, Strings):
        return [entry.codes]
    if composite.kind == "sequence" and isinstance(entry, Sequences):
        if entry == TensorList(()):
            return [b.full((0,), 0, _stored(composite.dtype)), b.full((0, 0), 0, INT64)]
        return list(packed(b, entry))
    if composite.kind in ("map", "maps") and isinstance(entry, Maps):
        values = plain(entry.values, composite.dtype)
        if values.rank == (1 if composite.kind == "map" else 2):
            return [values, plain(entry.keys, composite.key)]
    raise mismatch
