"""Reads ONNX dtypes and tensors. Weights in files are memory-mapped, and may be unaligned."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, SparseTensorProto, TensorProto, numpy_helper

from anyshape.errors import ModelError, UnsupportedError
from anyshape.frontends.onnx.ordering import subgraphs
from anyshape.graph import Array, DType
from anyshape.graph.dtypes import is_computable
from anyshape.storage.file_types import LFS_POINTER, SIGNATURE_BYTES, describe_file

_LARGEST_SHAPE_TABLE = 4096


def numpy_dtype(code: int, owner: str) -> DType:
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ModelError(f"{owner}: {code} is not an ONNX element type") from None
    if dtype.kind in "Oc":
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"{owner}: {name} tensors are not supported")
    return dtype


def decoded(string: bytes) -> str:
    """Keeps bytes that are not UTF-8 apart, so that two strings never become one."""
    return string.decode(errors="surrogateescape")


def onnx_dtype(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


class TensorReader:
    """Reads the tensors of one model. `external` gives the bytes at a location, if it has any."""

    def __init__(
        self, external: Callable[[str], Any] | None, weights_are_needed: bool = True
    ) -> None:
        self._read_external, self._weights_are_needed = external, weights_are_needed
        self._files: dict[str, memoryview] = {}

    def skips(self, tensor: TensorProto) -> bool:
        """Whether only the type of `tensor` is of interest: it is large, or out of reach."""
        if self._weights_are_needed:
            return False
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._read_external is None
        return math.prod(tensor.dims) > _LARGEST_SHAPE_TABLE

    def __call__(self, tensor: TensorProto | SparseTensorProto) -> Array:
        if isinstance(tensor, SparseTensorProto):
            return self._densified(tensor)
        dtype = numpy_dtype(tensor.data_type, f"tensor '{tensor.name}'")
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a size is negative")
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            data = self._external(tensor, dtype)
            if is_computable(dtype):
                return np.frombuffer(data, dtype).reshape(tensor.dims)
            packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data))
            return numpy_helper.to_array(packed)
        except (ValueError, TypeError, OSError, KeyError) as error:
            raise ModelError(f"tensor '{tensor.name}' cannot be read: {error}") from None

    def strings(self, tensor: TensorProto) -> Array:
        try:
            return np.array(list(map(decoded, tensor.string_data)), object).reshape(tensor.dims)
        except ValueError as error:
            raise ModelError(f"tensor '{tensor.name}' cannot be read: {error}") from None

    def raw(self, tensor: TensorProto) -> bytes | memoryview:
        """The tensor's `raw_data`, however it is stored."""
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, numpy_dtype(tensor.data_type, tensor.name))
            if not tensor.HasField("raw_data"):
                tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
            return bytes(tensor.raw_data)
        except (ValueError, TypeError, OSError, KeyError) as error:
            raise ModelError(f"tensor '{tensor.name}' cannot be read: {error}") from None

    def _external(self, tensor: TensorProto, dtype: DType) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        if location not in self._files:
            self._files[location] = self._map(location)
        data = self._files[location]
        start = int(entries.get("offset", 0))
        needed = math.prod(tensor.dims) * dtype.itemsize
        length = int(entries.get("length", needed if is_computable(dtype) else len(data) - start))
        if not 0 <= start <= start + length <= len(data):
            kind = describe_file(bytes(data[:SIGNATURE_BYTES])) or "it is cut short"
            raise ValueError(f"'{location}' has {len(data)} bytes, not {start} + {length}: {kind}")
        return data[start : start + length]

    def _map(self, location: str) -> memoryview:
        if self._read_external is None:
            raise ValueError(f"its data is in '{location}', so give the model by its path")
        path = Path(os.path.normpath(location))
        if path.anchor or os.pardir in path.parts:
            raise ValueError(f"'{location}' is outside the model's folder")
        data = memoryview(self._read_external(str(path)))
        # A pointer may well be long enough for a small tensor.
        if data.nbytes < SIGNATURE_BYTES and bytes(data).startswith(LFS_POINTER):
            raise ValueError(f"'{location}' has no weights: {describe_file(LFS_POINTER)}")
        return data

    def _densified(self, tensor: SparseTensorProto) -> Array:
        values, indices = self(tensor.values), self(tensor.indices)
        try:
            dense = np.zeros(tuple(tensor.dims), values.dtype)
            if indices.ndim == 1:
                dense.reshape(-1)[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (IndexError, ValueError) as error:
            raise ModelError(f"tensor '{tensor.values.name}' cannot be read: {error}") from None
        return dense


def stored_tensors(model: onnx.ModelProto) -> Iterator[tuple[TensorProto, bool]]:
    """Yields each tensor, and whether only the importer reads it.

    Fallbacks need their attributes inline.
    """
    yield from _tensors_of_graph(model.graph)
    for function in model.functions:
        yield from _tensors_of_nodes(function.node)
        for attribute in function.attribute_proto:
            yield from ((tensor, False) for tensor in _tensors_of_attribute(attribute))


def _tensors_of_graph(graph: onnx.GraphProto) -> Iterator[tuple[TensorProto, bool]]:
    yield from ((tensor, True) for tensor in graph.initializer)
    for sparse in graph.sparse_initializer:
        yield from ((sparse.values, True), (sparse.indices, True))
    yield from _tensors_of_nodes(graph.node)


def _tensors_of_nodes(nodes: Iterable[NodeProto]) -> Iterator[tuple[TensorProto, bool]]:
    for node in nodes:
        is_constant = node.op_type == "Constant" and not node.domain
        for attribute in node.attribute:
            yield from ((tensor, is_constant) for tensor in _tensors_of_attribute(attribute))
        for graph in subgraphs(node):
            yield from _tensors_of_graph(graph)


def _tensors_of_attribute(attribute: onnx.AttributeProto) -> Iterator[TensorProto]:
    yield from attribute.tensors
    if attribute.HasField("t"):
        yield attribute.t
    if attribute.HasField("sparse_tensor"):
        yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
