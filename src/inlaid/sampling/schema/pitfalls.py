"""Values that fit their format, but that a type which writes that format may still refuse.

One schema stands for several types: pydantic's `Base64Str` and `Base64Bytes`, or zod's `url()` and
`httpUrl()`. Ruling such values out would bend answers that are right, so they get a warning.
"""

import json
import re
from base64 import urlsafe_b64decode
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

_DOMAIN = re.compile(r"(?=.{1,253}$)(?:(?!..--)(?!-)[a-z0-9-]{1,63}(?<!-)\.)+[a-z]{2,63}", re.I)
_RESERVED_DOMAINS = (".arpa", ".invalid", ".local", ".localhost", ".onion", ".test")


class Pitfall(NamedTuple):
    is_safe: Callable[[Any], object]  # It may raise `ValueError` to say no.
    reason: str
    kind: type = str
    only_zod: bool = False


def _is_web_address(text: str) -> bool:
    parts = urlsplit(text)
    is_web = parts.scheme in ("http", "https") and parts.port != 0  # A bad port raises.
    return is_web and bool(_DOMAIN.fullmatch(parts.hostname or ""))


def _is_deliverable(text: str) -> bool:
    address = text.rpartition("<")[2].removesuffix(">")
    local, _, domain = address.lower().rpartition("@")
    fits = len(local) <= 64 and len(address) <= 254
    return fits and bool(_DOMAIN.fullmatch(domain)) and not domain.endswith(_RESERVED_DOMAINS)


def _decoded(text: str) -> str:
    return urlsafe_b64decode(text + "==").decode()


def _is_jwt(text: str) -> bool:
    header = json.loads(_decoded(text.partition(".")[0]))
    return isinstance(header, dict) and "alg" in header and header.get("typ", "JWT") == "JWT"


# By format, or by the pattern that a library writes in place of one.
PITFALLS = {
    **dict.fromkeys(("uri", "url", "iri"), Pitfall(_is_web_address, "is no plain web address")),
    **dict.fromkeys(
        ("email", "idn-email", "name-email"),
        Pitfall(_is_deliverable, "is too long for an address, or in a reserved domain"),
    ),
    **dict.fromkeys(
        ("base64", "base64url"),
        Pitfall(lambda text: _decoded(text) is not None, "does not decode to UTF-8 text"),
    ),
    **dict.fromkeys(
        ("file-path", "directory-path"), Pitfall(lambda _: False, "was not checked to exist")
    ),
    "multi-host-uri": Pitfall(lambda _: False, "has a scheme that the schema does not name"),
    "duration": Pitfall(lambda text: not re.search("[0-9]{7}", text), "has a very large number"),
    "int32": Pitfall(lambda number: -(2**31) <= number < 2**31, "is beyond 32 bits", int),
    "int64": Pitfall(lambda number: -(2**63) <= number < 2**63, "is beyond 64 bits", int),
    "time": Pitfall(lambda _: False, "has a zone, unlike zod 3's time()", only_zod=True),
    "date-time": Pitfall(
        lambda text: text.endswith("Z"), "has an offset, unlike zod 3's datetime()", only_zod=True
    ),
    r"^[A-Za-z0-9-_]+\.[A-Za-z0-9-_]+\.[A-Za-z0-9-_]*$": Pitfall(_is_jwt, "has no JWT header"),
}


def pitfalls_for(given: Mapping[str, Any]) -> Mapping[str, Pitfall]:
    """pydantic gives a schema a title and never a `$schema`. zod does the opposite."""
    is_pydantics = "title" in given and "$schema" not in given
    return {key: p for key, p in PITFALLS.items() if not (is_pydantics and p.only_zod)}


def key_of(node: Mapping[str, Any]) -> str | None:
    """A node's key in `PITFALLS`. Listed values are safe, and a pattern overrules a format."""
    return None if node.keys() & {"const", "enum"} else node.get("pattern", node.get("format"))


def falls_into(pitfall: Pitfall, value: object) -> bool:
    try:
        return isinstance(value, pitfall.kind) and not pitfall.is_safe(value)
    except ValueError:
        return True
