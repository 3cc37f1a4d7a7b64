"""Patterns for the string formats that pydantic and zod name.

A pattern may leave out rare spellings of its format, but allows nothing outside the format.
"""

# llguidance has these itself.
BUILT_IN = {
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
}
# These say what a string is for, and allow any.
ANY_TEXT = {
    *("binary", "password", "path", "file-path", "directory-path", "textarea", "unknown"),
    *("int32", "int64", "float", "double"),
}

_HEX = "[0-9a-fA-F]"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    """From `least` to `most` groups of an IPv6 address."""
    run = f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}})" if most else ""
    return f"{run}?" if run and not least else run


_SHORTENED = [f"{_groups(before, before)}::{_groups(0, 7 - before)}" for before in range(8)]
_IPV6 = f"(?:{'|'.join([_groups(8, 8), *_SHORTENED])})"
_INTERFACE4 = f"{_IPV4}(?:/(?:3[0-2]|[12]?[0-9]))?"
_INTERFACE6 = f"{_IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"


def _network4(prefix: int) -> str:
    """An IPv4 network has no bit set after its prefix."""
    whole, bits = divmod(prefix, 8)
    partial = f"(?:{'|'.join(map(str, range(0, 256, 256 >> bits)))})"
    return r"\.".join(([_BYTE] * whole + [partial] + ["0"] * 3)[:4]) + f"/{prefix}"


_NETWORK4 = "|".join([_IPV4, *map(_network4, range(33))])
# Prefixes end at a group's end; 2001:db8::/32 and the like.
_NETWORK6 = "|".join([f"{_IPV6}(?:/128)?", *(f"{_groups(0, n)}::/{16 * n}" for n in range(8))])

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
_DAY += "|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_HOUR = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_LOCAL_TIME = rf"{_HOUR}:[0-5][0-9](?:\.[0-9]+)?"
_TIME = f"{_LOCAL_TIME}(?:Z|[+-]{_HOUR})"

_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_EMAIL = rf"[a-zA-Z0-9_+'-]*[a-zA-Z0-9_](?:\.[a-zA-Z0-9_+-]+)*@(?:{_LABEL}\.)+[a-zA-Z]{{2,}}"
_URI_TEXT = "(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_URI_REFERENCE = f"{_URI_TEXT}(?:#{_URI_TEXT})?"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"


def _base64(letter: str) -> str:
    return f"(?:{letter}{{4}})*(?:{letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: object, variant: str = "[89abAB]") -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


_WHOLE = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "date-time-local": f"{_DATE}T{_LOCAL_TIME}",
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "name-email": f"{_EMAIL}|[a-zA-Z]+(?: [a-zA-Z]+)* <{_EMAIL}>",
    "idn-hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _INTERFACE4,
    "ipv6interface": _INTERFACE6,
    "ipvanyinterface": f"{_INTERFACE4}|{_INTERFACE6}",
    "ipv4network": _NETWORK4,
    "ipv6network": _NETWORK6,
    "ipvanynetwork": f"{_NETWORK4}|{_NETWORK6}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version) for version in range(1, 9)},
    "base64": _base64("[A-Za-z0-9+/]"),
    "byte": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    "decimal": r"-?[0-9]+(?:\.[0-9]+)?",
    **dict.fromkeys(("uri-reference", "iri-reference"), _URI_REFERENCE),
    **dict.fromkeys(("url", "iri", "multi-host-uri"), f"[a-z][a-z0-9+.-]*://{_URI_REFERENCE}"),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
}
PATTERNS = {name: f"^(?:{pattern})$" for name, pattern in _WHOLE.items()}

# Patterns that allow more than their type does, and what is enforced in their place.
_BYTE_SIZE = r"^[0-9]{1,20}(?:\.[0-9]+)? ?(?:[kKmMgGtTpPeE]|(?:[kKmMgGtTpPeE]i?)?(?:[bB]|bit))?$"
NARROWED = {r"^\s*(\d*\.?\d+)\s*(\w+)?": _BYTE_SIZE}  # pydantic's ByteSize.

# An object's keys are strings, so a key of another type is its JSON text.
KEY_PATTERNS = {
    "integer": "^(?:0|-?[1-9][0-9]*)$",
    "number": r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?$",
}
