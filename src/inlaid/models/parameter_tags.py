"""Calls whose arguments each stand between tags, as Qwen3.5 and Qwen3-Coder write them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from inlaid.prompt import ToolCallFormat
from inlaid.prompt.call_format import Call, RuleWriter
from inlaid.prompt.outlines import Outline

_CALL = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
# A value may hold the closing tag, unless that is followed by what would follow the real one.
_ARGUMENT = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL
)
_CLOSING = "\n</parameter>\n"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The template writes these.


class ParameterTagFormat(ToolCallFormat):
    """Strings are bare and all else is JSON, so only the function's schema tells 1 from "1"."""

    writes_json = False

    def spell(self, name: str, arguments: object) -> str:
        given = arguments if isinstance(arguments, Mapping) else {}
        lines = (f"<parameter={key}>\n{_spelled(value)}{_CLOSING}" for key, value in given.items())
        return f"\n<function={name}>\n{''.join(lines)}</function>\n"

    def parse(self, body: str, parameters: Mapping[str, object]) -> list[Call]:
        if not (call := _CALL.fullmatch(body)) or call[1] not in parameters:
            return []
        fields = Outline(parameters[call[1]]).fields()
        arguments, text, at = {}, call[2].strip(), 0
        while found := _ARGUMENT.match(text, at):
            arguments[found[1]], at = _value(found[2], fields.get(found[1])), found.end()
        return [(call[1], arguments)] if at == len(text) else []

    def around_arguments(self, name: str) -> tuple[str, str]:
        return f"<function={name}>\n", "</function>"

    def arguments_rule(self, schema: Mapping[str, Any], writer: RuleWriter) -> str:
        outline, steps = Outline(schema), []
        required = outline.required()
        for key, field in outline.fields().items():
            opening = json.dumps(f"<parameter={key}>\n")
            step = f"({opening} {_value_rule(field, writer)})"
            steps.append(step if key in required else f"{step}?")
        return " ".join(steps) or '""'


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _value(text: str, field: Outline | None) -> object:
    types = field.types() if field else set()
    try:  # `int` refuses NaN and Infinity, which then stay text.
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text), parse_constant=int)
    except (ValueError, RecursionError):
        return text
    is_text = "string" in types and (isinstance(value, str) or not types & Outline.types_of(value))
    return text if is_text else value


def _value_rule(field: Outline, writer: RuleWriter) -> str:
    """A value and its closing tag."""
    if (choices := field.choices()) is not None:
        return f"({' | '.join(json.dumps(_spelled(value) + _CLOSING) for value in choices)})"
    if "string" in field.types() or not field.types():
        return writer.rule(f"/{field.any_text()}\\n<\\/parameter>\\n/", lazy=True)
    return f"{writer.json(field.document())} {json.dumps(_CLOSING)}"
