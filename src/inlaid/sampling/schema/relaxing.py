"""Rewrites a schema in the keywords that llguidance enforces.

What it cannot enforce is left out, and the finished answer is then checked against the original.
"""

import json
import time
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import regex

from inlaid import cancellation, notices
from inlaid.errors import InputError, one_line
from inlaid.sampling.schema import formats, pitfalls
from inlaid.sampling.schema.normalizing import BOUNDS, Node, Schema, map_children
from inlaid.sampling.schema.patterns import LONG_TEXT, may_spell_out, without_look_around

UNENFORCED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("propertyNames", "contentMediaType", "contentSchema"),
}
COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
MAX_SECONDS = 3.0  # Of this thread's processor time.
HTTP_URL_LENGTH = 2083  # All that tells pydantic's HttpUrl from any other URI.
LONG_PATTERN = 2048  # A longer one is compiled only in the rehearsal.


@dataclass
class Relaxed:
    schema: Schema
    is_exact: bool = True  # It allows nothing that the original forbids.
    has_sets: bool = False
    may_be_costly: bool = False  # llguidance will multiply parts of it out, however short it is.
    may_spell_out: bool = False  # It may fix a long stretch of the answer.
    pitfalls: set[str] = field(default_factory=set)  # The keys of `PITFALLS` that it meets.


def relax(schema: Schema) -> Relaxed:
    return _Relaxer(schema).run()


class _Relaxer:
    def __init__(self, original: Schema) -> None:
        self._original = original
        self._result = Relaxed(original)
        self._definitions: dict[str, Node] = {}
        self._tags: dict[int, str] = {}  # The property that tells a member of a union apart.
        self._deadline = time.thread_time() + MAX_SECONDS

    def run(self) -> Relaxed:
        original = self._original
        for node in (original.root, *original.definitions.values()):
            self._find_tags(node)
        for name, node in original.definitions.items():
            self._definitions[name] = self._node(node)
        self._result.schema = Schema(self._node(original.root), self._definitions)
        return self._result

    def _find_tags(self, node: Node) -> None:
        """Notes each union's discriminator, which pydantic needs even where it has a default."""
        self._check_time()
        if not isinstance(node, dict):
            return
        if isinstance(tag := node.get("discriminator", {}).get("propertyName"), str):
            for member in self._original.branches(node):
                if tag in member.get("properties", ()):
                    self._tags[id(member)] = tag
        map_children(node, self._find_tags)

    def _node(self, given: Node) -> Node:
        self._check_time()
        if not isinstance(given, dict):
            return given
        if given.get("not") in ({}, True):
            return False
        result = self._result
        node = {k: v for k, v in given.items() if k not in {*UNENFORCED, "discriminator"}}
        if given.keys() & {*UNENFORCED, "oneOf"}:  # llguidance takes oneOf for anyOf.
            result.is_exact = False
        result.has_sets |= given.get("uniqueItems", False)
        if (key := pitfalls.key_of(given)) in pitfalls.PITFALLS:
            result.pitfalls.add(key)
        if (media := given.get("contentMediaType")) not in (None, "application/json", "text/plain"):
            _warn_unenforced("contentMediaType", media)
        combined = node.keys() & COMBINING
        result.may_be_costly |= bool(combined and len(node) > 1) or "patternProperties" in node
        result.may_be_costly |= len(node.get("allOf", ())) > 1

        node = map_children(node, self._node)
        if tag := self._tags.get(id(given)):
            node["required"] = [*node.get("required", ()), tag]
        self._keys(node, given.get("propertyNames"))
        self._counts(node)
        self._numbers(node)
        self._text(node, given)
        return node

    def _keys(self, node: dict[str, Any], names: Node) -> None:
        """Says by `properties` or `patternProperties` which keys `propertyNames` allows."""
        if patterns := node.get("patternProperties"):
            self._result.is_exact = False
            node["patternProperties"] = {
                usable[0]: value for p, value in patterns.items() if (usable := self._patterns(p))
            }
            # pydantic writes this for keys that must match, and says nothing of other keys.
            is_map = "type" in node and not node.keys() & {"properties", "required", *COMBINING}
            if is_map and node["patternProperties"]:
                node.setdefault("additionalProperties", False)
            return
        values = node.get("additionalProperties", True)
        if names is None or values is False:
            return
        if listed := self._original.choices(names):
            keys = [key if isinstance(key, str) else json.dumps(key) for key in listed]
            known = node.get("properties", {})
            values = self._define(values)  # Copies would multiply where such objects nest.
            node["properties"] = {key: known.get(key, values) for key in keys}
        elif pattern := self._key_pattern(names):
            node["patternProperties"] = {pattern: values}
        elif names is not False:
            return
        node["additionalProperties"] = False

    def _define(self, node: Node) -> Node:
        name = f"values{len(self._definitions)}"
        self._definitions[name] = node
        return {"$ref": f"#/$defs/{name}"}

    def _key_pattern(self, names: Node) -> str | None:
        branches = [b for b in self._original.branches(names) if not b.keys() & COMBINING]
        if len(branches) != 1:
            return None
        (rule,) = branches
        pattern = rule.get("pattern") or formats.PATTERNS.get(rule.get("format", ""))
        pattern = pattern or formats.KEY_PATTERNS.get(str(rule.get("type")))
        if not pattern and rule.keys() & {"minLength", "maxLength"}:
            pattern = f"^(?s:.{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}})$"
        return next(iter(self._patterns(pattern)), None) if pattern else None

    def _counts(self, node: dict[str, Any]) -> None:
        """Relaxes `minProperties` and `maxProperties`. Of optional properties, llguidance can count
        only to one, and only in a closed object."""
        if not node.keys() & {"minProperties", "maxProperties"}:
            return
        required = set(map(str, node.get("required", ())))
        names = node.get("properties", {}).keys()
        is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
        if is_closed and node.get("minProperties", 0) >= len(names):
            node["required"] = [*node.get("required", ()), *names]
        elif names - required:
            least = node.get("minProperties", 0) - len(required)
            if not is_closed or least > 1:
                self._leave_out(node, "minProperties")
            if not is_closed or node.get("maxProperties") != len(required) + 1:
                self._leave_out(node, "maxProperties")
            if is_closed and least > 1:
                node["minProperties"] = len(required) + 1
            self._result.may_be_costly = True  # It writes the object out once for each property.

    def _numbers(self, node: dict[str, Any]) -> None:
        for keyword in (*BOUNDS, "multipleOf"):
            if keyword in node and not _compiles("number", keyword, node[keyword]):
                self._leave_out(node, keyword)

    def _text(self, node: dict[str, Any], original: Node) -> None:
        name, encoding = node.pop("format", ""), node.pop("contentEncoding", "")
        given = node.pop("pattern", None)
        if given is None and (name, node.get("maxLength")) == ("uri", HTTP_URL_LENGTH):
            given = "^https?://[a-zA-Z0-9]"
        kinds = node.get("type", "string")
        if "string" not in ([kinds] if isinstance(kinds, str) else kinds):
            return
        patterns = [] if given is None else self._patterns(formats.NARROWED.get(given, given))
        self._result.may_spell_out |= node.get("minLength", 0) > LONG_TEXT
        branches = list(self._original.branches(original)) if name or encoding else []
        # Listed values, or a pattern that is anchored at its end, say what a format means.
        is_defined = any(
            b.keys() & {"const", "enum"} or "$" in b.get("pattern", "") for b in branches
        )
        is_open = not is_defined and not node.keys() & COMBINING
        known = formats.PATTERNS.get(name) or formats.PATTERNS.get(encoding)
        if name in formats.BUILT_IN and not (known and is_open and given is None):
            node["format"] = name
        elif known and is_open:
            patterns.append(known)
        if patterns:
            node["pattern"] = patterns[0]
        if patterns[1:]:
            node["allOf"] = [*node.get("allOf", ()), *({"pattern": p} for p in patterns[1:])]
        if patterns and (patterns != [given] or "format" in node):
            self._keep_compilable(node)

        if is_defined or "format" in node:
            return
        if known or name in formats.BUILT_IN:
            kept = [{"pattern": node.get("pattern", "")}, *node.get("allOf", ())]
            if {"pattern": known} not in kept:
                _warn_unenforced("format", name or encoding, "is too much beside its other rules")
        elif not any("pattern" in branch for branch in branches):
            if name and name not in formats.ANY_TEXT:
                _warn_unenforced("format", name)
            elif encoding not in ("", "7bit", "8bit", "binary"):
                _warn_unenforced("contentEncoding", encoding)

    def _keep_compilable(self, node: dict[str, Any]) -> None:
        """Drops a string's constraints, least needed first, until llguidance takes the rest."""
        keywords = ("pattern", "format", "minLength", "maxLength")
        extra = [p for p in node.get("allOf", ()) if isinstance(p, dict) and [*p] == ["pattern"]]
        for optional in ("allOf", "format", "maxLength", "minLength"):
            rule = {k: node[k] for k in keywords if k in node} | {"allOf": extra}
            if len(rule) + len(extra) == 2 or len(text := json.dumps(rule)) > 2 * LONG_PATTERN:
                return
            if _compiles_text(f'{{"type": "string", {text[1:]}'):
                return
            if optional == "allOf" and extra:
                node["allOf"], extra = [p for p in node["allOf"] if p not in extra], []
            elif optional != "allOf":
                self._leave_out(node, optional)

    def _patterns(self, pattern: str) -> list[str]:
        """Patterns that llguidance takes, to be matched together in place of `pattern`."""
        self._check_time()
        self._result.may_spell_out |= may_spell_out(pattern)
        rewritten = without_look_around(pattern)
        if len(pattern) > LONG_PATTERN:
            self._result.may_be_costly = True
            usable = rewritten
        else:
            usable = [p for p in rewritten if _compiles("string", "pattern", p)]
        if not usable and not may_spell_out(pattern):
            try:
                regex.compile(pattern)
            except (regex.error, RecursionError) as error:
                raise InputError(
                    f"the schema's pattern {pattern!r:.80} cannot be read: {one_line(error)}"
                ) from None
        self._result.is_exact &= usable == [pattern]
        return usable

    def _leave_out(self, node: dict[str, Any], keyword: str) -> None:
        if node.pop(keyword, None) is not None:
            self._result.is_exact = False

    def _check_time(self) -> None:
        cancellation.check()
        if time.thread_time() > self._deadline:
            raise InputError("the schema takes too long to compile; make it smaller")


def _warn_unenforced(keyword: str, value: object, cause: str = "is not known") -> None:
    notices.warn(
        f"the schema's {keyword} {value!r:.40} {cause}, so it is not enforced; "
        "give one pattern that says all of it"
    )


def _compiles(kind: str, keyword: str, value: object) -> bool:
    return _compiles_text(json.dumps({"type": kind, keyword: value}))


@lru_cache(maxsize=1024)
def _compiles_text(schema: str) -> bool:
    """Asks llguidance about a few short keywords, which are too small to do it any harm."""
    from llguidance import LLMatcher

    return not LLMatcher.validate_grammar(f"start: %json {schema}")
