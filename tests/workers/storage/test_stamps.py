"""Each service gives the paths, sizes, stamps and etags that 0.2.0 gave for the same stand-in.

They are hashed into the names of rows that are prepared under a `key`.
"""

import hashlib
import json
import subprocess
import sys
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest

from support.serving import KEY, SECRET, send_file, serving, serving_files

#: A name that ends in a slash marks a folder.
OBJECTS = {"d/": b"", "d/a b%41+é": b"12345", "d/e/": b"", "d/e/f": b"123", "d/g/": b"", "d/h": b""}
TIME, DATE = "2024-01-02T03:04:05.678Z", "Tue, 02 Jan 2024 03:04:05 GMT"
SECONDS, MILLISECONDS = "1704164645000000000", "1704164645678000000"
PAGE = 2
# The libraries keep threads and sockets for good, so this runs in a process of its own.
PROBE = """
import json, os, pickle, sys
from shmloader.protocol.recipe import File
from shmloader.workers.storage.files import open_file
from shmloader.workers.storage.remote import service_for

root, storage = sys.argv[1], pickle.dumps((json.loads(sys.argv[2]), {}))
service = service_for(root, storage)

def described(entry):
    if entry.is_folder:
        return entry.url.removeprefix(root), None
    handle = open_file(File(os.fsencode(entry.url), entry.size, entry.stamp), storage)
    content = bytes(handle.read(0, entry.size)).decode()
    return entry.url.removeprefix(root), [entry.size, entry.stamp, handle.etag, content]

named = [service.look_up(root + name) for name in sys.argv[3:]]
deep = service.listed(root, deep=True) if service.lists_deep else []
lists = service.sized(service.listed(root)), deep, named
print(json.dumps([dict(map(described, entries)) for entries in lists]))
"""


def page_of(query, cursor):
    """Some objects and folders, and where the next page starts."""
    prefix, start = query.get("prefix", ""), int(query.get(cursor) or 0)
    rests = [name.removeprefix(prefix) for name in OBJECTS if name.startswith(prefix)]
    if query.get("delimiter"):
        rests = sorted({"".join(rest.partition("/")[:2]) for rest in rests})
    page = rests[start : start + PAGE]
    folders = [prefix + rest for rest in page if query.get("delimiter") and rest.endswith("/")]
    names = [prefix + rest for rest in page if prefix + rest not in folders]
    return names, folders, str(start + PAGE) if start + PAGE < len(rests) else ""


def send_object(request, name):
    if name not in OBJECTS:
        return 404, {}, b""
    return send_file(request, OBJECTS[name], ETag='"tag"', **{"Last-Modified": DATE})


def s3(request, path, query):
    if "list-type" not in query:
        return send_object(request, path.removeprefix("/box/"))
    names, folders, cursor = page_of(query, "continuation-token")
    body = "".join(
        f"<Contents><Key>{name}</Key><Size>{len(OBJECTS[name])}</Size>"
        f"<LastModified>{TIME}</LastModified></Contents>"
        for name in names
    )
    body += "".join(f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in folders)
    body += f"<KeyCount>{len(names + folders)}</KeyCount>"
    if cursor:
        body += f"<IsTruncated>true</IsTruncated><NextContinuationToken>{cursor}"
        body += "</NextContinuationToken>"
    return 200, {}, f"<ListBucketResult>{body}</ListBucketResult>".encode()


def gcs(request, path, query):
    def metadata(name):
        times = {"timeCreated": TIME, "updated": "2025-01-01T00:00:00Z"}
        size = str(len(OBJECTS[name]))
        return {"bucket": "box", "name": name, "size": size, "generation": "7", **times}

    if path.endswith("/o"):
        names, folders, cursor = page_of(query, "pageToken")
        names += folders if query.get("includeTrailingDelimiter") else []
        page = {"items": list(map(metadata, names)), "prefixes": folders, "nextPageToken": cursor}
        return 200, {}, json.dumps(page).encode()
    if "alt" in query or (name := path.partition("/o/")[2]) not in OBJECTS:
        return send_object(request, path.partition("/o/")[2])
    return 200, {}, json.dumps(metadata(name)).encode()


def parsing(answer):
    def parsed(request):
        url = urlsplit(request.path)
        return answer(request, unquote(url.path), dict(parse_qsl(url.query)))

    return parsed


def probe(root, options, *names):
    """What a listing, a deep listing and look-ups of the names give."""
    command = [sys.executable, "-c", PROBE, root, json.dumps(options), *names]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize(
    ("answer", "root", "options", "stamp", "etag"),
    [
        (s3, "s3://box/d", {"key": KEY, "secret": SECRET, "region": "x"}, MILLISECONDS, '"tag"'),
        (gcs, "gs://box/d", {"anonymous": True}, MILLISECONDS, "7"),
    ],
    ids=["s3", "gcs"],
)
def test_a_bucket_is_listed_and_read_as_in_the_last_release(answer, root, options, stamp, etag):
    with serving(parsing(answer)) as server:
        host = server.url.removeprefix("http://")
        shallow, deep, named = probe(
            root, {**options, "scheme": "http", "endpoint_override": host}, "/a b%41+é", "/e"
        )
    odd, empty = {"/a b%41+é": [5, stamp, etag, "12345"]}, {"/h": [0, stamp, etag, ""]}
    assert shallow == {**odd, "/e": None, "/g": None, **empty}
    assert deep == {**odd, "/e/f": [3, stamp, etag, "123"], **empty}
    # A header's time has whole seconds.
    stamp = stamp if answer is gcs else SECONDS
    assert named == {"/a b%41+é": [5, stamp, etag, "12345"], "/e": None}


@pytest.mark.parametrize(
    ("headers", "kind", "validator"),
    [({"ETag": '"tag"'}, "E", '"tag"'), ({"ETag": None, "Last-Modified": DATE}, "L", DATE)],
)
def test_a_web_server_is_listed_and_read_as_in_the_last_release(headers, kind, validator):
    stamp = kind + hashlib.sha256(validator.encode()).hexdigest()[:32]
    with serving_files({"/d/a b": b"123", "/d/e/f": b""}) as server:
        server.headers = headers
        shallow, _, named = probe(f"{server.url}/d", {}, "/a%20b", "/e")
    assert shallow == named == {"/a%20b": [3, stamp, stamp, "123"], "/e": None}


def test_the_hub_is_listed_and_read_as_in_the_last_release():
    def answer(request, path, query):
        if "/resolve/" in path:
            return send_file(request, b"123")
        tree = [{"type": "file", "path": "a b", "oid": "blob", "size": 3}]
        return 200, {}, json.dumps(tree if "/tree/" in path else {"sha": "commit"}).encode()

    with serving(parsing(answer)) as hub:
        found = probe("hf://datasets/a/b", {"endpoint": hub.url, "token": False}, "/a b")
    assert found == [{"/a b": [3, "blob#commit", "blob", "123"]}] * 3
