"""A stand-in for the JSON API of Google Cloud Storage, with one object."""

import datetime
import gzip
import json
import subprocess
import sys

import pytest

from shmloader import Client, DataError, Spec
from support.data import ids, table
from support.errors import raises_code
from support.reading import read
from support.serving import parquet, send_file, serving

SPEC = Spec("gs://b/a.parquet", 50)


@pytest.fixture
def gcs():
    content = parquet(table(0, 100), row_group_size=10)

    def answer(request):
        is_old = "generation=" in request.path and f"generation={gcs.version}" not in request.path
        if request.headers["Authorization"] != "Bearer dummy-token":
            return 401, {}, b"{}"
        if "/o/a.parquet" not in request.path or is_old:
            return (200, {}, b"{}") if "/o?" in request.path else (404, {}, b"{}")
        if "alt=media" in request.path:
            return send_file(request, content)
        details = {"bucket": "b", "name": "a.parquet", "size": str(len(content))}
        details |= {"generation": str(gcs.version), "etag": f"E{len(gcs.requests)}"}
        return 200, {}, json.dumps({**details, "timeCreated": "2024-01-01T00:00:00Z"}).encode()

    with serving(answer) as gcs:
        gcs.version = 1
        gcs.options = {
            "access_token": "dummy-token",
            "credential_token_expiration": datetime.datetime(2100, 1, 1),
            "scheme": "http",
            "endpoint_override": gcs.url.removeprefix("http://"),
        }
        yield gcs


def test_only_ranges_are_fetched_and_only_a_new_generation_is_a_change(gcs):
    with Client(SPEC, output="numpy", storage_options=gcs.options) as client:
        for _ in range(2):
            assert ids(client) == list(range(100))
    assert {bool(span) for _, path, span in gcs.requests if "alt=media" in path} == {True}
    with Client(SPEC, output="numpy", storage_options=gcs.options) as client:
        gcs.version = 2
        with raises_code("file_changed"):
            for _ in range(20):
                ids(client)


def test_a_lasting_outage_is_a_data_error_and_no_hung_worker(gcs):
    gcs.fault = lambda request: 503
    with pytest.raises(DataError, match=r"cannot be read after .*UNAVAILABLE"):
        Client(SPEC, output="numpy", storage_options=gcs.options, timeout=2)


def test_rows_that_were_uploaded_gzipped_are_read_in_ranges_and_other_files_are_refused(gcs):
    packed = gzip.compress(b"".join(b'{"id": %d}\n' % n for n in range(100)))

    def answer(request):
        if "alt=media" in request.path:
            if "gzip" not in request.headers.get("Accept-Encoding", ""):
                return 200, {}, gzip.decompress(packed)
            return send_file(request, packed, **{"Content-Encoding": "gzip"})
        if "/o/a." not in request.path:
            return (200, {}, b"{}") if "/o?" in request.path else 404
        details = {"bucket": "b", "name": request.path.partition("?")[0].rpartition("/")[2]}
        details |= {"size": str(len(packed)), "generation": "1", "contentEncoding": "gzip"}
        return 200, {}, json.dumps({**details, "timeCreated": "2024-01-01T00:00:00Z"}).encode()

    gcs.fault = answer
    assert read("gs://b/a.jsonl", storage_options=gcs.options)["id"] == list(range(100))
    with pytest.raises(DataError, match="Content-Encoding: gzip"):
        read("gs://b/a.parquet", storage_options=gcs.options)
    # Without the `remote` extra, pyarrow reads.
    program = f"""
import datetime, sys
sys.modules["aiohttp"] = None
from shmloader.workers.storage.clouds import Gcs
service = Gcs("gs://b", {gcs.options!r}, 10)
service.open(service.info("gs://b/a.jsonl"))
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "DataError: gs://b/a.jsonl has Content-Encoding: gzip" in ended.stderr
