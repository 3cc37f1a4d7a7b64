"""The tool-call formats of published chat templates."""

import json
from collections.abc import Sequence

from inlaid.models.parameter_tags import ParameterTagFormat
from inlaid.prompt import ToolCallFormat


class _Llama3Format(ToolCallFormat):
    """Meta's documented call is indented, and has `"type": "function"` before the name."""

    def call_openings(self, names: Sequence[str]) -> list[str]:
        keys = ('"name"', '"type": "function"', '"type":"function"')
        gaps = ("", " ", "\n", "\n\t", "\n  ", "\n    ")
        return [self.stray_opening, *("{" + gap + key for gap in gaps for key in keys)]

    def body_rule(self, name: str, arguments_rule: str, opened: bool) -> str:
        if not opened:
            return super().body_rule(name, arguments_rule, opened)
        before, after = self.around_arguments(name)
        head = r'/\{\s{0,8}("type": ?"function",\s{1,8})?/'
        return f"{head} {json.dumps(before.removeprefix('{'))} {arguments_rule} {json.dumps(after)}"


HERMES = ToolCallFormat(template_holds=("tools", "<tool_call>"))  # Also Qwen's.
PARAMETER_TAGS = ParameterTagFormat(template_holds=("<tool_call>", "<function=", "<parameter="))
GRANITE = ToolCallFormat(
    template_holds=("tools", "<|tool_call|>"),
    call=("<|tool_call|>", ""),
    stray_opening="<tool_call>",
    calls_are_listed=True,
)
LLAMA3 = _Llama3Format(
    template_holds=("tools", "ipython"),
    call=('{"name"', ""),
    call_is_bare=True,
    stray_opening="<|python_tag|>",
    arguments_key="parameters",
    end_after_call="<|eom_id|>",
)
INKLING = ToolCallFormat(
    template_holds=("<|content_thinking|>",),
    thinking=("<|content_thinking|>", "<|end_message|>"),
    after_thinking="<|message_model|>",
    call=("<|content_invoke_tool_json|>", "<|end_message|>"),
    call_is_named=True,
    text_opening="<|content_text|>",
    arguments_key="args",
    parts_are_messages=True,
)
# A fine-tune may bring another family's template, so these are tried after a family's own.
KNOWN = (INKLING, PARAMETER_TAGS, HERMES, GRANITE, LLAMA3)
