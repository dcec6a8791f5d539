"""Parses a model file without the bytes of its weights, so that they can be mapped instead.

Protobuf copies all that it parses. So the file is first walked just far enough to turn the
`raw_data` of each large initializer into a reference to external data: the file itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

_SMALLEST_MAPPED_TENSOR = 16 << 10

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_GRAPH = ModelProto.DESCRIPTOR.fields_by_name["graph"].number
_INITIALIZER = GraphProto.DESCRIPTOR.fields_by_name["initializer"].number
_RAW_DATA = TensorProto.DESCRIPTOR.fields_by_name["raw_data"].number


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    end: int


def without_weights(data: memoryview, file_name: str) -> bytes:
    """The model in `data`, serialised again. Raises ValueError if `data` is not a message."""

    def graph(field: _Field) -> bytes:
        return _delimited(_GRAPH, _edited(data, field.payload, field.end, _INITIALIZER, tensor))

    def tensor(field: _Field) -> bytes:
        references: list[bytes] = []

        def raw_data(raw: _Field) -> bytes:
            references.append(_reference(file_name, raw.payload, raw.end - raw.payload))
            return b""

        # The reference goes last, since a later field overrides an earlier one.
        kept = _edited(data, field.payload, field.end, _RAW_DATA, raw_data)
        return _delimited(_INITIALIZER, b"".join([kept, *references]))

    return _edited(data, 0, len(data), _GRAPH, graph)


def _reference(location: str, offset: int, length: int) -> bytes:
    tensor = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _edited(
    data: memoryview, start: int, end: int, number: int, edit: Callable[[_Field], bytes]
) -> bytes:
    """Returns a message with each large field `number` replaced by its `edit`."""
    pieces = []
    for field in _fields(data, start, end):
        if field.number == number and field.end - field.payload >= _SMALLEST_MAPPED_TENSOR:
            pieces += [bytes(data[start : field.start]), edit(field)]
            start = field.end
    return b"".join([*pieces, data[start:end]])


def _fields(data: memoryview, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, payload = _varint(data, start)
        kind = tag & 7
        if kind == _VARINT:
            length = _varint(data, payload)[1] - payload
        elif kind == _DELIMITED:
            length, payload = _varint(data, payload)
        elif kind in (_FIXED32, _FIXED64):
            length = 4 if kind == _FIXED32 else 8
        else:
            raise ValueError("a field is of no known kind")
        if tag < 8 or payload + length > end:
            raise ValueError("a field has no number, or is cut short")
        yield _Field(tag >> 3, start, payload, payload + length)
        start = payload + length


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    """Decodes a varint, and returns it with the offset of its end."""
    number = 0
    for place, byte in enumerate(data[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise ValueError("a number does not end")


def _delimited(number: int, payload: bytes) -> bytes:
    header = bytearray([number << 3 | _DELIMITED])
    length = len(payload)
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + payload
