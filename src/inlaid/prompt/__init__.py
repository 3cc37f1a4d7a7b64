"""Messages and media in, token ids and spans out."""

from inlaid.prompt.builder import PromptBuilder
from inlaid.prompt.call_format import ToolCallFormat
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
    "ExpansionCache",
    "Part",
    "Placeholder",
    "Processor",
    "Prompt",
    "PromptBuilder",
    "Span",
    "Tokenizer",
    "Tool",
    "ToolCallFormat",
    "ToolChoice",
    "Tools",
    "digest_of",
    "read_tools",
]
