"""What pyarrow's file systems are told of a URL. They are stand-ins, so nothing is contacted."""

import datetime
import pickle

import pytest
from pyarrow import fs

from shmloader import SpecError
from shmloader.system.credentials import pickled_storage
from shmloader.text import shown
from shmloader.workers.storage import remote


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The options of the last file system that was made."""
    made = {}
    for name in ("S3", "Gcs", "Azure", "Hadoop"):
        monkeypatch.setattr(fs, f"{name}FileSystem", lambda **options: made.update(options))
    monkeypatch.setattr(fs, "resolve_s3_region", lambda bucket: "eu-west-1")
    yield made
    remote._service.cache_clear()


def path_of(url, **options):
    return remote.service_for(url, pickle.dumps((options, {}))).path(url)


@pytest.mark.parametrize("options", [{}, {"account_name": "acct"}])
@pytest.mark.parametrize(
    "place",
    [
        "abfss://box@acct.dfs.core.windows.net",
        "abfs://acct.blob.core.windows.net/box",
        "abfs://acct@box",
        "abfs://acct@127.0.0.1:9/box",
    ],
)
def test_each_form_of_an_azure_url_gives_the_account_and_container(made, place, options):
    assert path_of(f"{place}/d/a.parquet", **options) == "box/d/a.parquet"
    assert made["account_name"] == "acct"


def test_a_bare_azure_container_needs_an_account():
    assert path_of("abfs://box/d", account_name="acct") == "box/d"
    with pytest.raises(SpecError, match="account_name"):
        path_of("abfs://box/d")


def test_a_container_is_shown_but_no_key_or_signature():
    assert shown("abfss://box@acct.dfs.core.windows.net/d").startswith("abfss://box@acct")
    assert shown("abfss://box:key@acct.dfs.core.windows.net/d").startswith("abfss://acct")
    assert shown("https://me:p@ss@host/a?name=it's&signature=1") == "https://host/a"


@pytest.mark.parametrize(("host", "port"), [("node:9000", 9000), ("node", 0)])
def test_an_hdfs_port_is_passed_apart_from_its_host(made, host, port):
    assert path_of(f"hdfs://{host}/d/a", user="me") == "/d/a"
    assert made == {"host": "node", "port": port, "user": "me"}


def test_googles_client_leaves_the_retrying_to_the_loader(made):
    assert path_of("gs://b/d/", anonymous=True) == "b/d"
    assert made["retry_time_limit"] == datetime.timedelta(seconds=1)


@pytest.mark.parametrize(("options", "region"), [({}, "eu-west-1"), ({"region": "x"}, "x")])
def test_the_buckets_region_comes_before_the_environments(made, monkeypatch, options, region):
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    remote.service_for("s3://bucket/d", pickled_storage(options, ["s3://bucket/d"]))
    assert made["region"] == region
    assert made["request_timeout"] >= 10
