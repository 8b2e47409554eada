"""Delta Lake and Iceberg tables in S3 (moto) and over HTTP, on loopback."""

import logging

import boto3
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from shmloader import DataError, Source
from support.reading import read
from support.serving import KEY, SECRET, serving_files
from support.tables import DeltaLog, commit_deletes, field, new_iceberg

pytestmark = pytest.mark.usefixtures("table_libraries")


@pytest.fixture(scope="module")
def tables(tmp_path_factory, table_libraries):
    """Each file's bytes, by its path."""
    root, rows = tmp_path_factory.mktemp("tables"), pa.table({"id": range(20)})
    parted = rows.append_column("word", pa.array(["a/b", "c d%"] * 10))
    for start in range(0, 20, 2):
        write_deltalake(
            root / "parted", parted[start : start + 2], partition_by="word", mode="append"
        )
    DeltaTable(root / "parted").create_checkpoint()
    DeltaTable(root / "parted").delete("id = 7")
    log = DeltaLog(root / "vectors", [field("id", "long")])
    log.commit(log.add("a", rows))
    log.delete("a", [7])
    log = DeltaLog(root / "astray", [field("id", "long")])
    log.commit({"add": log.add("a", rows)["add"] | {"path": f"file://{root}/astray/a"}})
    (table := new_iceberg(root / "iceberg", rows.schema)).append(rows)
    commit_deletes(table, root / "iceberg", {table.inspect.files()["file_path"][0].as_py(): [7]})
    return {f"/{p.relative_to(root)}": p.read_bytes() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="module", params=["s3", "http"])
def remote(request, tables):
    if request.param == "http":
        with serving_files(tables) as server:
            yield server.url, None
        return
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (moto := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    options = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    options |= {"endpoint_url": "http://{}:{}".format(*moto.get_host_and_port())}
    s3 = boto3.client("s3", region_name="us-east-1", **options)
    s3.create_bucket(Bucket="tables")
    for path, content in tables.items():
        s3.put_object(Bucket="tables", Key=path[1:], Body=content)
    s3.close()
    yield "s3://tables", options | {"region": "us-east-1"}
    moto.stop()


@pytest.mark.parametrize("name", ["parted", "vectors/", "iceberg"])
def test_a_remote_table_gives_its_rows(remote, name):
    root, options = remote
    found = read(f"{root}/{name}", storage_options=options, shuffle=True)
    assert sorted(found["id"]) == [n for n in range(20) if n != 7]


def test_a_remote_table_has_versions_and_stays_in_its_own_storage(remote):
    root, options = remote
    source = Source(f"{root}/parted", format="delta", version=3, filter=[("word", "=", "c d%")])
    assert sorted(read(source, storage_options=options)["id"]) == [1, 3, 5, 7]
    with pytest.raises(DataError, match="a file in other storage than its own"):
        read(f"{root}/astray", storage_options=options)
