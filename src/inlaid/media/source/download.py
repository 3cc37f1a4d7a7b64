"""Fetching an http(s) URL within limits of size, time and redirects."""

import base64
import socket
import string
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import URLError
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit, urlunsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

from inlaid import cancellation
from inlaid.media import limits
from inlaid.media.errors import input_error, reason
from inlaid.media.source.content import Content

_REDIRECT_STATUSES = {301, 302, 303, 307, 308}
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Rules:
    most_bytes: int
    seconds: float
    redirects: int
    # Asked with a host and one of its addresses, before connecting to that very address.
    may_reach: Callable[[str, str], bool] | None = None


def download(url: str, name: str, rules: Rules | None = None) -> Content:
    rules = rules or Rules(limits.STREAM_BYTES, limits.DOWNLOAD_SECONDS, limits.REDIRECTS)
    try:
        with _opener(name, rules) as opener, _follow(opener, url, name, rules) as response:
            return Content.spool(name, _body(response, name, rules))
    except (OSError, HTTPException, ValueError, OverflowError) as error:
        cause = error.__context__ or error if isinstance(error, URLError) else error
        raise input_error(
            name, f"cannot be downloaded ({reason(cause)})", "check the URL"
        ) from error


def _follow(opener: OpenerDirector, url: str, name: str, rules: Rules) -> HTTPResponse:
    """The response at the end of the redirects. Every address visited passes through here."""
    for _ in range(rules.redirects + 1):
        if urlsplit(url).scheme not in ("http", "https"):
            raise input_error(name, "redirects away from http(s)", "pass a direct link")
        patience = min(limits.SILENT_SERVER_SECONDS, rules.seconds)
        response: HTTPResponse = opener.open(_request(url), timeout=patience)
        if response.status == 200:
            return response
        response.close()
        location = response.headers.get("Location")
        if response.status not in _REDIRECT_STATUSES or not location:
            cause = f"the server answered with status {response.status}"
            raise input_error(name, cause, "check the URL, or download the file yourself")
        # http.client reads header bytes as Latin-1.
        url = urljoin(url, quote(location, safe=string.punctuation, encoding="latin-1"))
    raise input_error(name, f"redirects more than {rules.redirects} times", "pass a direct link")


def _request(url: str) -> Request:
    """Accept what a browser's address bar does: spaces, any script, `user:password@`."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"User-Agent": "inlaid", "Accept": "*/*"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
    path, query = (quote(part, safe=string.punctuation) for part in (parts.path, parts.query))
    host = host.encode("idna").decode()
    return Request(urlunsplit((parts.scheme, host, path, query, "")), headers=headers)


def _body(response: HTTPResponse, name: str, rules: Rules) -> Iterator[bytes]:
    size = 0
    while size + (response.length or 0) <= rules.most_bytes:
        if not (chunk := response.read(_CHUNK_BYTES)):
            break
        size += len(chunk)
        yield chunk
    else:
        cause = f"is larger than the limit of {rules.most_bytes:,} bytes"
        raise input_error(name, cause, "pass a smaller file, or a path")
    if response.length:
        raise input_error(name, f"the download ended {response.length:,} bytes early", "try again")


@contextmanager
def _opener(name: str, rules: Rules) -> Iterator[OpenerDirector]:
    """An opener for http(s) alone, with a total time limit.

    A socket's timeout starts afresh with each byte, so another thread hangs up on a server that
    drips, or when the call is cancelled.
    """
    transport = _Transport(name, rules)
    opener = OpenerDirector()
    if not rules.may_reach:  # a proxy would connect to addresses that we never see
        opener.add_handler(ProxyHandler())
    opener.add_handler(transport)
    deadline, over = time.monotonic() + rules.seconds, threading.Event()

    def watch() -> None:
        while not over.wait(cancellation.POLL_SECONDS):
            if time.monotonic() >= deadline or cancellation.is_requested():
                transport.hang_up()

    threading.Thread(target=copy_context().run, args=[watch], daemon=True).start()
    try:
        yield opener
    finally:
        over.set()
        cancellation.check()
        if transport.hung_up:  # also without an error: a body of unstated length just ends
            cause = f"the download took longer than the limit of {rules.seconds:g} s"
            raise input_error(name, cause, "download the file yourself and pass the path")


class _Transport(HTTPHandler, HTTPSHandler):
    """urllib's http(s) transport, keeping its sockets where another thread can shut them."""

    def __init__(self, name: str, rules: Rules) -> None:
        super().__init__()
        self._name = name
        self._may_reach = rules.may_reach
        self.hung_up = False
        self._sockets: list[socket.socket] = []

    def do_open(self, http_class: Any, req: Request, **options: Any) -> HTTPResponse:
        transport = self

        class Connection(http_class):  # type: ignore[misc]
            def connect(self) -> None:
                self._create_connection = transport._connect
                super().connect()
                transport._sockets.append(self.sock)
                if transport.hung_up:
                    raise TimeoutError

        return super().do_open(Connection, req, **options)

    def _connect(self, target: tuple[str, int], timeout: float, _source: None) -> socket.socket:
        """The name is resolved once, so it cannot point elsewhere between check and connection."""
        host, port = target
        addresses = [
            str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        ]
        if self._may_reach and not all(self._may_reach(host, address) for address in addresses):
            cause = "leads to a loopback, private or link-local address"
            raise input_error(self._name, cause, "send it as a data URL, or have its host allowed")
        for address in addresses[:-1]:
            with suppress(OSError):
                if not self.hung_up:
                    return socket.create_connection((address, port), timeout)
        return socket.create_connection((addresses[-1], port), timeout)

    def hang_up(self) -> None:
        self.hung_up = True
        for sock in self._sockets:
            with suppress(OSError):  # already closed
                sock.shutdown(socket.SHUT_RDWR)
