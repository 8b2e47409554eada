"""A small job for each extra that users install. Run as `extras.py NAME` in an empty folder."""

import functools
import gzip
import http.server
import importlib
import io
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shmloader

ROWS = pa.table({"id": [3, 1, 2]})


def first_batch(source, **fields):
    with shmloader.Client(shmloader.Spec(source, 3, **fields), workers=1, store="store") as client:
        return next(iter(client))


def check_rows(source):
    assert first_batch(source)["id"].tolist() == ROWS["id"].to_pylist()


def check_gzip():
    importlib.import_module("zlib_ng.zlib_ng")  # The rows would come without it too.
    lines = "".join(f'{{"id": {number}}}\n' for number in ROWS["id"].to_pylist())
    Path("rows.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    check_rows("rows.jsonl.gz")


def check_image():
    import PIL.Image

    PIL.Image.new("RGB", (40, 30), (9, 8, 7)).save(content := io.BytesIO(), "PNG")
    pq.write_table(pa.table({"png": [content.getvalue()]}), "images.parquet")
    batch = first_batch("images.parquet", columns={"x": shmloader.Image("png", 2)})
    assert batch["x"].reshape(-1, 3).tolist() == [[9, 8, 7]] * 4


def check_audio():
    import soundfile

    soundfile.write("clip.flac", [0.5] * 8000, 8000)
    pq.write_table(pa.table({"path": ["clip.flac"]}), "clips.parquet")
    batch = first_batch("clips.parquet", columns={"x": shmloader.Audio("path", 16_000, 20_000)})
    assert batch["x_length"].tolist() == [16_000]


def check_video():
    import av

    with av.open("clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", 25)
        file.mux(stream.encode(av.VideoFrame(64, 48, "yuv420p")) + stream.encode())
    pq.write_table(pa.table({"path": ["clip.mp4"]}), "clips.parquet")
    batch = first_batch("clips.parquet", columns={"x": shmloader.Video("path", 2, 8)})
    assert batch["x_length"].tolist() == [1]


def check_remote():
    pq.write_table(ROWS, "rows.parquet")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=".")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    check_rows(f"http://127.0.0.1:{server.server_port}/rows.parquet")
    for name in ("google.auth.transport.requests", "huggingface_hub"):
        importlib.import_module(name)


def check_delta():
    from deltalake import write_deltalake

    write_deltalake("table", pa.table({"id": [0]}))
    write_deltalake("table", ROWS, mode="overwrite")
    check_rows("table")


def check_iceberg():
    from pyiceberg.catalog.noop import NoopCatalog
    from pyiceberg.io import load_file_io
    from pyiceberg.partitioning import PartitionSpec
    from pyiceberg.schema import Schema
    from pyiceberg.table import CommitTableResponse, Table
    from pyiceberg.table.metadata import new_table_metadata
    from pyiceberg.table.sorting import SortOrder
    from pyiceberg.table.update import update_table_metadata
    from pyiceberg.types import LongType, NestedField

    folder = Path("table").absolute()
    file = folder / "metadata" / "v1.metadata.json"

    class OneFile(NoopCatalog):
        """Each real catalog needs a package that the extra does not bring."""

        def commit_table(self, table, requirements, updates):
            metadata = update_table_metadata(table.metadata, updates)
            file.write_text(metadata.model_dump_json())
            return CommitTableResponse(metadata=metadata, metadata_location=str(file))

    schema = Schema(NestedField(1, "id", LongType()))
    empty = new_table_metadata(schema, PartitionSpec(), SortOrder(order_id=0), folder.as_uri())
    Table(("n", "t"), empty, str(file), load_file_io(), OneFile("c")).append(ROWS)
    check_rows("table")


def check_tfrecord():
    path = Path(__file__).parents[1] / "tests/support/by_tensorflow.tfrecord"
    assert first_batch(path, columns=["name"])["name"].to_pylist() == [b"\xff\0", b"", None]


def check_ray():
    """No cluster is started here; the tests do that."""
    for name in ("ray", "shmloader.cli.prepare"):
        importlib.import_module(name)
    command = [sys.executable, "-m", "shmloader", "prepare", "--help"]
    assert "--ray" in subprocess.check_output(command, text=True)


if __name__ == "__main__":
    assert "site-packages" in shmloader.__file__
    globals()[f"check_{sys.argv[1]}"]()
    print(f"The {sys.argv[1]} extra works.")
