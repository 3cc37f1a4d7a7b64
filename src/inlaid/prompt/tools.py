"""The tools on offer, and how they enter a conversation."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inlaid.errors import InputError
from inlaid.prompt.call_format import ToolCallFormat
from inlaid.prompt.messages import Message, Part, Verbatim
from inlaid.prompt.values import nests_beyond

MAX_TOOLS = 128
MAX_TOOL_NESTING = 200  # Well short of where the json module runs out of stack.

Tool = Mapping[str, Any]  # As in OpenAI's API.
ToolChoice = str | Mapping[str, Any] | None


@dataclass(frozen=True)
class Tools:
    offered: Sequence[Tool] = ()
    allowed: Sequence[Tool] = ()
    required: bool = False
    single: bool = False  # The answer ends with its first call.
    strict: bool = False  # A call that the model chooses to make must match its schema too.


def read_tools(tools: Sequence[Tool] | None, choice: ToolChoice, single: bool = False) -> Tools:
    if nests_beyond(tools, MAX_TOOL_NESTING):
        raise InputError(f"tools may nest {MAX_TOOL_NESTING} levels at most")
    try:
        offered = json.loads(json.dumps(tools or []))
        names = [tool["function"]["name"] for tool in offered]
        schemas = [tool["function"].get("parameters") or {} for tool in offered]
        valid = all(re.fullmatch(r"[\w.:-]{1,128}", name) for name in names)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        valid = False
    if not valid or not all(isinstance(schema, dict) for schema in schemas):
        raise InputError(
            "each of tools must be like {'type': 'function', 'function': {'name': 'a_name', "
            "'parameters': a JSON schema}}"
        )
    if len(names) > MAX_TOOLS or len(set(names)) < len(names):
        raise InputError(f"tools may hold up to {MAX_TOOLS} functions, each with its own name")

    strict = any([tool["function"].pop("strict", False) for tool in offered])  # noqa: C419 (pops all)
    if choice == "none":
        return Tools()
    if choice in (None, "auto") or (choice == "required" and offered):
        return Tools(offered, offered, choice == "required", single, strict)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if isinstance(function, Mapping) and function.get("name") in names:
        return Tools(offered, [offered[names.index(function["name"])]], True, single)
    raise InputError("tool_choice must be 'auto', 'none', or with tools 'required' or one of them")


def with_tools_described(
    messages: list[Message], tools: Tools, call_format: ToolCallFormat
) -> list[Message]:
    instructions, first = call_format.describe(tools.offered), messages[0]
    if first.role != "system":
        return [Message("system", [instructions], plain=True), *messages]
    return [replace(first, parts=[*first.parts, f"\n{instructions}"]), *messages[1:]]


def with_calls_spelled(message: Message, call_format: ToolCallFormat) -> Message:
    """Writes a message's tool calls into its text, for a template that would leave them out."""
    if not message.calls:
        return message
    opening, closing = ("", "") if call_format.call_is_bare else call_format.call
    parts: list[Part] = []
    for function in (call["function"] for call in message.calls):
        body = call_format.spell(function["name"], function["arguments"])
        parts += [Verbatim(opening), body, Verbatim(closing)]
    return replace(message, parts=[*message.parts, *parts], fields=message.fields_without_calls())
