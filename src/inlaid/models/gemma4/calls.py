"""Gemma 4's calls: like JSON, but with bare keys, and strings between tokens, without escapes."""

import json
import re
from collections.abc import Mapping
from typing import Any

from inlaid.errors import InputError
from inlaid.prompt import ToolCallFormat
from inlaid.prompt.call_format import Call, RuleWriter
from inlaid.prompt.outlines import Outline

QUOTE = '<|"|>'
MAX_COUNTED_ITEMS = 100
_CALL = re.compile(r"\s*call:([^{\s]+)\s*(\{.*\})\s*", re.DOTALL)
_KEY = re.compile(r"(?<=[{,])([^{}\[\],:]+):")
_NONE = re.compile(r"(?<![^:,\[])None(?![^,\]}])")  # As the template writes a null.
_SCALARS = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": r"/-?(0|[1-9][0-9]{0,18})/",
    "number": r"/-?(0|[1-9][0-9]{0,18})(\.[0-9]{1,18})?([eE][+-]?[0-9]{1,2})?/",
}


class GemmaFormat(ToolCallFormat):
    writes_json = False

    def spell(self, name: str, arguments: object) -> str:
        return f"call:{name}{_spelled(arguments)}"

    def parse(self, body: str, parameters: Mapping[str, object]) -> list[Call]:
        if not (call := _CALL.fullmatch(body)) or call[1] not in parameters:
            return []
        pieces = call[2].split(QUOTE)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = (_KEY.sub(_quoted_key, _NONE.sub("null", piece)) for piece in pieces[::2])
        try:  # `int` refuses NaN and Infinity.
            return [(call[1], json.loads("".join(pieces), parse_constant=int))]
        except (ValueError, RecursionError):
            return []

    def around_arguments(self, name: str) -> tuple[str, str]:
        return f"call:{name}", ""

    def arguments_rule(self, schema: Mapping[str, Any], writer: RuleWriter) -> str:
        return _Rules(writer).of(Outline(schema))


def _quoted_key(key: re.Match[str]) -> str:
    return f"{json.dumps(key[1].strip())}:"


def _spelled(value: object) -> str:
    match value:
        case str():
            return f"{QUOTE}{value}{QUOTE}"
        case Mapping():
            return f"{{{','.join(f'{key}:{_spelled(value[key])}' for key in sorted(value))}}}"
        case list() | tuple():
            return f"[{','.join(map(_spelled, value))}]"
    return json.dumps(value)


class _Rules:
    """Writes a rule for each part of a schema, once, so that a schema may refer to itself."""

    def __init__(self, writer: RuleWriter) -> None:
        self._writer, self._quote = writer, writer.literal(QUOTE)
        self._names: dict[int, str] = {}

    def of(self, outline: Outline) -> str:
        key = id(outline.node) if outline.node else 0
        if key not in self._names:
            self._names[key] = name = self._writer.reserve()
            self._writer.define(name, " | ".join(self._alternatives(outline)))
        return self._names[key]

    def _alternatives(self, outline: Outline) -> list[str]:
        if (choices := outline.choices()) is not None:
            pieces = (_spelled(value).split(QUOTE) for value in choices)
            return [f" {self._quote} ".join(map(json.dumps, own)) for own in pieces]
        others = {"string": self._string, "array": self._array, "object": self._object}
        types = sorted(outline.types() or {*_SCALARS, *others})
        if unknown := [name for name in types if name not in _SCALARS and name not in others]:
            raise InputError(
                f"the tools' parameters cannot be enforced: {unknown[0]!r:.40} is no JSON type"
            )
        return [_SCALARS.get(name) or others[name](outline) for name in types]

    def _string(self, outline: Outline) -> str:
        may_be_empty = "" if outline.limit("minLength") else "?"
        return f"{self._quote} /{outline.any_text(least=1)}/{may_be_empty} {self._quote}"

    def _array(self, outline: Outline) -> str:
        item, most = self.of(outline.inner("items")), outline.limit("maxItems")
        least = min(outline.limit("minItems") or 0, MAX_COUNTED_ITEMS)
        if most == 0:
            return '"[]"'
        bound = most - 1 if most and most <= MAX_COUNTED_ITEMS else ""
        further = f'("," {item}){{{max(least - 1, 0)},{bound}}}' if bound != 0 else ""
        return f'"[" ({item} {further}){"" if least else "?"} "]"'

    def _object(self, outline: Outline) -> str:
        """Fields come in alphabetical order, as the template writes them."""
        fields, required = outline.fields(), outline.required()
        if not fields and outline.node.get("additionalProperties") is not False:
            entry = rf"/[\w.-]{{1,64}}:/ {self.of(outline.inner('additionalProperties'))}"
            return f'"{{" ({entry} ("," {entry})*)? "}}"'
        # From the last field back: the rest if nothing has been written yet, and after a field.
        first = later = '"}"'
        for key in sorted(fields, key=str.lower, reverse=True):
            entry = f"{json.dumps(key + ':')} {self.of(fields[key])} {later}"
            skips = key not in required
            first = self._writer.rule(entry + f" | {first}" * skips)
            later = self._writer.rule(f'"," {entry}' + f" | {later}" * skips)
        return f'"{{" {first}'


GEMMA = GemmaFormat(
    template_holds=("<|tool_call>",),
    thinking=("<|channel>", "<channel|>"),
    thinking_label="thought\n",
    call=("<|tool_call>", "<tool_call|>"),
    text_precedes_calls=True,
    quote=QUOTE,
)
