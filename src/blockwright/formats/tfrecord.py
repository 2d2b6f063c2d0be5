"""TFRecord files: payloads one after another, each with its length and two checksums."""

import gzip
import io
import struct
import zlib
from collections.abc import Iterator
from itertools import count
from typing import Any

from blockwright.core.errors import FormatError
from blockwright.core.extras import require

LARGEST_RECORD = 1 << 30
_PIECE = 1 << 24


def _checksum(data: bytes) -> bytes:
    crc = require("google_crc32c", extra="tfrecord", purpose="TFRecord").value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def frame_payload(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _checksum(length) + payload + _checksum(payload)


def _read_exactly(file: Any, size: int) -> bytes:
    """In pieces, so that a length which the file does not bear out takes no memory."""
    pieces = []
    while size:
        pieces.append(file.read(min(size, _PIECE)))
        if not pieces[-1]:
            raise EOFError
        size -= len(pieces[-1])
    return b"".join(pieces)


def _read_payload(file: Any) -> bytes | None:
    if not (first := file.read(1)):
        return None
    header = first + _read_exactly(file, 11)
    if _checksum(header[:8]) != header[8:]:
        raise FormatError("its length does not match its checksum")
    (length,) = struct.unpack("<Q", header[:8])
    if length > LARGEST_RECORD:
        raise FormatError(f"it has {length:,} bytes, and the limit is {LARGEST_RECORD:,}")
    payload = _read_exactly(file, length)
    if _checksum(payload) != _read_exactly(file, 4):
        raise FormatError("it does not match its checksum")
    return payload


def read_payloads(file: io.BufferedReader) -> Iterator[bytes]:
    """gzip is known by its content, not by the file's name."""
    start = file.peek(12)[:12]
    # A plain record of 35,615 bytes begins as gzip does.
    is_gzip = start[:2] == b"\x1f\x8b" and _checksum(start[:8]) != start[8:]
    source = gzip.GzipFile(fileobj=file) if is_gzip else file
    for number in count(1):
        try:
            payload = _read_payload(source)
        except EOFError:
            raise FormatError(f"record {number}: the file is truncated") from None
        except (FormatError, gzip.BadGzipFile, zlib.error) as error:
            raise FormatError(f"record {number}: {error}") from None
        if payload is None:
            return
        yield payload
