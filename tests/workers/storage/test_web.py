"""HTTP servers as they really are: their index pages, validators, compression and outages."""

import email.utils
import gzip
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from shmloader import Client, DataError, Spec
from support.data import ids, table
from support.errors import raises_code
from support.reading import read
from support.serving import parquet, send_file, serving_files

HTML = {"Content-Type": "text/html"}


@pytest.fixture
def web():
    with serving_files({"/d/a.parquet": parquet(table(0, 100), row_group_size=10)}) as server:
        yield server


def test_escaped_partitions_are_as_on_disk_and_globs_enter_only_what_matches(web):
    names = ["city=New%20York/a b.parquet", "city=x/a.parquet", "other/a.parquet"]
    web.files = {f"/d/{name}": parquet(table(n, n + 1)) for n, name in enumerate(names)}
    found = read(f"{web.url}/d/city=*/*.parquet", columns=["id", "city"])
    assert found["id"] == [0, 1]
    assert [str(city) for city in found["city"]] == ["New York", "x"]
    assert not [path for _, path, _ in web.requests if "other" in path]
    assert read(f"{web.url}/d/oth*/", columns=["id"])["id"] == [2]
    assert read(f"{web.url}/d", columns=["id"])["id"] == [0, 1, 2]


def test_every_page_of_an_index_is_followed_and_its_other_links_are_not(web):
    web.files["/d/b.parquet"] = parquet(table(100, 101))
    first = '<a href="?C=N;O=D"></a><a href="/"></a><a href="./a.parquet"></a><a href="#top"></a>'
    pages = {
        "/d/": f'{first}<a href="/d/a.parquet"></a><a rel="next" href="?page=2"></a>',
        "/d/?page=2": '<a href="../"></a><a href="b.parquet"></a>',
    }
    web.fault = lambda r: (200, HTML, pages[r.path].encode()) if r.path in pages else None
    assert read(f"{web.url}/d/")["id"] == list(range(101))


@pytest.mark.parametrize("status", [403, 404])
def test_a_sub_folder_that_cannot_be_listed_is_an_error(web, status):
    web.files["/d/y/a.parquet"] = parquet(table(0, 1))
    web.fault = lambda request: status if request.path.startswith("/d/y") else None
    with pytest.raises(DataError, match="/d/y"):
        read(f"{web.url}/d/")


def test_a_long_list_of_urls_is_looked_up_side_by_side(web):
    web.files = {f"/day={n}/a.parquet": parquet(table(n, n + 1)) for n in range(260)}
    together, arrivals = threading.Barrier(4), iter(range(10**6))

    def wait_for_others(request):
        if next(arrivals) < 4:
            together.wait(30)

    web.fault = wait_for_others
    found = read([web.url + name for name in web.files], 260, columns=["id", "day"])
    assert found["id"] == found["day"] == list(range(260))
    assert not together.broken
    assert sum(method == "HEAD" for method, *_ in web.requests) == 260


def test_a_password_in_the_url_and_headers_in_the_options_reach_every_request(web):
    def refuse_others(request):
        given = request.headers["Authorization"], request.headers["X-Team"]
        return None if given == ("Basic bWU6cEBzcw==", "a") else 401

    web.fault = refuse_others
    url = web.url.replace("//", "//me:p%40ss@")
    found = read(f"{url}/d/", columns=["_file"], storage_options={"headers": {"X-Team": "a"}})
    assert set(found["_file"]) == {f"{web.url}/d/a.parquet"}


def test_a_url_signed_for_get_alone_is_sent_byte_for_byte(web):
    web.files = {"/day=1/a.parquet": parquet(table(0, 5))}
    signed = "/day%3D1/a.parquet?Credential=me%40x.example%2F1&Signature=a%2Bb~"
    web.fault = lambda r: None if (r.command, r.path) == ("GET", signed) else 403
    assert read(web.url + signed)["id"] == list(range(5))


@pytest.mark.parametrize("habit", ["no ranges", "compresses if allowed", "always compresses"])
def test_a_server_with_poor_ranges_sends_the_file_few_times(web, habit):
    content = web.files["/d/a.parquet"] = parquet({"id": range(50_000)}, row_group_size=2000)

    def compress(request):
        is_allowed = "gzip" in request.headers["Accept-Encoding"] or "always" in habit
        if "compresses" in habit and is_allowed and request.command == "GET":
            status, headers, body = send_file(request, content)
            return status, {**headers, "Content-Encoding": "gzip"}, gzip.compress(body)

    web.knows_ranges, web.fault = habit != "no ranges", compress
    assert read(f"{web.url}/d/a.parquet", 5000)["id"] == list(range(50_000))
    assert sum(web.sent) < 6 * len(content)


@pytest.mark.parametrize("validator", ["none", "weak", "second", "nginx"])
def test_a_change_that_a_coarse_validator_hides_is_noticed(web, validator):
    now = int(time.time())
    date = email.utils.formatdate(now + 60, usegmt=True)  # So that it stays new on a slow machine.
    tags = {"weak": 'W/"1"', "nginx": f'"{now + 60:x}-100"'}
    web.headers = {
        "ETag": tags.get(validator),
        "Last-Modified": date if len(validator) > 4 else None,
    }
    versions = [parquet({"id": np.arange(n, n + 10)}, compression="none") for n in (0, 10)]
    assert len(versions[0]) == len(versions[1])
    web.files["/d/a.parquet"], url = versions[0], f"{web.url}/d/a.parquet"
    with Client(Spec(url, 10), output="numpy") as client:
        web.files["/d/a.parquet"] = versions[1]
        with raises_code("file_changed"):
            for _ in range(20):
                assert ids(client) == list(range(10))
        assert read(url)["id"] == list(range(10, 20))


def test_an_outage_is_ridden_out_with_one_warning_and_retry_after_is_heeded(web, caplog):
    times = []

    def busy(request):
        times.append(time.monotonic())
        return (429, {"Retry-After": 1}, b"") if len(times) <= 3 else None

    web.fault = busy
    assert read(f"{web.url}/d/a.parquet")["id"] == list(range(100))
    assert min(np.diff(times[:4])) >= 1
    assert caplog.text.count("are failing") == 1


def test_a_request_that_outlasts_the_timeout_is_no_hung_worker(web, caplog):
    web.fault = lambda request: time.sleep(4) if len(web.requests) == 1 else None
    with Client(Spec(f"{web.url}/d/a.parquet", 100), output="numpy", timeout=3) as client:
        assert ids(client) == list(range(100))
    assert "hung" not in caplog.text


def test_an_outage_beyond_the_timeout_names_the_answer(web):
    with Client(Spec(f"{web.url}/d/a.parquet", 100), output="numpy", timeout=2) as client:
        web.fault = lambda request: 503
        with pytest.raises(DataError, match=r"HTTP status 503.*timeout=2"):
            for _ in range(20):
                ids(client)


def test_blocks_that_are_fetched_ahead_are_fetched_once(web):
    rows = pa.table({"id": np.arange(1 << 21)})
    web.files["/d/a.parquet"] = parquet(
        rows, row_group_size=1 << 16, compression="none", use_dictionary=False
    )
    spec = Spec(f"{web.url}/d/a.parquet", 1 << 16, shuffle=True)
    with Client(spec, output="numpy", cache=True) as client:
        found = np.concatenate([batch["id"] for batch in client])
    np.testing.assert_array_equal(np.sort(found), np.arange(1 << 21))
    assert sum(web.sent) < 1.1 * rows.nbytes


def test_ranges_that_are_shorter_than_a_page_do_not_each_fetch_it(web):
    """Each window goes on in all the row groups, so all their readers must wait for the next."""
    rows = pa.table({"id": np.arange(1 << 22)})
    web.files["/d/a.parquet"] = parquet(
        rows, row_group_size=1 << 15, compression="none", use_dictionary=False
    )
    spec = Spec(f"{web.url}/d/a.parquet", 1 << 14, shuffle=True, shuffle_window="2MiB")
    with Client(spec, output="numpy", workers=1) as client:
        found = np.concatenate([batch["id"] for batch in client])
    np.testing.assert_array_equal(np.sort(found), np.arange(1 << 22))
    # A row group has about sixteen ranges, and is entered at its start and at one other.
    assert sum(web.sent) < 3 * rows.nbytes
