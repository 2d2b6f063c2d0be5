"""Just enough of 64-bit little-endian ELF to list what an object needs from outside."""

import struct

_SYMBOL_TABLE = 2


def undefined_symbols(code):
    (table,), (size, count) = (
        struct.unpack_from("<Q", code, 40),
        struct.unpack_from("<HH", code, 58),
    )
    sections = [struct.unpack_from("<IIQQQQI", code, table + i * size) for i in range(count)]
    *_, start, length, strings = next(s for s in sections if s[1] == _SYMBOL_TABLE)
    names = code[sections[strings][4] :]
    return [
        names[name : names.index(0, name)].decode()
        for name, _, _, section, _, _ in struct.iter_unpack("<IBBHQQ", code[start : start + length])
        if name and section == 0
    ]
