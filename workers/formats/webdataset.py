"""WebDataset: a tar archive in which neighbours with one name, up to its first dot, are a sample.

Members are only ever read as bytes. Their names are values, and never paths.
"""

import functools
import itertools
import re
import tarfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.protocol.steps import (
    SHARD_BYTES,
    Convert,
    Fault,
    InputRange,
    SampleGroup,
    are_halves,
)
from shmloader.text import printable, quoted

from ..storage.handle import Corruption
from .converter import (
    MOST_ROW_BYTES,
    Converter,
    Cut,
    Likeness,
    Part,
    Parts,
    Unpacked,
    too_large,
    unpacked,
)
from .sniff import PACKED_SUFFIX, describe

KEY = "__key__"
_MOST_HEADER_BYTES = 1 << 20
_MOST_EXTENSIONS = 1000
_MOST_GROUPS = 1000

_NAME = re.compile(rf".*\.(tar({PACKED_SUFFIX})?|tgz|tbz2?|txz|tzst)", re.IGNORECASE)
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_NO_SAMPLE = re.compile(r"(\./)?__[^/]*__(/|$)|(\./)?__MACOSX/")
_INTEGER = re.compile(rb"\s*[-+]?[0-9]{1,18}\s*")
_TYPES = {"cls": pa.int64(), "txt": pa.string(), "json": pa.string()}
_END = bytes(tarfile.BLOCKSIZE)


class _BadHeader(Exception):
    pass


class _Headers:
    """The file that `tarfile` reads one member's headers from.

    Given the archive itself, it would take a cut or damaged header for the end, and would read a
    long name of any size. Pythons differ in how they parse headers, but all read through here.
    """

    def __init__(self, content: Unpacked) -> None:
        self._content, self._limit = content, content.position + _MOST_HEADER_BYTES
        self.tell, self.seek = content.tell, content.seek
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._limit - self._content.position:
            raise _BadHeader
        self.last_read = self._content.read(size)
        if len(self.last_read) < size:
            raise Cut
        return self.last_read


@dataclass
class _Sample:
    key: str
    start: int
    values: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    is_bad: bool = False


class _Keys:
    """The keys of a whole archive, to find a sample whose members lie apart at any distance.

    Each takes its own bytes and 16 more, which is a twentieth of a member's header or so.
    """

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, ...], int] = {}
        self._keys: list[Any] = []
        #: For each sample: the number of its set of extensions, and a hash of its key's last part.
        self._sets, self._hashes = array("i"), array("q")

    def add(self, samples: list[_Sample]) -> Any:
        """Gives their keys as a column."""
        for sample in samples:
            extensions = tuple(sorted(sample.values))
            self._sets.append(self._numbers.setdefault(extensions, len(self._numbers)))
            self._hashes.append(hash(sample.key.rpartition("/")[2]))
        self._keys.append(pa.array([sample.key for sample in samples], pa.string()))
        return self._keys[-1]

    def checked_groups(self, archive: str) -> tuple[SampleGroup, ...]:
        keys, extensions = pa.chunked_array(self._keys), list(self._numbers)
        sets, hashes = np.asarray(self._sets), np.asarray(self._hashes)
        _, firsts, counts = np.unique(sets, return_index=True, return_counts=True)
        lasts = len(sets) - 1 - np.unique(sets[::-1], return_index=True)[1]
        order = np.argsort(hashes, kind="stable")
        before, after = order[:-1], order[1:]
        # A key that comes again with the same extensions is another sample, as in joined archives.
        differ = (hashes[before] == hashes[after]) & (sets[before] != sets[after])
        before, after = before[differ], after[differ]
        codes = sets[before].astype(np.int64) << 32 | sets[after]
        _, places, repeats = np.unique(codes, return_index=True, return_counts=True)
        for early, late, count in zip(before[places], after[places], repeats, strict=True):
            key, other_key = keys[early].as_py(), keys[late].as_py()
            own, others = extensions[sets[early]], extensions[sets[late]]
            if key == other_key:
                # `tar --update` appends a changed member, without the rest of its sample.
                is_appended = set(others) < set(own) and count == counts[sets[late]]
                is_apart = is_appended or set(own).isdisjoint(others)
            else:
                is_apart = count > 1 and are_halves(own, others)
            if is_apart:
                raise Corruption(
                    f"{archive} has {quoted(f'{key}.{own[0]}')} and "
                    f"{quoted(f'{other_key}.{others[0]}')} apart from each other; write it again "
                    "with each sample's members in one folder and in order, as with "
                    "`tar --sort=name`"
                )
        groups = (
            SampleGroup(each, int(count), keys[first].as_py(), keys[last].as_py())
            for each, count, first, last in zip(extensions, counts, firsts, lasts, strict=True)
        )
        return tuple(itertools.islice(groups, _MOST_GROUPS))


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    is_tar = _NAME.fullmatch(name) or content.peek(262).endswith(b"ustar", 257)
    return Likeness() if is_tar else None


def _members(content: Unpacked) -> Iterator[tarfile.TarInfo]:
    """Each is given when `content` is at its first byte."""
    while True:
        start, headers = content.position, _Headers(content)
        archive = tarfile.TarFile(fileobj=headers, encoding="utf-8")  # type: ignore[arg-type]
        is_end = content.position == start + len(_END) and headers.last_read == _END
        if is_end:
            if not _skip_to_joined_archive(content):
                return
        elif content.position > archive.offset or (member := archive.next()) is None:
            raise _BadHeader
        else:
            if member.size < 0:
                raise _BadHeader
            yield member
            content.seek(archive.offset)


def _skip_to_joined_archive(content: Unpacked) -> bool:
    """After a block of zeros: whether another archive follows, as `cat a.tar b.tar` gives."""
    start = content.position
    while data := content.read(tarfile.RECORDSIZE):
        if rest := data.lstrip(b"\0"):
            content.put_back(rest)
            # An archive ends with two such blocks or more, so a lone one is a wiped header.
            if content.position == start or content.position % tarfile.BLOCKSIZE:
                raise _BadHeader
            return True
    return False


def _samples(content: Unpacked) -> Iterator[_Sample | Part]:
    sample, name = _Sample("", 0, is_bad=True), ""
    try:
        for member in _members(content):
            name = member.name.encode(errors="replace").decode()
            if member.isdir() or _NO_SAMPLE.match(name) or not (named := _MEMBER.fullmatch(name)):
                continue
            if named[1] != sample.key:
                yield sample
                sample = _Sample(named[1], member.offset)
            if not sample.is_bad and (text := _add(sample, named[2].lower(), member, content)):
                sample.is_bad = True
                yield Part(faults=[Fault(f"has a member, {quoted(name)}, that {text}")])
    except (Cut, _BadHeader, tarfile.TarError, ValueError, RecursionError) as error:
        fault = "is cut short" if isinstance(error, Cut) else "is damaged"
        place = f"in or after its member {quoted(name)}" if name else "at its start, or is no tar"
        # The open sample may have had more members, so it goes too.
        yield Part(faults=[Fault(f"{fault} {place}")])
    else:
        yield sample


def _add(sample: _Sample, extension: str, member: tarfile.TarInfo, content: Unpacked) -> str:
    """Gives what is wrong with the member, if anything."""
    if not member.isfile():
        return "is a link or a device (write the archive with --dereference --hard-dereference)"
    sample.size += member.size
    if member.size > MOST_ROW_BYTES:
        return too_large(member.size)
    if sample.size > MOST_ROW_BYTES:
        return f"with the rest of its sample {too_large(sample.size)}"
    if extension in sample.values or extension == KEY:
        return "comes twice in its sample"
    if len(sample.values) >= _MOST_EXTENSIONS:
        return f"is over the limit of {_MOST_EXTENSIONS} for a sample"
    if member.issparse():
        return "is sparse (write the archive without --sparse)"
    value: Any = content.read(member.size)
    if len(value) < member.size:
        raise Cut
    if (kind := _type_of(extension)) == pa.int64():
        if not _INTEGER.fullmatch(value):
            return f"is no integer ({printable(repr(value[:20])[1:])})"
        value = int(value)
    elif kind == pa.string():
        try:
            value = value.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            return f"is not UTF-8 (at byte {error.start + 1})"
    sample.values[extension] = value
    return ""


def _type_of(extension: str) -> Any:
    return _TYPES.get(extension.rpartition(".")[2], pa.binary())


def _parts(input_range: InputRange, request: Convert) -> Parts:
    with unpacked(input_range.file, request.storage) as content:
        head = content.peek(tarfile.BLOCKSIZE)
        if head.startswith((b"version https://git-lfs", b"<!", b"<html", b"<?xml", b"PAR1")):
            raise Corruption(describe(content.name, "", head, wanted="a tar archive").message)
        samples, extensions, keys = list[_Sample](), set[str](), _Keys()
        for sample in _samples(content):
            if isinstance(sample, Part):
                yield sample
            elif not sample.is_bad:
                if samples and sample.start // SHARD_BYTES != samples[0].start // SHARD_BYTES:
                    yield functools.partial(_part, samples, keys.add(samples))
                    samples = []
                samples.append(sample)
                extensions.update(sample.values)
                if len(extensions) > _MOST_EXTENSIONS:
                    raise Corruption(
                        f"{content.name} has over {_MOST_EXTENSIONS} different extensions, at "
                        f"{quoted(sample.key)}; a sample's name ends at its first dot"
                    )
        if samples:
            yield functools.partial(_part, samples, keys.add(samples))
            yield Part(samples=keys.checked_groups(content.name))


def _part(samples: list[_Sample], keys: Any) -> Part:
    columns = {KEY: keys}
    for extension in dict.fromkeys(each for sample in samples for each in sample.values):
        values = [sample.values.get(extension) for sample in samples]
        columns[extension] = pa.array(values, _type_of(extension))
    return Part(pa.Table.from_pydict(columns))


WEBDATASET = Converter(_parts, _recognise)
