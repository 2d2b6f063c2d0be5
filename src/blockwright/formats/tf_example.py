"""`tf.Example` and `tf.SequenceExample`, which need only a little of protobuf's wire format."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError

Feature = np.ndarray | list[bytes]

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3


def _malformed_error() -> FormatError:
    return FormatError("it is not a tf.Example")


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number % 2**64, at + count + 1
    raise _malformed_error()


def _read_fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each field's number, wire type and bytes."""
    at = 0
    while at < len(data):
        key, at = _read_varint(data, at)
        number, wire = divmod(key, 8)
        if wire == _BYTES:
            size, at = _read_varint(data, at)
        elif wire == _VARINT:
            size = _read_varint(data, at)[1] - at
        else:
            size = {_FIXED64: 8, _FIXED32: 4}.get(wire, -1)
        if not number or not 0 <= size <= len(data) - at:
            raise _malformed_error()
        yield number, wire, data[at : at + size]
        at += size


def _select_fields(data: bytes, number: int, *others: int) -> list[bytes]:
    """The fields of this number, which are delimited, or else of one of the other wire types."""
    fields = [(wire, body) for field, wire, body in _read_fields(data) if field == number]
    if any(wire not in (_BYTES, *others) for wire, _ in fields):
        raise _malformed_error()
    return [body for _, body in fields]


def _decode_feature(data: bytes) -> Feature:
    types = [field for field, _, _ in _read_fields(data) if field <= _INT64_LIST]
    list_type = types[-1] if types else _BYTES_LIST
    listed = b"".join(_select_fields(data, list_type))
    if list_type == _FLOAT_LIST:
        packed = b"".join(_select_fields(listed, 1, _FIXED32))
        if len(packed) % 4:
            raise _malformed_error()
        return np.frombuffer(packed, "<f4")
    if list_type == _INT64_LIST:
        packed, at, numbers = b"".join(_select_fields(listed, 1, _VARINT)), 0, []
        while at < len(packed):
            number, at = _read_varint(packed, at)
            numbers.append(number)
        return np.array(numbers, np.uint64).view(np.int64)
    return _select_fields(listed, 1)


def _read_map(data: bytes, number: int) -> Iterator[tuple[str, bytes]]:
    for entry in _select_fields(b"".join(_select_fields(data, number)), 1):
        try:
            name = b"".join(_select_fields(entry, 1)[-1:]).decode()
            yield name, b"".join(_select_fields(entry, 2))
        except UnicodeDecodeError:
            raise _malformed_error() from None


def decode(payload: bytes) -> dict[str, Any]:
    """Each feature by name. One of a SequenceExample's lists is a list of features."""
    record: dict[str, Any] = {name: _decode_feature(body) for name, body in _read_map(payload, 1)}
    for name, body in _read_map(payload, 2):
        record[name] = list(map(_decode_feature, _select_fields(body, 1)))
    if payload and not record and any(number > 2 for number, _, _ in _read_fields(payload)):
        raise _malformed_error()
    return record


def _encode_varint(number: int) -> bytes:
    number %= 2**64
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 0x7F | 0x80 * (shift < shifts[-1]) for shift in shifts)


def _encode_field(number: int, data: bytes) -> bytes:
    return _encode_varint(number << 3 | _BYTES) + _encode_varint(len(data)) + data


def _encode_feature(feature: Feature) -> bytes:
    if isinstance(feature, list):
        return _encode_field(_BYTES_LIST, b"".join(_encode_field(1, text) for text in feature))
    if feature.dtype.kind == "f":
        return _encode_field(_FLOAT_LIST, _encode_field(1, feature.astype("<f4").tobytes()))
    packed = b"".join(map(_encode_varint, feature.ravel().tolist()))
    return _encode_field(_INT64_LIST, _encode_field(1, packed))


def encode(features: Mapping[str, Feature]) -> bytes:
    """Arrays are flattened."""
    entries = (
        _encode_field(1, name.encode()) + _encode_field(2, _encode_feature(feature))
        for name, feature in features.items()
    )
    return _encode_field(1, b"".join(_encode_field(1, entry) for entry in entries))
