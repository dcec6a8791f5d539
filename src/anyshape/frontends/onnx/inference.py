"""Symbolic shape inference: writes the shape of every tensor into an ONNX model."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx

from anyshape.dims import Size
from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.source import Conversion, OnnxSource
from anyshape.frontends.onnx.tensors import onnx_dtype
from anyshape.frontends.source import NeedsValuesError

_MOST_CONVERSIONS = 64


def infer_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of `model` with the type of every tensor of its main graph.

    A dynamic dimension is a Python expression over the inputs' dimension names, with `bcast(a, b)`
    for an unproved broadcast and `u0`, `u1`, ... for sizes that depend on data. A rank that differs
    from call to call is left open. External data need not be loaded; a size that is computed from
    it then counts as depending on data.
    """
    if not isinstance(model, onnx.ModelProto):
        raise ModelError(f"infer_shapes takes a ModelProto, not {type(model).__name__}")
    source = OnnxSource(model)
    return annotate(source.load(), conversions_of(source))


def conversions_of(source: OnnxSource) -> list[Conversion]:
    """The usual conversion, then one for each other valid choice of the sizes that decide ranks."""
    convert = functools.partial(source.convert, weights_are_needed=False, has_corner_cases=True)
    conversions: list[Conversion] = []
    choices = [frozenset[str]()]
    for ones in choices:  # it grows meanwhile
        try:
            conversions.append(convert(ones=ones))
        except NeedsValuesError as error:
            raise ModelError(str(error)) from None
        except ModelError as error:
            if not ones or isinstance(error, UnsupportedError):
                raise
            continue
        others = (ones | {size} for size in sorted(conversions[-1].choices))
        choices += [other for other in others if other not in choices]
        if len(choices) > _MOST_CONVERSIONS:
            raise UnsupportedError("the model's ranks depend on too many sizes being 1")
    return conversions


def shape_in_all(conversions: Sequence[Conversion], name: str) -> list[Size | None] | None:
    """A tensor's shape, with None for a size or for a rank on which the conversions differ."""
    facts = [conversion.module.graph.facts for conversion in conversions]
    shapes = [conversion.values[name].shape for conversion in conversions]
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        return None

    def common(sizes: Sequence[Size]) -> Size | None:
        usual = facts[0].simplify(sizes[0])
        agrees = all(each.same(usual, size) for each, size in zip(facts, sizes, strict=True))
        return usual if agrees else None

    return [common(sizes) for sizes in zip(*shapes, strict=True)]


def annotate(model: onnx.ModelProto, conversions: Sequence[Conversion]) -> onnx.ModelProto:
    """Gives `model` the types that the `conversions` found, in place of any it declared."""
    graph, module, values = model.graph, conversions[0].module, conversions[0].values
    declared = dict(zip(module.input_names, module.input_types, strict=True))
    outputs = {info.name for info in graph.output}
    inner = [name for node in graph.node for name in node.output if name not in outputs]
    known = [name for name in inner if all(name in each.values for each in conversions)]
    del graph.value_info[:]
    graph.value_info.extend(onnx.ValueInfoProto(name=name) for name in known)
    inputs = [info for info in graph.input if info.name in declared]
    for info in (*inputs, *graph.value_info, *graph.output):
        if (name := info.name) not in values:  # it is no tensor of numbers, and stays as declared
            continue
        shape = declared[name].shape if name in declared else shape_in_all(conversions, name)
        sizes = None if shape is None else list(map(written, shape))
        info.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(onnx_dtype(values[name].dtype), sizes)
        )
    return model


def written(size: Size | None) -> int | str | None:
    return size if isinstance(size, int | None) else str(size)
