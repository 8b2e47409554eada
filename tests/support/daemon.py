"""A real daemon, trainers in processes of their own, and a peer that speaks the raw protocol."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from shmloader.client.connection import fetch_status
from shmloader.protocol import messages
from shmloader.system.sockets import Channel, dial

from .processes import is_alive, run_python, wait_until

PATIENCE_SECONDS = 60

# Up to the newline, which unbuffered output writes by itself.
_EXPORT_LINE = re.compile(r"export SHMLOADER_ADDRESS=(.+)\n")

_TRAINER = """
import itertools, json, os, signal, sys, time
import shmloader

def connect(source, options={}, **fields):
    global client, batches
    spec = shmloader.Spec(source, **{"batch_size": 16, **fields})
    client = shmloader.Client(spec, output="numpy", **options)
    batches = client.repeat()

def take(count=None, name="id"):
    taken = itertools.islice(batches, len(client) if count is None else count)
    return [value for batch in taken for value in batch[name].tolist()]

for line in sys.stdin:
    try:
        answer = {"value": eval(json.loads(line))}
    except shmloader.ShmloaderError as error:
        answer = {"value": f"{type(error).__name__}: {error}"}
    print(json.dumps(answer), flush=True)
"""


def command(*arguments, **options):
    """Run `shmloader` to its end."""
    return run_python("-m", "shmloader", *arguments, check=False, **options)


class Daemon(contextlib.AbstractContextManager):
    """`shmloader serve` at a socket in `folder`. With `env`, it finds the address for itself."""

    def __init__(self, folder, *arguments, env=None, descriptors=None):
        self.folder = Path(folder)
        self.address = str(self.folder / "run" / "socket")
        self._log = self.folder / "daemon.log"
        self._stack = contextlib.ExitStack()
        limit = ["sh", "-c", f'ulimit -n {descriptors}; exec "$@"', "sh"] if descriptors else []
        self._command = [*limit, sys.executable, "-m", "shmloader", "serve"]
        self._command += ["--workers", "2", "--memory", "64MiB", *map(str, arguments)]
        self._command += [] if env else ["--address", self.address]
        self._env = env
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._env, start_new_session=True
            )
        try:
            wait_until(lambda: _EXPORT_LINE.search(self.log) or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.stop(signal.SIGKILL)
            raise
        self.address = _EXPORT_LINE.search(self.log)[1]

    def stop(self, number=signal.SIGTERM):
        """Its exit status, once its workers have gone too."""
        if self.process.poll() is None:
            workers = psutil.Process(self.process.pid).children()
            self.process.send_signal(number)
            self.process.wait(PATIENCE_SECONDS)
            wait_until(lambda: not any(is_alive(worker.pid) for worker in workers))
        return self.process.returncode

    @property
    def log(self):
        return self._log.read_text()

    def status(self):
        return fetch_status(self.address, PATIENCE_SECONDS)

    def wait_until_idle(self):
        def is_idle():
            pool = self.status()
            return not pool.clients and {worker.state for worker in pool.workers} == {"idle"}

        wait_until(is_idle)

    def trainer(self, folder=None, python=sys.executable):
        return self._stack.enter_context(Trainer(self.address, folder or self.folder, python))

    def peer(self, *, greets=True):
        peer = self._stack.enter_context(contextlib.closing(Peer(self.address)))
        if greets:
            assert isinstance(peer.ask(messages.Hello("peer", 60)), messages.Welcome)
        return peer

    def dismiss(self):
        """End its trainers and peers."""
        self._stack.close()

    def __exit__(self, *_):
        self.dismiss()
        self.stop()


class Trainer(contextlib.AbstractContextManager):
    """Evaluates what it is sent. An error of shmloader's comes back as text."""

    def __init__(self, address, folder, python):
        self.process = subprocess.Popen(
            [python, "-c", _TRAINER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env={**os.environ, "SHMLOADER_ADDRESS": address},
        )

    def send(self, expression):
        print(json.dumps(expression), file=self.process.stdin, flush=True)

    def result(self):
        assert select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0], "no answer"
        return json.loads(self.process.stdout.readline())["value"]

    def __call__(self, expression):
        self.send(expression)
        return self.result()

    def connect(self, source, transform="None", options=None, **fields):
        """`transform` is source text. Returns None, or the error."""
        return self(f"connect({str(source)!r}, {options or {}}, transform={transform}, **{fields})")

    def __exit__(self, *_):
        with self.process:
            self.process.kill()


class Peer:
    def __init__(self, address):
        self.socket = dial(address, PATIENCE_SECONDS)
        self.socket.settimeout(PATIENCE_SECONDS)
        self.channel = Channel(self.socket, messages.Reply, takes_fds=True)

    def send(self, *requests):
        for request in requests:
            self.channel.put(request)
        self.channel.flush()

    def reply(self):
        """The next reply, or None once the daemon has closed the connection."""
        with contextlib.suppress(ConnectionError):
            while (reply := self.channel.parser.next()) is None:
                self.channel.read()
            return reply
        return None

    def ask(self, *requests):
        self.send(*requests)
        return self.reply()

    def close(self):
        self.channel.close()
