"""Writing small files, and reading them back whole through a client."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shmloader import Client, Column, Spec, SpecError


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_ipc(path, table, *, stream=False, rows=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    new = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return path


def spoil(path, group, column=0):
    """Overwrite a column chunk's first page header, and leave the footer as it is."""
    chunk = pq.read_metadata(path).row_group(group).column(column)
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
        file.write(b"\xff" * 16)


def write_with_bad_statistics(path, rows):
    """Sound pages of the id 0x41414141, under bounds so short that pyarrow aborts over them."""
    content = write(path, {"id": np.full(rows, 0x41414141, np.int32)}).read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer = content[start:-8].replace(b"\x04AAAA", b"\x02AA")
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    return path


def batches(source, batch_size=64, *, storage_options=None, **fields):
    spec = Spec(source, batch_size, **fields)
    with Client(spec, output="numpy", storage_options=storage_options) as client:
        found = list(client)
        assert len(found) == len(client)
    return found


def read(source, batch_size=64, **options):
    """Each output's values over one epoch, as a list."""
    values = {}
    for batch in batches(source, batch_size, **options):
        for name, array in batch.items():
            values.setdefault(name, []).extend(array.tolist())
    return values


def refusal(action):
    """The `SpecError` that `action` raises, as text that a rank can report; else empty."""
    try:
        action()
    except SpecError as error:
        return str(error)
    return ""


def comparable(array):
    """Python values in which NaN equals NaN, whatever the Arrow encoding."""

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return repr(float(value)) if isinstance(value, float | np.floating) else value

    return plain(array.to_pylist())


def assert_same_values(found, expected):
    """`found` is a list of Arrow arrays, which may have a plainer type than `expected`."""
    if not found:
        assert len(expected) == 0
        return
    joined = pa.chunked_array(found)
    joined.validate(full=True)
    if pa.types.is_struct(expected.type) and not any(f.type.num_fields for f in expected.type):
        expected = expected.cast(pa.struct([f.with_nullable(True) for f in expected.type]))
    if not joined.equals(expected):
        if isinstance(expected.type, pa.BaseExtensionType) and joined.type != expected.type:
            expected = pa.chunked_array([chunk.storage for chunk in expected.chunks])
        assert comparable(joined) == comparable(expected)


def assert_dense_values(found, expected, fill):
    def filled(value, shape):
        if value is None:
            return np.full(shape, fill, found.dtype).tolist()
        return [filled(item, shape[1:]) for item in value] if shape else value

    rows = [filled(row, found.shape[1:]) for row in expected.to_pylist()]
    np.testing.assert_array_equal(found, np.array(rows, found.dtype), strict=True)


def assert_reads_as(source, table, batch_size=500):
    """The source gives the table's values, both as it arrives by default and kept as Arrow."""
    default = batches(source, batch_size, fill=1)
    if not table.num_rows:
        assert default == []
        return
    names = list(default[0])
    assert len(names) == table.num_columns
    kept = batches(source, batch_size, columns={name: Column(name, host=True) for name in names})
    for name, given, expected in zip(names, table.column_names, table.columns, strict=True):
        assert name == given or table.column_names.count(given) > 1
        assert_same_values([batch[name] for batch in kept], expected)
        parts = [batch[name] for batch in default]
        if isinstance(parts[0], np.ndarray):
            assert_dense_values(np.concatenate(parts), expected, 1)
        else:
            assert_same_values(parts, expected)
