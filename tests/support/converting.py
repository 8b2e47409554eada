"""Writing JSON Lines and tar archives, and converting one file in this process."""

import io
import json
import os
import struct
import tarfile
from types import SimpleNamespace

import pyarrow as pa

from shmloader.cache.folder import address_of
from shmloader.cache.keys import shard_key
from shmloader.dataset.convert import input_ranges_of, with_keys
from shmloader.dataset.row_files import row_files
from shmloader.names import ROW
from shmloader.protocol.recipe import File, Recipe, RowRange, StoreSettings
from shmloader.protocol.requests import Listing, SchemaGroup
from shmloader.protocol.steps import Convert, Keys
from shmloader.workers.collate.resolve import schema_files
from shmloader.workers.formats.identify import read_footers
from shmloader.workers.reading.ranges import RangeReader
from shmloader.workers.schema.jsontypes import AS_JSON
from shmloader.workers.steps.convert import convert
from shmloader.workers.storage.handle import stamp_of


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def archive(members, **options):
    """`members` are pairs of a name, or a header, and the content."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", **options) as tar:
        for name, content in members:
            header = tarfile.TarInfo(name) if isinstance(name, str) else name
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return sink.getvalue()


def framed(*records):
    """As a TFRecord file."""
    from google_crc32c import value

    def checked(data):
        crc = value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(each))) + checked(each) for each in records)


def example(**features):
    """A `tf.Example` of lists of bytes or of natural numbers, in protobuf's wire format."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n % 128 + 128]) + varint(n >> 7)

    def field(number, data):
        return varint(number << 3 | 2) + varint(len(data)) + data

    def feature(values):
        if values and isinstance(values[0], bytes):
            return field(1, b"".join(field(1, each) for each in values))
        return field(3, field(1, b"".join(map(varint, values))))

    entries = (field(1, name.encode()) + field(2, feature(v)) for name, v in features.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def chosen(paths, format=None, named=()):
    statuses = map(os.stat, paths)
    files = [File(bytes(p), s.st_size, stamp_of(s)) for p, s in zip(paths, statuses, strict=True)]
    answers = read_footers(files, b"")
    format, places = row_files("it", format, Listing(files, list(named), {}), answers)
    files, answers = [files[n] for n in places], [answers[n] for n in places]
    stretches = format and input_ranges_of(format, Listing(files, [], {}), answers)
    return SimpleNamespace(format=format, stretches=stretches, files=files, answers=answers)


def shards(path, content, *, masks=False, threads=1, names=None):
    """Each shard as a file, and the answer for each stretch. `names` are the keys to read."""
    path.write_bytes(content)
    work, settings = chosen([path], named=[0]), StoreSettings(bytes(path.parent / "store"), None)
    keys = Keys() if names is None else Keys(tuple(names), reads_all=False)
    question = Convert(settings, b"", work.format, masks, threads, keys=keys)
    stretches = with_keys(question, work.stretches)
    answers = convert(question, stretches)
    files = [
        File(bytes(path), shard.size, shard.digest.hex(), entry=address_of(settings, name))
        for stretch, answer in zip(stretches, answers, strict=True)
        for shard in getattr(answer, "shards", ())
        for name in [shard_key(stretch.shards_key, shard.number)]
    ]
    return files, answers


def table_of(file, names=None):
    """A shard's columns, as `prepare` gets them."""
    (footer,) = read_footers([file], b"")
    member = schema_files(SchemaGroup(file, footer.digest, "", None, []), b"")
    paths = {".".join(p): p for p in member.types if (".".join(p) in names if names else not p[1:])}
    paths = {name: (*p, AS_JSON) if p in member.changed else p for name, p in paths.items()}
    paths[ROW] = (ROW,)  # Or a table with no columns would have no rows.
    reader = RangeReader(Recipe(()), list(paths.values()))
    tables = [
        pa.table({name: chunk.columns[path] for name, path in paths.items()})
        for group, rows in enumerate(footer.rows)
        for chunk in reader.chunks(RowRange(file, footer.digest, "", group, 0, 0, rows, rows))
    ]
    return pa.concat_tables(tables).drop_columns(ROW)


def converted(path, content, **options):
    """Each shard's table, and the answer for each stretch."""
    files, answers = shards(path, content, **options)
    return [table_of(file, options.get("names")) for file in files], answers


def rows_of(path, content, **options):
    return [row for table in converted(path, content, **options)[0] for row in table.to_pylist()]
