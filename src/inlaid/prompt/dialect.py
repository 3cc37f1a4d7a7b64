"""How a model marks its thinking and its tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Markers = tuple[str, str]  # What opens, and what closes. "" for the end of the answer.


@dataclass(frozen=True)
class Dialect:
    thinking: Markers | None = None
    after_thinking: str = ""  # What the model writes before it goes on.
    call: Markers = ("<tool_call>", "</tool_call>")
    # Where a call is bare JSON, its opening marker is part of it.
    call_is_bare: bool = False
    stray_opening: str = ""  # What the model sometimes writes in place of the opening marker.
    calls_are_listed: bool = False
    call_is_named: bool = False  # The function's name also stands before the opening marker.
    text_opening: str = ""  # A control token that must come before plain text.
    arguments_key: str = "arguments"
    template_knows_tools: bool = False

    @classmethod
    def of_template(cls, source: str) -> "Dialect":
        thinks = "<think>" in source
        plain = cls(thinking=("<think>", "</think>"), after_thinking="\n\n") if thinks else cls()
        native = replace(plain, template_knows_tools=True)
        if "<|content_thinking|>" in source:  # Inkling.
            return cls(
                thinking=("<|content_thinking|>", "<|end_message|>"),
                after_thinking="<|message_model|>",
                call=("<|content_invoke_tool_json|>", "<|end_message|>"),
                call_is_named=True,
                text_opening="<|content_text|>",
                arguments_key="args",
                template_knows_tools="tools" in source,
            )
        if "tools" not in source:
            return plain
        if "<tool_call>" in source:  # Qwen, and others that follow Hermes.
            return native
        if "<|tool_call|>" in source:  # Granite.
            return replace(
                native,
                call=("<|tool_call|>", ""),
                stray_opening="<tool_call>",
                calls_are_listed=True,
            )
        if "ipython" in source:  # Llama 3.
            return replace(
                native, call=('{"name"', ""), call_is_bare=True, arguments_key="parameters"
            )
        return plain

    def describe(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Instructions for a model whose template has none."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.spell("the function", {"a parameter": "its value"})
        return (
            f"You may call these functions:\n{listing}\n"
            f"To call one, write {self.call[0]}{example}{self.call[1]}"
        )

    def spell(self, name: str, arguments: object) -> str:
        """What stands between a call's markers."""
        call = {"name": name, self.arguments_key: arguments}
        return json.dumps([call] if self.calls_are_listed else call, ensure_ascii=False)

    def around_arguments(self, name: str) -> tuple[str, str]:
        """What stands before and after the arguments, between a call's markers."""
        before, _, after = self.spell(name, None).rpartition("null")
        return before, after
