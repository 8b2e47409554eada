"""Parquet's page headers, which are Thrift structs in the compact protocol.

Any input gives a result or a `ValueError`, in time linear in its size.
"""

from typing import Any

_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(1, 13)
_MAX_DEPTH = 8


def parse_struct(data: Any, at: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """The integer, boolean and struct fields by number, and where the struct ends."""
    if depth > _MAX_DEPTH:
        raise ValueError("a page header is nested too deeply")
    fields: dict[int, Any] = {}
    number = 0
    try:
        while head := data[at]:
            at += 1
            kind = head & 15
            if head < 16:
                raise ValueError("a page header has its fields out of order")
            number += head >> 4
            if _I16 <= kind <= _I64 or kind == _BINARY:
                value = shift = 0
                while (byte := data[at]) > 127 and shift < 64:
                    value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
                value, at = value | byte << shift, at + 1
                if kind == _BINARY:
                    at += value
                else:
                    fields[number] = value >> 1 ^ -(value & 1)
            elif kind == _STRUCT:
                fields[number], at = parse_struct(data, at, depth + 1)
            elif kind in (_TRUE, _FALSE):
                fields[number] = kind == _TRUE
            else:
                raise ValueError("a page header has a field of an unexpected type")
    except IndexError:
        raise ValueError("a page header is cut short") from None
    return fields, at + 1
