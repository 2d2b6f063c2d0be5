"""`tf.Example` and `tf.SequenceExample`, which need only a little of protobuf's wire format."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blockwright.core.errors import FormatError

Feature = np.ndarray | list[bytes]

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3


def _malformed() -> FormatError:
    return FormatError("it is not a tf.Example")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number % 2**64, at + count + 1
    raise _malformed()


def _fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each one's number, wire type and bytes."""
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, wire = divmod(key, 8)
        if wire == _BYTES:
            size, at = _varint(data, at)
        else:
            size = (
                _varint(data, at)[1] - at
                if wire == _VARINT
                else {_FIXED64: 8, _FIXED32: 4}.get(wire, -1)
            )
        if not number or not 0 <= size <= len(data) - at:
            raise _malformed()
        yield number, wire, data[at : at + size]
        at += size


def _parts(data: bytes, number: int, *others: int) -> list[bytes]:
    """The fields of this number, which are delimited, or else of one of the other wire types."""
    found = [(wire, own) for field, wire, own in _fields(data) if field == number]
    if any(wire not in (_BYTES, *others) for wire, _ in found):
        raise _malformed()
    return [own for _, own in found]


def _feature(data: bytes) -> Feature:
    kind = next((own for own, _, _ in reversed(list(_fields(data))) if own <= _INT64_LIST), None)
    listed = b"".join(_parts(data, kind or _BYTES_LIST))
    if kind == _FLOAT_LIST:
        packed = b"".join(_parts(listed, 1, _FIXED32))
        if len(packed) % 4:
            raise _malformed()
        return np.frombuffer(packed, "<f4")
    if kind == _INT64_LIST:
        packed, at, numbers = b"".join(_parts(listed, 1, _VARINT)), 0, []
        while at < len(packed):
            number, at = _varint(packed, at)
            numbers.append(number)
        return np.array(numbers, np.uint64).view(np.int64)
    return _parts(listed, 1)


def _entries(data: bytes, number: int) -> Iterator[tuple[str, bytes]]:
    for entry in _parts(b"".join(_parts(data, number)), 1):
        try:
            yield b"".join(_parts(entry, 1)[-1:]).decode(), b"".join(_parts(entry, 2))
        except UnicodeDecodeError:
            raise _malformed() from None


def decode(payload: bytes) -> dict[str, Any]:
    """Each feature by name. One of a SequenceExample's lists is a list of features."""
    found: dict[str, Any] = {name: _feature(own) for name, own in _entries(payload, 1)}
    found |= {name: list(map(_feature, _parts(own, 1))) for name, own in _entries(payload, 2)}
    if payload and not found and any(number > 2 for number, _, _ in _fields(payload)):
        raise _malformed()
    return found


def _as_varint(number: int) -> bytes:
    number %= 2**64
    shifts = range(0, max(number.bit_length(), 1), 7)
    return bytes(number >> shift & 0x7F | 0x80 * (shift < shifts[-1]) for shift in shifts)


def _delimited(number: int, data: bytes) -> bytes:
    return _as_varint(number << 3 | _BYTES) + _as_varint(len(data)) + data


def _encoded(feature: Feature) -> bytes:
    if isinstance(feature, list):
        return _delimited(_BYTES_LIST, b"".join(_delimited(1, own) for own in feature))
    if feature.dtype.kind == "f":
        return _delimited(_FLOAT_LIST, _delimited(1, feature.astype("<f4").tobytes()))
    return _delimited(
        _INT64_LIST, _delimited(1, b"".join(map(_as_varint, feature.ravel().tolist())))
    )


def encode(features: Mapping[str, Feature]) -> bytes:
    """Arrays are flattened."""
    entries = (
        _delimited(1, name.encode()) + _delimited(2, _encoded(own))
        for name, own in features.items()
    )
    return _delimited(1, b"".join(_delimited(1, entry) for entry in entries))
