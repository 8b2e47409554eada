"""TFRecord files of `tf.Example`s, which protobuf parses without TensorFlow.

A record is its length in 8 bytes, a checksum of those, its content, and a checksum of that. Each
feature is a list of values. One that never has more than a value in a file gives plain values.
"""

import array
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shmloader.errors import SpecError
from shmloader.protocol.steps import SHARD_BYTES, Convert, Fault, InputRange
from shmloader.spec.formats import has_extension
from shmloader.text import quoted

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
from .shard import HEAD_BYTES
from .sniff import RECORD_HEADER, describe, masked_checksum, starts_with_record

MOST_FEATURES = 10_000
_CHECKSUM = struct.Struct("<I")
#: A shard has a cell for each feature of each row, so many rare features make it end early.
_MOST_CELLS = 16 << 20
#: For each kind of feature: its type in Arrow, and its code in `array`.
_KINDS = {
    "bytes_list": (pa.binary(), ""),
    "float_list": (pa.float32(), "f"),
    "int64_list": (pa.int64(), "q"),
}
_ADVICE = "read other records with Source(path, reader=...)"


def _recognise(name: str, content: Unpacked) -> Likeness | None:
    if "tfevents" in name:
        return None  # TensorBoard's logs are records too.
    is_own = has_extension(name, "tfrecord") or starts_with_record(content.peek(RECORD_HEADER.size))
    return Likeness() if is_own else None


def _parts(input_range: InputRange, request: Convert) -> Parts:
    """If a feature turns out to be a list after some rows were given, the file is read again."""
    lists = set(input_range.file.options.get("lists", ()))
    while True:
        with unpacked(input_range.file, request.storage) as content:
            given, is_outdated = set[str](), False
            for shard in _shards(content, masks=request.masks):
                found = {name for name, column in shard.columns.items() if column.has_several}
                is_outdated |= not given.isdisjoint(found - lists)
                lists |= found
                given |= shard.columns.keys()
                if not is_outdated:
                    yield shard.part(lists)
        if not is_outdated:
            return
        yield Part(starts_over=True)


def _shards(content: Unpacked, *, masks: bool) -> Iterator["_Shard"]:
    """Each has the records that start in about `SHARD_BYTES` of the file."""
    parse, checksum = _libraries()
    head = content.peek(HEAD_BYTES)
    if len(head) >= RECORD_HEADER.size and not starts_with_record(head):
        raise Corruption(describe(content.name, "", head, wanted="TFRecord").message)
    kinds: dict[str, str] = {}
    shard, shard_start, number = _Shard(kinds), 0, 0
    while True:
        start, number = content.position, number + 1
        is_large = start - shard_start >= SHARD_BYTES
        if is_large or shard.rows * len(shard.columns) >= _MOST_CELLS:
            yield shard
            shard, shard_start = _Shard(kinds), start
        try:
            if (record := _record(content, checksum)) is None:
                break
            shard.add(parse(record))
        except (Cut, _BadRecord) as error:
            why = "is cut short, as is the file" if isinstance(error, Cut) else error
            fault = Fault(f"has a record, number {number:,} at byte {start:,}, that {why}")
            shard.faults.append(shard.faults[0] if shard.faults else fault)
            if isinstance(error, Cut) or not masks:
                break
        if len(kinds) > MOST_FEATURES:
            raise Corruption(f"{content.name} has over the limit of {MOST_FEATURES:,} features")
    yield shard


class _BadRecord(Exception):
    """The records after it can still be found."""


def _record(content: Unpacked, checksum: Callable[[bytes], int]) -> bytes | None:
    """None at the end of the file."""
    start = content.position
    if not (header := content.read(RECORD_HEADER.size)):
        return None
    if len(header) < RECORD_HEADER.size:
        raise Cut
    size, expected = RECORD_HEADER.unpack(header)
    if masked_checksum(checksum(header[:8])) != expected:
        raise Corruption(
            f"{content.name} is corrupt: the length of the record at byte {start:,} fails its "
            "checksum, so no later record can be found"
        )
    if size > MOST_ROW_BYTES:
        raise Corruption(f"{content.name} has a record at byte {start:,} that {too_large(size)}")
    record, end = content.read(size), content.read(_CHECKSUM.size)
    if len(end) < _CHECKSUM.size:
        raise Cut
    if masked_checksum(checksum(record)) != _CHECKSUM.unpack(end)[0]:
        raise _BadRecord("fails its checksum")
    return record


class _Column:
    """A feature's values end to end, and how many each of the `rows` that have it holds."""

    def __init__(self, kind: str) -> None:
        self._type, code = _KINDS[kind]
        self.values: Any = array.array(code) if code else []
        self.rows, self.counts = array.array("q"), array.array("q")

    @property
    def has_several(self) -> bool:
        return max(self.counts) > 1

    def as_arrow(self, rows: int, *, is_list: bool) -> Any:
        counts, is_missing = np.zeros(rows, np.int64), np.ones(rows, bool)
        counts[self.rows], is_missing[self.rows] = self.counts, False
        is_bytes = isinstance(self.values, list)
        values = pa.array(self.values if is_bytes else np.asarray(self.values), self._type)
        offsets = np.append(0, np.cumsum(counts))
        if is_list:
            return pa.ListArray.from_arrays(offsets, values, mask=pa.array(is_missing))
        return values.take(pa.array(offsets[:-1], mask=counts == 0))


class _Shard:
    """`kinds` has the kind of each feature in the whole file so far."""

    def __init__(self, kinds: dict[str, str]) -> None:
        self._kinds, self.rows = kinds, 0
        self.columns: dict[str, _Column] = {}
        self.faults: list[Fault] = []

    def add(self, features: Any) -> None:
        found = []
        for name in features:
            feature = features[name]
            if kind := feature.WhichOneof("kind"):
                if self._kinds.get(name, kind) != kind:
                    raise _BadRecord(
                        f"has {quoted(name)} as {kind}, where earlier ones have {self._kinds[name]}"
                    )
                found.append((name, kind, getattr(feature, kind).value))
        for name, kind, values in found:
            if (column := self.columns.get(name)) is None:
                column = self.columns[name] = _Column(kind)
                self._kinds[name] = kind
            column.values.extend(values[:])
            column.rows.append(self.rows)
            column.counts.append(len(values))
        self.rows += 1

    def part(self, lists: set[str]) -> Part:
        """A map has no order, so the columns are sorted."""
        names = sorted(self.columns.keys() or self._kinds)
        if self.rows and not names:
            return Part(faults=[*self.faults, *[Fault("has records with no features")] * self.rows])
        columns = [
            self.columns[name].as_arrow(self.rows, is_list=name in lists)
            if self.columns
            else pa.nulls(self.rows)
            for name in names
        ]
        return Part(pa.table(columns, names), self.faults)


@functools.cache
def _libraries() -> tuple[Callable[[bytes], Any], Callable[[bytes], int]]:
    """What gives the features of a record, and what gives its CRC-32C."""
    try:
        import google_crc32c
        from google.protobuf.message import DecodeError
        from google.protobuf.unknown_fields import UnknownFieldSet
    except ImportError:
        raise SpecError(
            'TFRecord needs protobuf and google-crc32c; run pip install "shmloader[tfrecord]"'
        ) from None
    example_type = _example_type()

    def parse(record: bytes) -> Any:
        try:
            example = example_type.FromString(record)
        except DecodeError:
            raise _BadRecord(f"is no tf.Example; {_ADVICE}") from None
        if len(UnknownFieldSet(example)) or len(UnknownFieldSet(example.features)):
            raise _BadRecord(f"is no tf.Example, but maybe a SequenceExample; {_ADVICE}")
        return example.features.feature

    return parse, google_crc32c.value


def _example_type() -> Any:
    """The messages of TensorFlow's example.proto and feature.proto, in a pool of their own."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    many = field.LABEL_REPEATED
    feature = file.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    value_types = (field.TYPE_BYTES, field.TYPE_FLOAT, field.TYPE_INT64)
    for number, (kind, value_type) in enumerate(zip(_KINDS, value_types, strict=True), 1):
        values = field(name="value", number=1, label=many, type=value_type)
        file.message_type.add(name=kind, field=[values])
        feature.field.add(name=kind, number=number, type_name=f".{kind}", oneof_index=0)
    features = file.message_type.add(name="Features")
    entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    entry.field.add(name="key", number=1, type=field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(name="feature", number=1, label=many, type_name=".Features.FeatureEntry")
    example = file.message_type.add(name="Example")
    example.field.add(name="features", number=1, type_name=".Features")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


TFRECORD = Converter(_parts, _recognise)
