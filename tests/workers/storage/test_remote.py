"""S3 (moto) and HTTP on loopback, with injected faults."""

import contextlib
import http.client
import logging
import os
import sys
import termios
import threading
import traceback
import uuid
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest

from shmloader import Client, DataError, Spec, SpecError
from shmloader.client import connection as questions
from support.data import ids, table
from support.reading import read, write, write_ipc
from support.serving import KEY, SECRET, parquet, serving, serving_files


@pytest.fixture(scope="module")
def moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()
    server.stop()


@pytest.fixture
def s3(moto):
    """A proxy before moto, with a new bucket."""

    def call(method, path, body=None, headers=None):
        signed = f"AWS4-HMAC-SHA256 Credential={KEY}/20240101/us-east-1/s3/aws4_request"
        with contextlib.closing(http.client.HTTPConnection(*moto)) as connection:
            connection.request(method, path, body, headers or {"Authorization": signed})
            response = connection.getresponse()
            return response.status, dict(response.getheaders()), response.read()

    def put(name, content):
        assert call("PUT", f"/{bucket}/{name}", content)[0] == 200

    bucket = f"bucket-{uuid.uuid4().hex}"
    assert call("PUT", f"/{bucket}")[0] == 200
    with serving(lambda r: call(r.command, r.path, headers=dict(r.headers))) as proxy:
        proxy.put, proxy.root = put, f"s3://{bucket}"
        proxy.delete = lambda name: call("DELETE", f"/{bucket}/{name}")
        proxy.options = {
            "endpoint_override": proxy.url,
            "region": "us-east-1",
            "access_key": KEY,
            "secret_key": SECRET,
        }
        yield proxy


@pytest.fixture
def web():
    with serving_files({"/a.parquet": parquet(table(0, 100))}) as server:
        yield server


def test_s3_folders_globs_and_files_read_like_local_ones(s3, tmp_path):
    s3.put("data/day=2/a.feather", write_ipc(tmp_path / "a", table(0, 5)).read_bytes())
    s3.put("data/day=10/b.arrow", write_ipc(tmp_path / "b", table(5, 8)).read_bytes())
    s3.put("data/day=10/c", write_ipc(tmp_path / "c", table(8, 9), stream=True).read_bytes())
    s3.put("data/_SUCCESS", b"")
    options = {"columns": ["id", "day"], "storage_options": s3.options}
    assert read(f"{s3.root}/data", **options) == {"id": list(range(9)), "day": [2] * 5 + [10] * 4}
    assert read(f"{s3.root}/data/*/*.arrow", **options) == {"id": [5, 6, 7], "day": [10] * 3}
    assert read(f"{s3.root}/data/day=10/c", **options) == {"id": [8], "day": [10]}
    with pytest.raises(SpecError, match="does not exist"):
        read(f"{s3.root}/nothing", **options)


def test_a_page_that_is_passed_over_shifts_no_batch_before_the_error(tmp_path):
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 1000}
    path = write(tmp_path / "a", {"id": np.arange(200_000)}, data_page_version="1.0", **options)
    # The first page is of a kind that pyarrow does not know.
    content = path.read_bytes().replace(b"PAR1\x15\x00", b"PAR1\x15\x08", 1)
    with serving_files({"/a.parquet": content}) as server:
        fields = {"columns": ["id", "_row"], "shuffle": True, "shuffle_window": "64KiB"}
        spec = Spec(f"{server.url}/a.parquet", 100, **fields)
        with pytest.raises(DataError, match=r"a\.parquet"), Client(spec, output="numpy") as client:
            for batch in client:
                assert batch["id"].tolist() == batch["_row"].tolist()


def test_a_range_in_braces_is_expanded(s3):
    for number in range(2):
        s3.put(f"part-0{number}.parquet", parquet(table(number, number + 1)))
    options = {"columns": ["id"], "storage_options": s3.options}
    assert read(f"{s3.root}/part-{{00..01}}.parquet", **options) == {"id": [0, 1]}


@pytest.mark.parametrize(
    ("marker", "kind"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_a_remote_table_with_deleted_rows_is_refused_by_name(s3, marker, kind):
    s3.put("table/data/day=1/a.parquet", parquet(table(0, 1)))
    s3.put(f"table/{marker}", b"{}")
    for source in ("table", "table/data/day=1"):
        with pytest.raises(DataError, match=kind):
            read(f"{s3.root}/{source}", storage_options=s3.options)


def test_s3_takes_fsspec_names_or_the_trainers_environment(s3, monkeypatch):
    s3.put("a.parquet", parquet(table(0, 2)))
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    options = {"key": KEY, "secret": SECRET, "client_kwargs": {"endpoint_url": s3.url}}
    assert read(s3.root, storage_options=options)["id"] == [0, 1]
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert read(s3.root)["id"] == [0, 1]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_only_the_ranges_of_wanted_columns_are_fetched(s3, tmp_path, kind):
    noise = [np.random.default_rng(i).bytes(10_000) for i in range(400)]
    rows = pa.table({"id": range(400), "noise": noise})
    path = tmp_path / kind
    if kind == "parquet":
        write(path, rows, row_group_size=100, write_statistics=False)
    else:
        write_ipc(path, rows, rows=100)
    s3.put(kind, path.read_bytes())
    assert read(s3.root, columns=["id"], storage_options=s3.options) == {"id": list(range(400))}
    assert 0 < sum(last + 1 - first for first, last in s3.ranges()) < path.stat().st_size / 5


@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "cut"])
def test_passing_faults_of_s3_are_retried(s3, fault):
    s3.put("a.parquet", parquet(table(0, 100)))
    s3.fail_each_request_once(fault)
    assert read(f"{s3.root}/a.parquet", storage_options=s3.options)["id"] == list(range(100))


def test_a_glob_lists_no_folder_that_it_cannot_match(s3):
    for name in ("day=1/a.parquet", "day=2/a.parquet", "other/deep/a.parquet"):
        s3.put(f"data/{name}", parquet(table(0, 2)))
    assert read(f"{s3.root}/data/day=*/*.parquet", storage_options=s3.options)["id"] == [0, 1] * 2
    listings = [unquote(path) for _, path, _ in s3.requests if "list-type" in path]
    assert any("prefix=data/day=2/" in path for path in listings)
    assert all("delimiter=/" in path and "other" not in path for path in listings)


def test_a_request_that_times_out_is_retried(web):
    stalled, retried = [], threading.Event()

    def stall_the_first_range(request):
        if request.headers.get("Range"):
            stalled.append(request.path)
            if len(stalled) == 1:
                retried.wait(60)
                return "drop"
            retried.set()

    web.fault = stall_the_first_range
    assert read(f"{web.url}/a.parquet", storage_options={"timeout": 1})["id"] == list(range(100))
    assert retried.is_set()


def test_a_lasting_fault_is_raised_even_with_masking_and_shows_no_credentials(s3, caplog, capfd):
    s3.put("a.parquet", parquet(table(0, 100)))
    s3.fault = lambda request: 503 if request.headers.get("Range") else None
    with pytest.raises(DataError, match=r"a\.parquet cannot be read after \d+ attempts") as caught:
        Client(Spec(s3.root, 5, on_error="mask"), timeout=2, storage_options=s3.options)
    said = "".join([*traceback.format_exception(caught.value), caplog.text, *capfd.readouterr()])
    assert KEY not in said
    assert SECRET not in said


def test_a_refusal_is_not_retried(web):
    web.fault = lambda request: 403
    with pytest.raises(DataError, match=r"a\.parquet cannot be read \(.*403"):
        read(f"{web.url}/a.parquet")
    assert len(web.requests) <= 2


def test_credentials_are_in_no_state_statistic_or_repr(s3):
    s3.put("a.parquet", parquet(table(0, 10)))
    with Client(Spec(s3.root, 5), output="numpy", storage_options=s3.options) as client:
        assert ids(client) == list(range(10))
        assert SECRET not in repr((client, client.state_dict(), client.stats()))


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_object_that_changes_after_listing_is_an_error(s3, change):
    s3.put("a.parquet", parquet(table(0, 100), compression="none"))
    with Client(Spec(s3.root, 10), output="numpy", storage_options=s3.options) as client:
        if change == "deleted":
            s3.delete("a.parquet")
        else:
            s3.put("a.parquet", parquet(table(100, 200), compression="none"))
        with pytest.raises(DataError, match=r"a\.parquet was (changed|deleted)"):
            for _ in range(3):
                assert all(batch["id"].max() < 100 for batch in client)
    if change == "replaced":
        assert read(s3.root, storage_options=s3.options)["id"] == list(range(100, 200))


def test_unknown_storage_options_are_a_spec_error(s3):
    with pytest.raises(SpecError, match="regoin") as caught:
        read(s3.root, storage_options={**s3.options, "regoin": "x"})
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_http_is_read_with_or_without_ranges(web, knows_ranges):
    web.knows_ranges = knows_ranges
    web.fail_each_request_once(502)
    assert read(f"{web.url}/a.parquet")["id"] == list(range(100))


def test_a_signed_url_is_used_whole_but_shown_without_its_signature(web):
    found = read(f"{web.url}/a.parquet?signature={SECRET}", columns=["_file"])
    assert set(found["_file"]) == {f"{web.url}/a.parquet"}
    assert all(path.endswith(SECRET) for _, path, _ in web.requests)
    web.fault = lambda request: 403
    with pytest.raises(DataError) as caught:
        read(f"{web.url}/a.parquet?signature={SECRET}")
    assert SECRET not in str(caught.value)


def test_footers_are_read_side_by_side_and_only_once_while_unchanged(web):
    web.files = {f"/{n}.parquet": parquet(table(n, n + 1)) for n in range(8)}
    spec = Spec([web.url + name for name in web.files], 8)
    together = threading.Barrier(8)

    def wait_for_all(request):
        if request.headers.get("Range") and len(web.ranges()) <= 8:
            together.wait(60)

    def files_read():
        return {path for _, path, span in web.requests if span}

    web.fault = wait_for_all
    with Client(spec, output="numpy"):
        assert files_read() == set(web.files)
        assert not together.broken
    web.fault = lambda request: None
    with Client(Spec(spec.source[0], 1), output="numpy") as client:
        assert ids(client) == [0]
    web.files["/3.parquet"] = parquet(table(3, 5))
    web.requests.clear()
    with Client(spec, output="numpy") as client:
        assert len(client) == 2
        assert files_read() - {"/0.parquet"} == {"/3.parquet"}


@pytest.mark.parametrize("terminal", [True, False])
def test_slow_indexing_shows_progress_only_on_a_terminal(web, monkeypatch, terminal):
    monkeypatch.setattr(questions, "_PROGRESS_AFTER_SECONDS", -1)
    ours, theirs = os.openpty() if terminal else os.pipe()
    with open(ours, "rb", 0) as screen, open(theirs, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        if terminal:
            termios.tcsetwinsize(theirs, (24, 80))
        read(f"{web.url}/a.parquet")
        print("the end", file=stream, flush=True)
        shown = b""
        while b"the end" not in shown:
            shown += screen.read(4096)
    assert (b"Reading footers" in shown) == terminal


def signers(s3):
    """Notes the key and region of each request, and refuses those that `s3.refuse` says to."""
    seen, s3.refuse = set(), lambda key, region: None

    def note(request):
        key, _, region, *_ = request.headers["Authorization"].split("Credential=")[1].split("/")
        seen.add((key, region))
        return s3.refuse(key, region)

    s3.fault = note
    return seen


def test_the_trainers_profile_is_used_and_read_again_when_its_keys_expire(
    s3, tmp_path, monkeypatch
):
    def log_in(key):
        text = "[{}]\naws_access_key_id = {}\naws_secret_access_key = dummy\n"
        (tmp_path / "keys").write_text(text.format("a", key) + text.format("b", "key-b"))

    s3.put("a.parquet", parquet(table(0, 10)))
    settings = f"region = eu-west-1\nendpoint_url = {s3.url}\n"
    (tmp_path / "config").write_text(f"[profile a]\n{settings}[profile b]\n{settings}")
    log_in("key-a")
    seen = signers(s3)
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    # The pool's workers start before any profile is chosen, as a daemon's do.
    with Client(Spec(s3.root, 5), output="numpy", storage_options=s3.options):
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
        for name in "ba":
            monkeypatch.setenv("AWS_PROFILE", name)
            with Client(Spec(s3.root, 5), output="numpy") as client:
                assert ids(client) == list(range(10))
            assert (f"key-{name}", "eu-west-1") in seen
        log_in("key-new")
        s3.refuse = lambda key, region: 400 if key == "key-a" else None
        assert read(s3.root)["id"] == list(range(10))
    assert ("key-new", "eu-west-1") in seen


def test_a_bucket_is_read_in_the_region_that_the_service_names(s3):
    for n in range(40):  # So many that a worker reads some which has not listed them.
        s3.put(f"{n}.parquet", parquet(table(n, n + 1)))
    seen, moved = signers(s3), (301, {"x-amz-bucket-region": "eu-west-1"}, b"")
    s3.refuse = lambda key, region: None if region == "eu-west-1" else moved
    assert read(s3.root, storage_options=s3.options)["id"] == list(range(40))
    assert seen == {(KEY, "us-east-1"), (KEY, "eu-west-1")}


def test_another_scheme_of_fsspecs_is_listed_and_read(tmp_path):
    for day in (1, 2):
        write(tmp_path / f"day={day}" / "a.parquet", {"id": [day]})
    for source in ("", "/*/a.parquet"):
        assert read(f"local://{tmp_path}{source}") == {"id": [1, 2], "day": [1, 2]}
