"""How a model marks its thinking and its tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from inlaid.errors import InputError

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
    end_after_call: str = ""  # A control token that ends the answer, beside the usual ones.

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
                native,
                call=('{"name"', ""),
                call_is_bare=True,
                stray_opening="<|python_tag|>",
                arguments_key="parameters",
                end_after_call="<|eom_id|>",
            )
        return plain

    def call_openings(self, names: Sequence[str]) -> list[str]:
        """Every way in which the model may begin a call of one of these functions."""
        openings = [self.call[0], self.stray_opening]
        if self.call_is_named:
            openings += [name + self.call[0] for name in names]
        if self.call_is_bare:  # Meta's own example is indented, and has the type first.
            keys = ('"name"', '"type": "function"', '"type":"function"')
            gaps = ("", " ", "\n", "\n\t", "\n  ", "\n    ")
            openings += ["{" + gap + key for gap in gaps for key in keys]
        return [opening for opening in openings if opening]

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
        try:
            return json.dumps([call] if self.calls_are_listed else call, ensure_ascii=False)
        except TypeError as error:
            raise InputError(f"the arguments of a call of {name} are not JSON: {error}") from None

    def around_arguments(self, name: str) -> tuple[str, str]:
        """What stands before and after the arguments, between a call's markers."""
        before, _, after = self.spell(name, None).rpartition("null")
        return before, after
