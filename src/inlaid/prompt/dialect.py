"""How a model marks its thinking and its tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Markers = tuple[str, str]  # What opens, and what closes. "" for the end of the answer.


@dataclass(frozen=True)
class Dialect:
    thinking: Markers | None = None
    call: Markers = ("<tool_call>", "</tool_call>")
    # Where a call is bare JSON, its opening marker is part of it.
    call_is_bare: bool = False
    calls_are_listed: bool = False
    arguments_key: str = "arguments"
    template_knows_tools: bool = False

    @classmethod
    def of_template(cls, source: str) -> "Dialect":
        plain = cls(thinking=("<think>", "</think>") if "<think>" in source else None)
        native = replace(plain, template_knows_tools=True)
        if "tools" not in source:
            return plain
        if "<tool_call>" in source:  # Qwen, and others that follow Hermes.
            return native
        if "<|tool_call|>" in source:  # Granite.
            return replace(native, call=("<|tool_call|>", ""), calls_are_listed=True)
        if "ipython" in source:  # Llama 3.
            return replace(
                native, call=('{"name"', ""), call_is_bare=True, arguments_key="parameters"
            )
        return plain

    def describe(self, tools: Sequence[Mapping[str, Any]]) -> str:
        """Instructions for a model whose template has none."""
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = '{"name": "the function", "arguments": {"a parameter": "its value"}}'
        return (
            f"You may call these functions:\n{listing}\n"
            f"To call one, write {self.call[0]}{example}{self.call[1]}"
        )

    def spell(self, name: str, arguments: object) -> str:
        """What stands between a call's markers."""
        call = {"name": name, self.arguments_key: arguments}
        return json.dumps([call] if self.calls_are_listed else call, ensure_ascii=False)
