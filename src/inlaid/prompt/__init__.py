"""Messages and media in, token ids and spans out."""

from inlaid.prompt.builder import PromptBuilder
from inlaid.prompt.messages import ChatInput
from inlaid.prompt.processor import Placeholder, Processor
from inlaid.prompt.spans import ROWS, Prompt, Span, digest_of
from inlaid.prompt.template import ChatTemplate
from inlaid.prompt.tokenizer import Tokenizer

__all__ = [
    "ROWS",
    "ChatInput",
    "ChatTemplate",
    "Placeholder",
    "Processor",
    "Prompt",
    "PromptBuilder",
    "Span",
    "Tokenizer",
    "digest_of",
]
