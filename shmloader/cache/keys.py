"""The keys of entries.

A key is a hash of all that decides an entry's content, and of nothing that is particular to one
host or user. What shmloader's own code decides is covered by the version of the step that makes the
entry. Prepared rows have no such version: their keys are a stored format, and never change.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from shmloader.protocol.batches import WindowRows
from shmloader.protocol.messages import encode
from shmloader.protocol.recipe import File, Recipe, RowRange
from shmloader.protocol.tables import Deletes

#: Raise a step's version whenever its output changes for any input, a fix in C included.
VERSIONS = {
    "footers": 5,
    "describe": 1,
    "resolve": 4,
    "count": 1,
    "keys": 1,
    "probe": 1,
    "convert": 5,
    "starts": 2,
    "block": 2,
    "permutation": 1,
}
KEY_BYTES = 16
#: A hold on a key keeps every entry whose key starts with so many of its bytes.
HELD_BYTES = 10
#: Fields that say how to reach data, and not what it is.
_MEANS = {"storage", "store"}


def key_of(*parts: Any) -> bytes:
    """`parts` are plain values."""
    return hashlib.blake2b(encode(parts), digest_size=KEY_BYTES).digest()


def step_keys(step: str, context: Any, items: Sequence[Any]) -> list[bytes]:
    """The keys of what this version of `step` makes of each item, given `context`."""
    prefix = key_of(step, VERSIONS[step], portable(context))
    return [key_of(prefix, portable(item)) for item in items]


def block_keys(
    recipe: Recipe, ranges: Sequence[RowRange], *, is_transient: bool = False
) -> list[bytes]:
    """Blocks that are deleted after use have keys of their own, so that no kept block goes too."""
    return step_keys("block", (recipe, is_transient), ranges)


def permutation_key(window: WindowRows) -> bytes:
    return step_keys("permutation", None, [replace(window, ranges=b"")])[0]


def digest_key(key: bytes) -> bytes:
    """Of the small entry that says what the entry `key` held when it was first made."""
    return key_of("witness", key)


def rows_key(input_range: bytes, inputs: bytes) -> bytes:
    """Of the prepared rows of an input range. `inputs` hashes what else was read, if any."""
    return key_of("rows", input_range, inputs) if inputs else input_range


def shard_key(input_range: bytes, number: int) -> bytes:
    """It starts as the key of its input range does, so that a hold on that one covers it."""
    return input_range[:HELD_BYTES] + number.to_bytes(KEY_BYTES - HELD_BYTES, "big")


def version_of(file: File) -> tuple[Any, ...]:
    """What tells this version of a file from all others, on any host."""
    version: tuple[Any, ...] = (file.path, file.size, _portable_stamp(file), file.first_row)
    if file.read_as is not None:
        version += (file.read_as.format, file.read_as.options)
    if file.renames:
        version += (file.renames,)
    if file.table_metadata is None:
        return version
    deletes = tuple(
        replace(each, stamp=_portable_stamp(each)) for each in file.table_metadata.deletes
    )
    return *version, replace(file.table_metadata, deletes=deletes)


def joined_stamp(parts: Sequence[File], content: str = "") -> str:
    """For a file of these parts, and of others in memory that have this `content`."""
    return key_of(list(map(version_of, parts)), content).hex()


def _portable_stamp(file: File | Deletes) -> str:
    """Without a local file's inode, or the Hub's commit, which any other file's change moves on."""
    has_more = file.path.startswith((b"/", b"hf://"))
    return file.stamp.partition("#")[0] if has_more else file.stamp


def portable(value: Any) -> Any:
    """A record, without its credentials, inodes and the store's own place."""
    if isinstance(value, File):
        return version_of(value), value.partition, value.subset
    if isinstance(value, RowRange):
        return replace(value, parts=portable(value.parts), file=portable(value.file))
    if isinstance(value, msgspec.Struct):
        fields = [name for name in value.__struct_fields__ if name not in _MEANS]
        return type(value).__name__, [portable(getattr(value, name)) for name in fields]
    return list(map(portable, value)) if isinstance(value, list | tuple) else value
