"""The last assistant message of `continue_final_message`, which the model continues."""

from collections.abc import Sequence
from dataclasses import dataclass

from inlaid.errors import InputError
from inlaid.prompt.call_format import ToolCallFormat
from inlaid.prompt.messages import Message


@dataclass(frozen=True)
class Prefill:
    text: str  # What has been written of the answer, or of the thinking that comes before it.
    is_thinking: bool = False


def read_prefill(messages: Sequence[Message], call_format: ToolCallFormat) -> Prefill:
    last = messages[-1]
    if last.role != "assistant" or last.calls or not isinstance(last.parts[-1], str):
        raise InputError(
            "continue_final_message needs a last message from the assistant that ends in text, "
            "without tool calls"
        )
    text = "".join(part for part in last.parts if isinstance(part, str))
    if call_format.thinking and all(isinstance(part, str) for part in last.parts):
        opening, closing = call_format.thinking
        opening += call_format.thinking_label
        if not text and isinstance(reasoning := last.fields.get("reasoning_content"), str):
            return Prefill(reasoning, is_thinking=True)
        if text.lstrip().startswith(opening):
            thought, closed, answer = text.lstrip().removeprefix(opening).partition(closing)
            return Prefill(answer.lstrip()) if closed else Prefill(thought, is_thinking=True)
    return Prefill(text)
