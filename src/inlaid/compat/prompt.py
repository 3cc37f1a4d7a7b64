"""Released ways to make a prompt that take more than a new name to keep."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inlaid.models.call_formats import KNOWN
from inlaid.models.qwen3_vl.processor import read_sizing
from inlaid.models.registry import has_files
from inlaid.models.sizing import GridSizing
from inlaid.prompt import ChatInput, Prompt, PromptBuilder, Tools
from inlaid.prompt.call_format import ToolCallFormat, choose_format
from inlaid.prompt.messages import read_conversation


def from_chat(
    self: PromptBuilder, conversation: ChatInput, options: Mapping[str, Any], tools: Tools
) -> Prompt:
    return self.from_messages(read_conversation(conversation), options, tools)


@staticmethod  # type: ignore[misc]
def of_template(source: str) -> ToolCallFormat:
    return choose_format(source, KNOWN)


def is_package(model: object) -> bool:
    return has_files(model, "*.axmodel")


@dataclass(frozen=True)
class QwenSizing(GridSizing):
    grows_to_limit: bool = False
    read = staticmethod(read_sizing)  # type: ignore[assignment]
