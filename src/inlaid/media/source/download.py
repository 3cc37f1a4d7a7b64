"""Downloads an http(s) URL within limits of size, time and redirects."""

import base64
import socket
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.error import URLError
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit, urlunsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

from inlaid import cancellation
from inlaid.media import limits
from inlaid.media.errors import input_error, reason
from inlaid.media.source.content import CHUNK_BYTES, Content

_REDIRECT_STATUSES = {301, 302, 303, 307, 308}


@dataclass(frozen=True)
class Rules:
    """The limits of one download, and the addresses that it may reach."""

    most_bytes: int
    seconds: float
    redirects: int
    # Asked with a host and one of its addresses, before connecting to that very address.
    may_reach: Callable[[str, str], bool] | None = None


def download(url: str, name: str, rules: Rules | None = None) -> Content:
    """Fetch a URL. `name` is what messages call it."""
    rules = rules or Rules(limits.STREAM_BYTES, limits.DOWNLOAD_SECONDS, limits.REDIRECTS)
    transport = _Transport(name, rules)
    try:
        # A socket's timeout starts afresh with each byte, so the total time is limited here.
        return cancellation.call_blocking(
            lambda: _fetch(transport, url, name, rules), rules.seconds
        )
    except TimeoutError:
        cause = f"the download took longer than the limit of {rules.seconds:g} s"
        raise input_error(name, cause, "download the file yourself and pass the path") from None
    finally:
        transport.hang_up()


def _fetch(transport: "_Transport", url: str, name: str, rules: Rules) -> Content:
    opener = OpenerDirector()  # It opens only http(s), since it has no other handler.
    if not rules.may_reach:  # A proxy would connect to addresses that cannot be checked.
        opener.add_handler(ProxyHandler())
    opener.add_handler(transport)
    try:
        with _follow(opener, url, name, rules) as response:
            return Content.spool(name, _body(response, name, rules))
    except (OSError, HTTPException, ValueError, OverflowError) as error:
        cause = reason(error.__context__ or error if isinstance(error, URLError) else error)
        raise input_error(name, f"cannot be downloaded ({cause})", "check the URL") from error


def _follow(opener: OpenerDirector, url: str, name: str, rules: Rules) -> HTTPResponse:
    """Follow redirects to the final response. Every URL that is visited passes through here."""
    for _ in range(rules.redirects + 1):
        if urlsplit(url).scheme not in ("http", "https"):
            raise input_error(name, "redirects away from http(s)", "pass a direct link")
        response: HTTPResponse = opener.open(_request(url), timeout=limits.SILENT_SERVER_SECONDS)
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
    """Build a request from any URL that a browser takes: spaces, any script, `user:password@`."""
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
        if not (chunk := response.read(CHUNK_BYTES)):
            break
        size += len(chunk)
        yield chunk
    else:
        cause = f"is larger than the limit of {rules.most_bytes:,} bytes"
        raise input_error(name, cause, "pass a smaller file, or a path")
    if response.length:
        raise input_error(name, f"the download ended {response.length:,} bytes early", "try again")


class _Transport(HTTPHandler, HTTPSHandler):
    """urllib's http(s) transport, which checks addresses and lets another thread hang up."""

    def __init__(self, name: str, rules: Rules) -> None:
        super().__init__()
        self._name = name
        self._may_reach = rules.may_reach
        self._socket: socket.socket | None = None
        self.has_hung_up = False

    def do_open(self, http_class: Any, req: Request, **options: Any) -> HTTPResponse:
        def make_connection(host: str, **arguments: Any) -> HTTPConnection:
            kind = _SecureConnection if http_class is HTTPSConnection else _Connection
            connection = kind(host, **arguments)
            connection.transport = self
            return connection

        return super().do_open(make_connection, req, **options)

    def resolve(self, host: str, port: int) -> list[str]:
        """The host's addresses. Raises `InputError` unless the rules allow every one."""
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        if self._may_reach and not all(self._may_reach(host, address) for address in addresses):
            cause = "leads to a loopback, private or link-local address"
            raise input_error(self._name, cause, "send it as a data URL, or have its host allowed")
        return addresses

    def register(self, connected: socket.socket) -> None:
        """Keep hold of the newest connection. TLS takes over `connected`, so hold a duplicate."""
        earlier, self._socket = self._socket, connected.dup()
        if earlier:
            earlier.close()
        if self.has_hung_up:
            self.hang_up()

    def hang_up(self) -> None:
        """Shut the connection, and any that is made later."""
        self.has_hung_up = True
        if connected := self._socket:
            with suppress(OSError), connected:  # The server may have hung up first.
                connected.shutdown(socket.SHUT_RDWR)


class _Connection(HTTPConnection):
    """Connects to the very addresses that were checked: a second look-up might give others."""

    transport: _Transport

    def connect(self) -> None:
        host = self.host
        addresses = self.transport.resolve(host, self.port)
        for number, address in enumerate(addresses, 1):
            self.host = address
            try:
                super().connect()
                break
            except OSError:
                if number == len(addresses) or self.transport.has_hung_up:
                    raise
        self.host = host  # The certificate is checked against the name.
        self.transport.register(self.sock)


class _SecureConnection(HTTPSConnection, _Connection):
    """Adds TLS to the socket that `_Connection` connects."""
