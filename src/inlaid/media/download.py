"""Fetching an http(s) URL within limits of size, time and redirects."""

import base64
import socket
import string
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import URLError
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit, urlunsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

from inlaid.media import limits
from inlaid.media.content import Content
from inlaid.media.refusal import reason, refusal

_REDIRECT_STATUSES = {301, 302, 303, 307, 308}
_CHUNK_BYTES = 1 << 20


def download(url: str, name: str) -> Content:
    try:
        with _opener(name) as opener, _follow(opener, url, name) as response:
            return Content.spool(name, _body(response, name))
    except (OSError, HTTPException, ValueError) as error:
        cause = error.__context__ or error if isinstance(error, URLError) else error
        raise refusal(name, f"cannot be downloaded ({reason(cause)})", "check the URL") from error


def _follow(opener: OpenerDirector, url: str, name: str) -> HTTPResponse:
    """The response at the end of the redirects. Every address visited passes through here."""
    for _ in range(limits.REDIRECTS + 1):
        if urlsplit(url).scheme not in ("http", "https"):
            raise refusal(name, "redirects away from http(s)", "pass a direct link")
        response: HTTPResponse = opener.open(_request(url), timeout=limits.SILENT_SERVER_SECONDS)
        if response.status == 200:
            return response
        response.close()
        location = response.headers.get("Location")
        if response.status not in _REDIRECT_STATUSES or not location:
            cause = f"the server answered with status {response.status}"
            raise refusal(name, cause, "check the URL, or download the file yourself")
        # http.client reads header bytes as Latin-1.
        url = urljoin(url, quote(location, safe=string.punctuation, encoding="latin-1"))
    raise refusal(name, f"redirects more than {limits.REDIRECTS} times", "pass a direct link")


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


def _body(response: HTTPResponse, name: str) -> Iterator[bytes]:
    limits.check_stream_size(name, response.length or 0)
    while chunk := response.read(_CHUNK_BYTES):
        yield chunk
    if response.length:
        raise refusal(name, f"the download ended {response.length:,} bytes early", "try again")


@contextmanager
def _opener(name: str) -> Iterator[OpenerDirector]:
    """An opener for http(s) alone, with a total time limit.

    A socket's timeout starts afresh with each byte, so a timer hangs up on a server that drips.
    """
    transport = _Transport()
    opener = OpenerDirector()
    opener.add_handler(ProxyHandler())
    opener.add_handler(transport)
    timer = threading.Timer(limits.DOWNLOAD_SECONDS, transport.hang_up)
    timer.daemon = True
    timer.start()
    try:
        yield opener
    finally:
        timer.cancel()
        if transport.hung_up:  # also without an error: a body of unstated length just ends
            cause = f"the download took longer than the limit of {limits.DOWNLOAD_SECONDS:g} s"
            raise refusal(name, cause, "download the file yourself and pass the path")


class _Transport(HTTPHandler, HTTPSHandler):
    """urllib's http(s) transport, keeping its sockets where another thread can shut them."""

    def __init__(self) -> None:
        super().__init__()
        self.hung_up = False
        self._sockets: list[socket.socket] = []

    def do_open(self, http_class: Any, req: Request, **options: Any) -> HTTPResponse:
        transport = self

        class Connection(http_class):  # type: ignore[misc]
            def connect(self) -> None:
                super().connect()
                transport._sockets.append(self.sock)
                if transport.hung_up:
                    raise TimeoutError

        return super().do_open(Connection, req, **options)

    def hang_up(self) -> None:
        self.hung_up = True
        for sock in self._sockets:
            with suppress(OSError):  # already closed
                sock.shutdown(socket.SHUT_RDWR)
