"""Messages and media in, token ids and spans out."""

from typing import TYPE_CHECKING

from inlaid.prompt.dialect import Dialect
from inlaid.prompt.expansions import ExpansionCache
from inlaid.prompt.messages import ChatInput, Part
from inlaid.prompt.processor import Placeholder, Processor
from inlaid.prompt.spans import ROWS, Prompt, Span, digest_of
from inlaid.prompt.template import ChatTemplate
from inlaid.prompt.tokenizer import Tokenizer
from inlaid.prompt.tools import Tool, ToolChoice, Tools, read_tools

__all__ = [
    "ROWS",
    "ChatInput",
    "ChatTemplate",
    "Dialect",
    "ExpansionCache",
    "Part",
    "Placeholder",
    "Processor",
    "Prompt",
    "PromptBuilder",
    "Span",
    "Tokenizer",
    "Tool",
    "ToolChoice",
    "Tools",
    "digest_of",
    "read_tools",
]

if TYPE_CHECKING:
    from inlaid.prompt.builder import PromptBuilder
else:

    def __getattr__(name: str) -> object:
        """The builder is imported at first use: it alone needs torch."""
        if name != "PromptBuilder":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from inlaid.prompt.builder import PromptBuilder

        return PromptBuilder
