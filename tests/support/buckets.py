"""Servers on loopback that speak S3, GCS and Azure, each with an empty bucket named "bucket"."""

import base64
import contextlib
import datetime
import os
import shutil
import socket
import subprocess
import sys
import threading
from importlib.util import find_spec

import pytest

from .processes import run_python, wait_until
from .serving import KEY, SECRET


class _Server:
    """`url` is the bucket's, and `options` are the `storage_options` that reach it."""

    def __init__(self, folder):
        self.folder, self.environment, self._process = folder, {}, None
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.port = placeholder.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        self._process = subprocess.Popen(
            list(map(str, self.command())),
            cwd=self.folder,
            env={**os.environ, **self.environment},
            stdout=subprocess.DEVNULL,
        )
        wait_until(self._listens, 90)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _listens(self):
        assert self._process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class Rclone(_Server):
    """Each object is a file in `folder`. It sees changes to those after `kill` and `start`."""

    url = "s3://bucket"

    def __init__(self, folder):
        if not shutil.which("rclone"):
            pytest.skip("rclone is not installed")
        super().__init__(folder)
        (folder / "bucket").mkdir(parents=True, exist_ok=True)
        endpoint, region = f"http://{self.address}", "us-east-1"
        self.options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "region": region}
        #: The same, for commands.
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": region,
        }
        self.flags = []

    def command(self):
        serve = ["rclone", "serve", "s3", self.folder, "--addr", self.address, *self.flags]
        quiet = ["--config", os.devnull, "--log-level", "EMERGENCY"]
        return [*serve, "--auth-key", f"{KEY},{SECRET}", *quiet]


class GcsEmulator(_Server):
    url = "gs://bucket"

    def __init__(self, folder):
        if not find_spec("gcp_storage_emulator"):
            pytest.skip("gcp-storage-emulator is not installed")
        super().__init__(folder)
        self.options = {
            "access_token": SECRET,
            "credential_token_expiration": datetime.datetime(2100, 1, 1),
            "scheme": "http",
            "endpoint_override": self.address,
        }

    def command(self):
        start = ["start", "--host", "127.0.0.1", "--port", self.port, "--default-bucket", "bucket"]
        return [sys.executable, "-m", "gcp_storage_emulator", *start, "--in-memory", "--quiet"]


class Azurite(_Server):
    def __init__(self, folder):
        if not shutil.which("azurite-blob"):
            pytest.skip("Azurite is not installed")
        super().__init__(folder)
        self.url = f"abfs://account@{self.address}/bucket"
        self.options = {"account_key": base64.b64encode(SECRET.encode()).decode()}
        self.environment = {"AZURITE_ACCOUNTS": f"account:{self.options['account_key']}"}

    def command(self):
        flags = ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
        return ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", self.port, *flags]

    def start(self):
        super().start()
        where = {f"{api}_storage_authority": self.address for api in ("blob", "dfs")}
        where |= {f"{api}_storage_scheme": "http" for api in ("blob", "dfs")}
        # In another process, since Azure's client keeps its connection for good.
        create = f"fs.AzureFileSystem('account', **{self.options | where}).create_dir('bucket')"
        run_python("-c", f"from pyarrow import fs; {create}")


@contextlib.contextmanager
def running(kind, folder):
    folder.mkdir(exist_ok=True)
    server = kind(folder)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@contextlib.contextmanager
def stalling(server, most_bytes):
    """A proxy that stops passing on an upload after so many bytes.

    Gives its URL, and an event that is set when it has done so.
    """
    stalled, sockets, threads = threading.Event(), [], []

    def start(function, *arguments):
        threads.append(threading.Thread(target=function, args=arguments))
        threads[-1].start()

    def pass_on(source, target, most):
        sent = 0
        with contextlib.suppress(OSError):
            while data := source.recv(4096):
                sent = len(data) + (0 if data.startswith((b"GET ", b"HEAD ", b"PUT ")) else sent)
                if sent > most:
                    return stalled.set()
                target.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                sockets.append(client := listener.accept()[0])
                sockets.append(upstream := socket.create_connection(("127.0.0.1", server.port)))
                start(pass_on, client, upstream, most_bytes)
                start(pass_on, upstream, client, float("inf"))

    sockets.append(listener := socket.create_server(("127.0.0.1", 0)))
    start(accept)
    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", stalled
    finally:
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()
        for each in sockets:
            each.close()
