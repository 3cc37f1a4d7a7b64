"""How a model writes its tool calls, and marks the thinking that comes before them."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from inlaid.errors import InputError

Markers = tuple[str, str]  # An opening and a closing marker. "" closes at the end of the answer.
Call = tuple[str, dict[str, Any]]  # A function's name and its arguments.


class RuleWriter:
    """Gathers a grammar's rules, in llguidance's Lark syntax. `rule` and `json` return a name."""

    def __init__(self, literal: Callable[[str], str], style: Mapping[str, Any]) -> None:
        self.literal = literal  # Writes a text that may be a control token.
        self.rules: list[str] = []
        self._style, self._count = style, 0

    def reserve(self) -> str:
        """A new name for `define`, so that a rule may refer to itself."""
        self._count += 1
        return f"part_{self._count}"

    def define(self, name: str, body: str, lazy: bool = False) -> None:
        """A `lazy` rule is one regular expression, which ends as soon as it has matched."""
        self.rules.append(f"{name}{'[lazy]' * lazy}: {body}")

    def rule(self, body: str, lazy: bool = False) -> str:
        self.define(name := self.reserve(), body, lazy)
        return name

    def json_body(self, schema: Mapping[str, Any]) -> str:
        return f"%json {json.dumps({**schema, 'x-guidance': self._style})}"

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(self.json_body(schema))


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls written as JSON between markers. The defaults serve a template without tools.

    Another format overrides `spell`, `parse`, and `body_rule` or `around_arguments`. If its
    arguments are not JSON either, it overrides `writes_json` and `arguments_rule` too.
    """

    writes_json: ClassVar[bool] = True
    thinking: Markers | None = None
    after_thinking: str = ""  # What the model writes between its thinking and its answer.
    call: Markers = ("<tool_call>", "</tool_call>")
    call_is_bare: bool = False  # The opening marker is the start of the call's own JSON.
    stray_opening: str = ""  # What the model sometimes writes in place of the opening marker.
    calls_are_listed: bool = False  # One pair of markers holds a JSON list of calls.
    call_is_named: bool = False  # The function's name also stands before the opening marker.
    text_opening: str = ""  # A control token that must come before plain text.
    arguments_key: str = "arguments"
    template_knows_tools: bool = False  # If not, the tools are described in the system message.
    end_after_call: str = ""  # A control token that ends the answer, beside the usual ones.
    template_holds: tuple[str, ...] = ()  # A chat template with all of these uses this format.
    thinking_label: str = ""  # What follows the opening marker, and is no part of the thinking.
    text_precedes_calls: bool = False  # Its templates would put a message's text after its calls.
    quote: str = ""  # A control token that stands around strings in a call.
    # Each thought, text and call is a message of its own, and they may come in any order.
    parts_are_messages: bool = False

    def call_openings(self, names: Sequence[str]) -> list[str]:
        """Every way in which the model may begin a call of one of these functions."""
        named = [name + self.call[0] for name in names if self.call_is_named]
        return [opening for opening in (self.call[0], self.stray_opening, *named) if opening]

    def describe(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Instructions for a model whose template does not present tools."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.spell("the function", {"a parameter": "its value"})
        return (
            f"You may call these functions:\n{listing}\n"
            f"To call one, write {self.call[0]}{example}{self.call[1]}"
        )

    def spell(self, name: str, arguments: object) -> str:
        """A call's body: the text between its markers."""
        call = {"name": name, self.arguments_key: arguments}
        try:
            return json.dumps([call] if self.calls_are_listed else call, ensure_ascii=False)
        except TypeError as error:
            raise InputError(f"the arguments of a call of {name} are not JSON: {error}") from None

    def parse(self, body: str, parameters: Mapping[str, object]) -> list[Call]:
        """The calls in a body, or none if any is malformed or names an unknown function.

        `parameters` has each function's schema, for a format whose values do not show their types.
        """
        try:
            parsed = json.loads(body)
            calls = [
                (call["name"], call.get(self.arguments_key, {}))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
            is_valid = all(name in parameters and isinstance(a, dict) for name, a in calls)
        except (ValueError, LookupError, TypeError, RecursionError):
            return []
        return calls if is_valid else []

    def body_rule(self, name: str, arguments_rule: str, opened: bool) -> str:
        """A call's body in llguidance's Lark syntax. If `opened`, the model chose to call."""
        before, after = self.around_arguments(name)
        return f"{json.dumps(before)} {arguments_rule} {json.dumps(after)}"

    def arguments_rule(self, schema: Mapping[str, Any], writer: RuleWriter) -> str:
        """The body of the rule for arguments that have this schema."""
        return writer.json_body(schema)

    def around_arguments(self, name: str) -> tuple[str, str]:
        """The parts of a call's body before and after its arguments."""
        before, _, after = self.spell(name, None).rpartition("null")
        return before, after


def choose_format(template: str, formats: Iterable[ToolCallFormat]) -> ToolCallFormat:
    """The first of `formats` that a chat template uses, or else the default format.

    A format without thinking markers of its own gets `<think>` if the template has that.
    """
    used = next((f for f in formats if all(text in template for text in f.template_holds)), None)
    chosen = replace(used, template_knows_tools="tools" in template) if used else ToolCallFormat()
    if not chosen.thinking and "<think>" in template:
        return replace(chosen, thinking=("<think>", "</think>"), after_thinking="\n\n")
    return chosen
