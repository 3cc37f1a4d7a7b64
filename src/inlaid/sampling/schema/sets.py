"""Keeps repeats out of an array with `uniqueItems`, where its schema lists the possible items.

No grammar can: it would need a rule for every subset. So this follows the answer byte by byte.
"""

import json
import re
from bisect import bisect_left
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from inlaid.sampling.schema.normalizing import Node, Schema

MAX_CHOICES = 10_000


@dataclass
class _Open:
    """An array or an object that has not been closed."""

    rules: list[dict[str, Any]]  # The schemas that it may be following.
    is_array: bool
    unused: list[bytes] | None = None  # A set's remaining items, as JSON, sorted.
    index: int = 0
    key: str = ""
    item: bytearray = field(default_factory=bytearray)  # Since the last comma.


class SetGuard:
    def __init__(self, schema: Schema, opening: str = "") -> None:
        """The JSON value that `schema` describes begins after the text `opening`."""
        self._schema = schema
        self._opening = opening.encode()
        self._before: bytes | None = b"" if opening else None  # The text, until `opening` is seen.
        self._stack: list[_Open] = []
        self._in_string = self._escaped = False

    def copy(self) -> "SetGuard":
        twin = copy(self)
        twin._stack = [replace(o, item=copy(o.item)) for o in self._stack]
        return twin

    @property
    def is_in_set(self) -> bool:
        return bool(self._stack) and self._stack[-1].unused is not None

    def allows(self, following: bytes) -> bool:
        """Whether the open set can still be completed without repeats after `following`."""
        top = self._stack[-1]
        text = bytes(top.item + following)
        return _fits(text.removeprefix(b" "), top.unused or [], is_first=not top.index)

    def add(self, text: bytes) -> None:
        if self._before is not None:
            before, found, text = (self._before + text).partition(self._opening)
            self._before = None if found else before[-len(self._opening) :]
        for byte in text:
            self._add_byte(chr(byte))

    def _add_byte(self, byte: str) -> None:
        top = self._stack[-1] if self._stack else None
        if self._in_string:
            self._in_string = self._escaped or byte != '"'
            self._escaped = byte == "\\" and not self._escaped
        elif byte == '"':
            self._in_string = True
        elif byte in "[{":
            self._open(is_array=byte == "[")
            return
        elif top and byte in "]}":
            self._stack.pop()
            return
        elif top and byte == ":":
            top.key = json.loads(top.item.decode(errors="replace"), strict=False)
        elif top and byte == ",":
            if top.unused:
                top.unused = _without(top.unused, bytes(top.item).strip())
            top.index, top.item = top.index + 1, bytearray()
            return
        if top:
            top.item.append(ord(byte))

    def _open(self, is_array: bool) -> None:
        outer = self._stack[-1] if self._stack else None
        nodes = [n for rule in outer.rules for n in _within(rule, outer)] if outer else None
        rules = list(self._schema.branches(*([self._schema.root] if nodes is None else nodes)))
        self._stack.append(_Open(rules, is_array, self._choices(rules) if is_array else None))

    def _choices(self, rules: list[dict[str, Any]]) -> list[bytes] | None:
        """The possible items, if every array that this may be is a set of listed scalars."""
        arrays = [rule for rule in rules if "array" in rule.get("type", ()) or "items" in rule]
        if not all(rule.get("uniqueItems") and "prefixItems" not in rule for rule in arrays):
            return None
        values = self._schema.choices(*(rule.get("items", {}) for rule in arrays)) or []
        if any(isinstance(value, list | dict | float) for value in values):
            return None  # These have several spellings.
        spelled = {json.dumps(value, ensure_ascii=False).encode() for value in values}
        return sorted(spelled) if 0 < len(spelled) <= MAX_CHOICES else None


def _within(rule: dict[str, Any], outer: _Open) -> list[Node]:
    """What `rule` may ask of the item or the property that is being written."""
    if outer.is_array:
        return rule.get("prefixItems", [])[outer.index :][:1] or [rule.get("items")]
    if outer.key in rule.get("properties", ()):
        return [rule["properties"][outer.key]]
    return [*rule.get("patternProperties", {}).values(), rule.get("additionalProperties")]


def _fits(text: bytes, unused: list[bytes], is_first: bool = False) -> bool:
    """Whether `text` begins the rest of a set whose items come from `unused`."""
    at = bisect_left(unused, text)
    if (is_first and text.startswith(b"]")) or (at < len(unused) and unused[at].startswith(text)):
        return True
    for end in re.finditer(rb"[,\]]", text):
        item, rest = text[: end.start()], text[end.end() :].removeprefix(b" ")
        if item in unused:
            return end[0] == b"]" or _fits(rest, _without(unused, item))
    return False


def _without(unused: list[bytes], item: bytes) -> list[bytes]:
    return [other for other in unused if other != item]
