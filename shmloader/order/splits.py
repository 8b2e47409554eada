"""The hashes that decide which part of a split a row is in. They are stored formats.

A hash has 64 bits, of which the top 53 are read as a number from 0 up to 1.
"""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .indices import Integers, Purpose, Words, derive, key_of, mix

_FRACTION_BITS = 53
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,18}")


def word_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def value_word(value: int | str | bytes | None) -> int:
    """A value as 64 bits. Text that spells an integer is that integer."""
    if value is None:
        return word_of(b"\0null")
    if isinstance(value, str):
        value = value.encode(errors="replace")
    if isinstance(value, int) or _INTEGER.fullmatch(value):
        return int(value) % 2**64
    return word_of(value)


def file_word(partition: Sequence[tuple[str, object]], name: bytes) -> int:
    folders = (key if value is None else f"{key}={value}" for key, value in partition)
    return word_of(b"/".join([*(text.encode(errors="surrogatepass") for text in folders), name]))


def place_hashes(seed: int, file: int, numbers: Integers) -> Words:
    """Of rows by their numbers in the file that has this `file_word`."""
    return derive(key_of(Purpose.SUBSET_PLACES, seed, file), numbers)


def value_hashes(seed: int, words: Words) -> Words:
    """Of values, each given as 64 bits."""
    return derive(key_of(Purpose.SUBSET_VALUES, seed), mix(words))


def within(hashes: Words, start: float, stop: float) -> NDArray[np.bool_]:
    fractions = (hashes >> (64 - _FRACTION_BITS)).astype(np.float64) / 2**_FRACTION_BITS
    return np.asarray((start <= fractions) & (fractions < stop))


def row_checksum(numbers: np.ndarray[Any, Any]) -> int:
    """A sum of hashed row numbers, by which a state knows which rows passed a filter."""
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xD6E8FEB86659FD93)
    return int((mixed ^ (mixed >> np.uint64(29))).sum(dtype=np.uint64))
