"""Requests for ranges keep their connections, and give what the session would give."""

import contextlib
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from shmloader.workers.storage import http
from shmloader.workers.storage.http import HttpClient
from shmloader.workers.storage.service import HttpError, is_transient
from support.serving import send_file, serving, serving_files, start_session_threads

CONTENT = bytes(range(256)) * 40
RANGE = {"Range": "bytes=10-5009"}


@pytest.fixture(scope="module", autouse=True)
def session_threads():
    start_session_threads()


@pytest.fixture
def web():
    with serving_files({"/a": CONTENT}) as server:
        yield server


@contextlib.contextmanager
def keeping(answers_a_connection):
    """Gives a URL and the connections so far. Each is closed unannounced after so many answers."""
    accepted = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                accepted.append(listener.accept()[0])
                with accepted[-1] as own:
                    for _ in range(answers_a_connection):
                        own.recv(4096)
                        own.sendall(b"HTTP/1.1 206 OK\r\nContent-Length: 2\r\n\r\n%02d" % _)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/a", accepted
        listener.shutdown(socket.SHUT_RDWR)
    thread.join()


def test_a_connection_is_kept_and_one_that_the_server_has_closed_is_replaced():
    client = HttpClient({}, 10)
    with keeping(3) as (url, accepted):
        bodies = [client.send("GET", url, RANGE).body for _ in range(6)]
    assert (bodies, len(accepted)) == ([b"00", b"01", b"02"] * 2, 2)
    assert client._session is None


def test_a_connection_whose_body_was_not_read_is_not_used_again():
    client = HttpClient({}, 10)
    with keeping(2) as (url, accepted):
        assert client.send("GET", url, RANGE, lambda reply: False).body == b""
        assert [client.send("GET", url, RANGE).body for _ in range(2)] == [b"00", b"01"]
    assert len(accepted) == 2


def test_the_options_headers_and_the_exact_url_are_sent(web):
    seen = []
    web.fault = lambda r: seen.append((r.path, r.headers.get_all("User-Agent"), r.headers["X-A"]))
    client = HttpClient({"headers": {"X-A": "b", "user-agent": "own"}}, 10)
    assert client.send("GET", f"{web.url}/%61?s=a%2Bb é#c", RANGE).body == CONTENT[10:5010]
    assert (seen, client._session) == ([("/%61?s=a%2Bb%20%C3%A9", ["own"], "b")], None)


def test_a_redirect_is_followed_and_costs_one_request_more_in_all(web):
    web.fault = lambda request: (302, {"Location": "/a"}, b"") if request.path == "/b" else None
    client = HttpClient({}, 10)
    for _ in range(3):
        reply = client.send("GET", f"{web.url}/b", RANGE)
        assert (reply.url, reply.body) == (f"{web.url}/a", CONTENT[10:5010])
    assert len(web.requests) == 3 * 2 + 1


def test_a_cookie_is_sent_back():
    def answer(request):
        cookies.append(request.headers["Cookie"])
        return send_file(request, CONTENT, **{"Set-Cookie": "a=b"})

    cookies, client = [], HttpClient({}, 10)
    with serving(answer) as server:
        for _ in range(2):
            client.send("GET", server.url.replace("127.0.0.1", "localhost") + "/a", RANGE)
    assert cookies[-1] == "a=b"


@pytest.mark.parametrize("length", [None, 1 << 50])
def test_no_memory_is_taken_for_a_length_that_is_missing_or_vast(web, length):
    web.fault = lambda request: (206, {"Content-Length": length}, b"abc")
    assert http.Connections(10).get(f"{web.url}/a", RANGE, lambda reply: True) is None


@pytest.mark.parametrize("fault", ["cut", "drop", 503])
def test_a_fault_that_is_transient_is_known_as_such(web, fault):
    web.fault = lambda request: fault
    with pytest.raises(Exception, match=r"IncompleteRead|disconnected|503") as caught:
        HttpClient({}, 10).send("GET", f"{web.url}/a", RANGE)
    assert is_transient(caught.value)


def test_a_refusal_is_asked_for_once_and_gives_the_wait_that_it_names(web):
    web.fault = lambda request: (429, {"retry-after": "7"}, b"")
    with pytest.raises(HttpError, match="429") as caught:
        HttpClient({}, 10).send("GET", f"{web.url}/a", RANGE)
    assert (caught.value.retry_after_seconds, len(web.requests)) == (7, 1)


def test_a_silent_server_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(TimeoutError):
        HttpClient({}, 0.1).send("GET", f"http://127.0.0.1:{silent.getsockname()[1]}/a", RANGE)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setattr(http, "_trust", http._trust.__wrapped__)
    with serving(lambda request: send_file(request, CONTENT)) as server:
        accept = server.get_request

        def secured():
            plain, address = accept()
            return context.wrap_socket(plain, server_side=True), address

        def get(host):
            url = f"https://{host}:{server.server_port}/a"
            return http.Connections(10).get(url, RANGE, lambda reply: True)

        server.get_request = secured
        assert get("127.0.0.1") is None
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert get("localhost") is None
        assert get("127.0.0.1").body == CONTENT[10:5010]
    assert len(server.requests) == 1
