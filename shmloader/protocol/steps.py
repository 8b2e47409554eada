"""The request by which JSON Lines, tar archives and loose files become Arrow files in a store."""

import enum
import os
from collections.abc import Iterable

from shmloader.spec.media import NOUNS_BY_EXTENSION
from shmloader.text import shown

from .batches import Code
from .messages import Message, Record
from .recipe import File, StoreSettings

#: A shard holds the rows that start in so many bytes of a file. This is part of the stored order.
SHARD_BYTES = 8 << 20
#: The option that marks a shard of loose files as one that refers to them; see `formats/loose.py`.
REFERENCES = "references"


def is_media(name: str) -> bool:
    return name.rpartition(".")[2].lower() in NOUNS_BY_EXTENSION


def are_halves(one: Iterable[str], other: Iterable[str]) -> bool:
    """Whether two sets of extensions have no kind of content in common."""
    kinds = {NOUNS_BY_EXTENSION.get(each, each) for each in one}
    return kinds.isdisjoint(NOUNS_BY_EXTENSION.get(each, each) for each in other)


class Likelihood(enum.IntEnum):
    """That a file in a converted format holds a source's rows, and is no sidecar."""

    #: One object, under a name such as `dataset_info.json`, or under any other.
    DESCRIPTION = 0
    OBJECT = 1
    #: Rows under a name such as `metadata.jsonl`, which are read only if there are no others.
    LISTING = 2
    #: One object, under a shard's name.
    LONE_ROW = 3
    ROWS = 4


class Keys(Record, frozen=True):
    """The keys of JSON that are kept: those with these dotted `names`, or all."""

    names: tuple[str, ...] = ()
    reads_all: bool = True


class Convert(Message, frozen=True):
    """Each item is an `InputRange`; its response is `Converted` or `Corrupt`.

    A worker may use `threads` for one range, when there are too few ranges for the pool. Shards
    that are scratch stay on this host, and may be missing unless the request `needs_shards`.
    `code` is the source's `reader`, and `code_key` names its rows; see `PrepareRows` for the rest.
    """

    store: StoreSettings
    storage: bytes
    format: str
    masks: bool
    threads: int
    waits: bool = False
    keys: Keys = Keys()
    is_scratch: bool = False
    needs_shards: bool = False
    code: Code | None = None
    code_name: str = ""
    code_key: str = ""
    is_traced: bool = False
    #: Whether loose files stay where they are, and their "bytes" only say where that is.
    by_reference: bool = False


class LooseFile(Record, frozen=True):
    file: File
    path: str
    label: int | None


class InputRange(Record, frozen=True):
    """What is converted from start to end in one go: a file, a part of one, or some `loose` files.

    Without `start` it is the whole file; with it, one shard. For loose ones, `file` is the root.
    With `span` it is the lines that start between two bytes of the decompressed text.
    `key` is that of its `Converted`, and its shards' keys are made from `shards_key`.
    """

    file: File
    start: int | None = None
    loose: tuple[LooseFile, ...] = ()
    key: bytes = b""
    shards_key: bytes = b""
    span: tuple[int, int] | None = None

    @property
    def first_byte(self) -> int:
        return self.span[0] if self.span else self.start or 0


class Fault(Record, frozen=True):
    """What is wrong with a row, as the rest of a sentence that starts with its file's name.

    `line` counts from 1 in its input range, or is 0.
    """

    text: str
    line: int = 0

    def message(self, file: File, lines_before: int) -> str:
        place = f", line {lines_before + self.line}," if self.line else ""
        return f"{shown(os.fsdecode(file.path))}{place} {self.text}"


class SampleGroup(Record, frozen=True):
    """The samples of one tar archive that have the same extensions."""

    extensions: tuple[str, ...]
    count: int
    first_key: str
    last_key: str


class ConvertedShard(Record, frozen=True):
    """`digest` is a hash of its rows, and `footer` its encoded `Footer`. `number` ends its key."""

    size: int
    digest: bytes
    footer: bytes
    number: int
    #: Whether some row of JSON lacks a value that others have.
    has_gaps: bool = False


class Converted(Message, frozen=True):
    """What an input range gave. `fault` is the first of so many `faults` that were masked.

    It is itself an entry, which is written after the shards.
    """

    shards: list[ConvertedShard]
    lines: int
    faults: int
    fault: Fault | None
    samples: tuple[SampleGroup, ...] = ()

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


class ShareNotes(Message, frozen=True):
    """Each item is a `Note`; its response is what the store then has under its key, or None."""

    store: StoreSettings


class Note(Record, frozen=True):
    """A few bytes, which are stored unless the key has an entry. None only looks."""

    key: bytes
    content: bytes | None
