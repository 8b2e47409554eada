"""Checks of single arguments. Each returns the plain value or raises `SpecError`."""

import math
import numbers
import operator
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from shmloader.errors import SpecError

MAX_INTEGER = 2**63 - 1

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def integer(name: str, value: Any, least: int, most: int = MAX_INTEGER) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise SpecError(f"{name} must be an integer of at least {least}, not {value!r}")
    if number > most:
        raise SpecError(f"{name} must be at most {most}, not {value!r}")
    return number


def number(name: str, value: Any) -> bool | int | float:
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return integer(name, value, -(2**63), 2**64 - 1)
    if isinstance(value, numbers.Real):
        return float(value)
    raise SpecError(f"{name} must be a number, such as 0, not {value!r}")


def seconds(name: str, value: Any) -> float:
    amount = number(name, value)
    if isinstance(amount, bool) or not 0 < amount < math.inf:
        raise SpecError(f"{name} must be a positive, finite number of seconds, not {value!r}")
    return float(amount)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise SpecError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
    return value


def column_name(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise SpecError(f"{what} must be a column name, not {value!r}")
    return str(value)


def size(name: str, value: Any) -> int:
    """Bytes, from an integer or from text such as "512MiB" (powers of 1024) or "2GB" (of 1000)."""
    if not isinstance(value, str):
        return integer(f'{name} (bytes, or text such as "512MiB")', value, 1)
    match = _SIZE.fullmatch(value)
    if match:
        amount, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        total = int(Fraction(amount) * (1024 if binary else 1000) ** power)
        if 1 <= total <= MAX_INTEGER:
            return total
    raise SpecError(f'{name} must be a positive size such as "512MiB" or "2GB", not {value!r}')
