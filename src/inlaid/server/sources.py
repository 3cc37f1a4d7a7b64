"""Which media a client may make the server read."""

import ipaddress
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from inlaid.errors import InputError
from inlaid.media.source import name_of
from inlaid.media.source.download import Rules, download
from inlaid.server.settings import Settings

MAX_REDIRECTS = 5
# No picture or sound is under 40 characters of base64, and most paths of these characters are.
_BARE_BASE64 = re.compile(r"[\w+/=\s-]{40,}", re.ASCII)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64 else None
        if inner := ip.ipv4_mapped or ip.sixtofour or translated:
            return is_public(str(inner))
        if ip not in _GLOBAL_UNICAST:
            return False
    return ip.is_global and not ip.is_multicast


class Sources:
    def __init__(self, settings: Settings) -> None:
        for host in settings.media_hosts:
            if "/" in host or "]:" in host or host.count(":") == 1:
                raise InputError(
                    f"--allow-media-host takes a name or an address alone, not {host!r}; "
                    "all of its ports are then allowed"
                )
        self._settings = settings
        self._hosts = {host.lower().strip("[]") for host in settings.media_hosts}
        self._folder = settings.media_folder and settings.media_folder.resolve()

    def resolve(self, url: str, room: int, seconds: float) -> object:
        """Turn a client's URL into a source for the engine. A download may take `room` bytes."""
        start = url[:1024].lstrip().lower()
        if start.startswith("data:"):
            return url
        if start.startswith(("http://", "https://")):
            rules = Rules(room, seconds, MAX_REDIRECTS, self._may_reach)
            return download(url.strip(), name_of(url, "media"), rules)
        if path := self._allowed_file(url):
            return path
        if _BARE_BASE64.fullmatch(url, 0, 1024):
            return f"data:;base64,{url}"
        raise InputError(
            "media must be a data URL, base64 or an http(s) URL; a local path is read only if it "
            "names a file inside --allow-media-folder"
        )

    def _may_reach(self, host: str, address: str) -> bool:
        return host.lower() in self._hosts or is_public(address)

    def _allowed_file(self, url: str) -> Path | None:
        if self._folder and len(url) < 4096:
            with suppress(OSError, ValueError, RuntimeError):
                name = url2pathname(urlsplit(url).path) if url.startswith("file:") else url
                path = self._folder / name
                if path.drive.startswith("\\") and path.drive != self._folder.drive:
                    return None  # To resolve a UNC path, Windows would log in to its host.
                path = path.resolve()  # Links are followed before the check.
                if path.is_relative_to(self._folder) and path.is_file():
                    return path
        return None
