import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from inlaid import cancellation
from inlaid.errors import InputError
from inlaid.media import Image, limits, load_image
from inlaid.media.source.download import Rules, download
from tests.media.makers import make_image, noise

PICTURE = noise(16, 16)
PNG = make_image(PICTURE, "PNG")


def fetch(url):
    return load_image(Image(url)).tobytes()


def redirect(location):
    return lambda handler: handler.reply(302, {"Location": location})


def test_redirects_spaces_and_other_scripts(server):
    server.routes = {"/a%20b?q=%C3%A9": redirect("c d"), "/c%20d": PNG}
    assert fetch(f"{server.url}/a b?q=é#part") == PICTURE.tobytes()


def test_secrets_are_sent_but_not_shown(server):
    with pytest.raises(InputError, match="status 404") as caught:
        fetch(server.url.replace("//", "//me:secret@") + "/a?token=secret")
    assert str(caught.value).startswith(f"{server.url}/a: ")
    assert server.requests[0][1]["Authorization"] == "Basic bWU6c2VjcmV0"


def test_redirects_are_counted(server):
    server.routes["/a"] = redirect("/a")
    with pytest.raises(InputError, match="redirects more than"):
        fetch(f"{server.url}/a")
    assert len(server.requests) == limits.REDIRECTS + 1


def test_a_redirect_cannot_reach_a_file(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    server.routes["/a"] = redirect((tmp_path / "a.png").as_uri())
    with pytest.raises(InputError, match="redirects away"):
        fetch(f"{server.url}/a")


@pytest.mark.parametrize(
    ("headers", "body", "cause"),
    [
        ({"Content-Length": 10**12}, b"", "larger than the limit"),
        ({}, PNG * 2, "larger than the limit"),
        ({"Content-Length": len(PNG)}, PNG[:-9], "ended 9 bytes early"),
        ({"Transfer-Encoding": "chunked"}, b"ff\r\nshort", "cannot be downloaded"),
        ({}, b"", "is empty"),
    ],
    ids=["announced", "unannounced", "cut", "cut chunk", "empty"],
)
def test_bodies_of_the_wrong_size(server, monkeypatch, headers, body, cause):
    monkeypatch.setattr(limits, "STREAM_BYTES", len(PNG))
    server.routes["/a"] = lambda handler: handler.reply(200, headers, body)
    with pytest.raises(InputError, match=cause):
        fetch(f"{server.url}/a")


@pytest.mark.parametrize("start", [b"HTTP/1.0 200 OK\r\nX: ", b"HTTP/1.0 200 OK\r\n\r\n"])
def test_a_dripping_server_is_hung_up_on(server, monkeypatch, start):
    def drip(handler):
        with suppress(OSError):
            handler.wfile.write(start)
            while not server.done.wait(0.01):
                handler.wfile.write(b"x")

    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.1)
    server.routes["/a"] = drip
    with pytest.raises(InputError, match="took longer than the limit"):
        fetch(f"{server.url}/a")


def test_a_silent_server_is_given_up_on(server, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_SERVER_SECONDS", 0.05)
    server.routes["/a"] = lambda handler: server.done.wait()
    with pytest.raises(InputError, match="timed out"):
        fetch(f"{server.url}/a")


@pytest.mark.parametrize("url", ["http://", "http://[broken/a"])
def test_malformed_urls(url):
    with pytest.raises(InputError, match="cannot be downloaded"):
        fetch(url)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_cancelling_hangs_up_on_a_server_that_says_nothing(scheme, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    left = threading.Event()

    def listen():
        with listener.accept()[0] as connection:
            connection.settimeout(10)
            greeting = connection.recv(1 << 16)
            left.set()
            while connection.recv(1 << 16):
                pass
            return greeting

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        heard = pool.submit(listen)
        with cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
            fetch(f"{scheme}://127.0.0.1:{listener.getsockname()[1]}/a")
        assert heard.result().startswith(b"GET /a" if scheme == "http" else b"\x16\x03")


def test_cancelling_does_not_wait_for_a_name_to_resolve(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    left, over, returned = threading.Event(), threading.Event(), []

    def stall(*arguments, **options):
        left.set()
        returned.append(over.wait(10))
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", stall)
    with cancellation.stopped_by(left), pytest.raises(cancellation.Cancelled):
        fetch("http://slow.invalid/a")
    assert not returned
    over.set()


def test_the_checked_address_is_the_one_connected_to(server, monkeypatch):
    resolve, lookups = socket.getaddrinfo, []

    def resolve_to_loopback(host, *arguments, **options):
        lookups.append(host)
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    server.routes["/a"], host = PNG, f"pictures.invalid:{server.server_port}"
    rules = Rules(len(PNG), 30, 0, may_reach=lambda _, address: address == "127.0.0.1")
    assert download(f"http://{host}/a", "a", rules).size == len(PNG)
    assert lookups == ["pictures.invalid", "127.0.0.1"]
    assert server.requests[0][1]["Host"] == host
