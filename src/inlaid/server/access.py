"""Who may use the server. A web page must not be able to drive one on the visitor's machine."""

import hmac
import ipaddress
import re
import socket

from starlette.datastructures import Headers

from inlaid.server.errors import ApiError
from inlaid.server.settings import Settings

OPEN_PATHS = ("/", "/health", "/openapi.json")


class Access:
    """Checks a request's Host, Origin and API key."""

    def __init__(self, settings: Settings) -> None:
        names = ["localhost", socket.gethostname(), settings.host, *settings.allowed_hosts]
        self._hosts = {_without_port(name.lower()) for name in names}
        self._origins = settings.allowed_origins
        self._key = settings.api_key

    def check(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        if not self._is_ours(host):
            raise ApiError(403, "this Host is not the server's; to add it, use --allow-host")
        own = (f"http://{host}", f"https://{host}")
        if origin is not None and origin not in (*own, *self._origins) and "*" not in self._origins:
            raise ApiError(
                403, "pages of this Origin may not call; to let them, use --allow-origin"
            )
        if self._key and path not in OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.encode("latin-1").strip(), self._key.encode())
            if scheme.lower() != "bearer" or not matches:
                raise ApiError(
                    401,
                    "the API key is wrong or missing; send it as 'Authorization: Bearer KEY'",
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    def _is_ours(self, host: str) -> bool:
        """Whether a Host header names this server. DNS rebinding needs a name, so any IP passes."""
        name = _without_port(host)
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._hosts or "*" in self._hosts
        return True


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")
