"""Parses Markdown for the page. The result is a tree of plain data, so no text is ever markup."""

from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pydantic import Field

from inlaid.documents.from_markdown import syntax_tree
from inlaid.server.schemas import Strict

MAX_CHARACTERS = 100_000  # Parsing holds the GIL. The page shows a longer text as it is.

# A text, or [tag, attributes, children].
Node = str | list[Any]

_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
_PARSER.enable(["table", "strikethrough"])


class MarkdownRequest(Strict):
    text: str = Field(max_length=MAX_CHARACTERS)


def tree_of(text: str) -> list[Node]:
    try:
        return _children(syntax_tree(_PARSER, text))
    except RecursionError:
        return [text]


def _children(parent: SyntaxTreeNode) -> list[Node]:
    return [converted for node in parent.children for converted in _converted(node)]


def _converted(node: SyntaxTreeNode) -> list[Node]:
    match node.type:
        case "text":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [["br", {}, []]]
        case "code_inline":
            return [["code", {}, [node.content]]]
        case "fence" | "code_block":
            return [["pre", {}, [["code", {}, [node.content.removesuffix("\n")]]]]]
        case "image":  # It is not loaded, but can be followed.
            return [["a", {"href": node.attrs["src"]}, [f"[{node.content or 'picture'}]"]]]
    if node.type == "inline" or node.hidden:
        return _children(node)
    return [[node.tag, node.attrs, _children(node)]]
