"""Parses the Markdown of a model that knows no DocTags into blocks, which have no boxes.

Only structure is taken from it. HTML and links stay text, since they may be the page's own words.
"""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from inlaid.documents import otsl
from inlaid.results import Block

PROMPT = "Convert this page to Markdown. Write all of its text, exactly, and nothing else."

_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": 100})
_PARSER.enable("table").disable(["link", "image", "autolink", "reference", "code"])
_WRAPPER = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:```\s*)?", re.DOTALL)
_FORMULA = re.compile(r"\$\$([^$]+)\$\$")


def parse(markdown: str) -> list[Block]:
    if wrapped := _WRAPPER.fullmatch(markdown):
        markdown = wrapped[1]
    try:
        return [block for block in _blocks(syntax_tree(_PARSER, markdown)) if block.text]
    except RecursionError:
        return [Block(kind="text", text=markdown.strip())]


def syntax_tree(parser: MarkdownIt, markdown: str) -> SyntaxTreeNode:
    """Parse Markdown whole, or raise `RecursionError` if it nests too deeply.

    Emphasis can nest without limit. At its limit for lists and quotes, markdown-it silently drops
    the rest of the text.
    """
    tokens = parser.parse(markdown)
    if any(token.level + 1 >= parser.options["maxNesting"] for token in tokens):
        raise RecursionError
    return SyntaxTreeNode(tokens)


def _blocks(node: SyntaxTreeNode, depth: int = 0) -> Iterator[Block]:
    """`depth` counts the lists that the node is in."""
    match node.type:
        case "heading":
            level = int(node.tag[1]) - 1 or None
            yield Block(kind="section_header" if level else "title", text=_text(node), level=level)
        case "fence":
            yield Block(kind="code", text=node.content.rstrip(), label=node.info.strip() or None)
        case "table":
            tags = {"th": "ched", "td": "fcel", "tr": "nl"}
            places = (part for part in node.walk() if part.type in tags)
            cells = otsl.cells_of(
                (tags[p.type], "" if p.type == "tr" else _text(p)) for p in places
            )
            yield Block(kind="table", text=otsl.as_text(cells), cells=cells)
        case "paragraph" if formula := _FORMULA.fullmatch(node.children[0].content):
            yield Block(kind="formula", text=formula[1].strip())
        case "paragraph" if (item := node.parent) and depth and not node.previous_sibling:
            number = int(item.info) if item.type == "list_item" and item.info else None
            yield Block(kind="list_item", text=_text(node), level=depth, number=number)
        case "paragraph":
            yield Block(kind="text", text=_text(node))
        case _:
            for child in node.children:
                yield from _blocks(child, depth + (node.type == "list_item"))


def _text(node: SyntaxTreeNode) -> str:
    leaves = (part for part in node.walk() if part.token and part.type != "inline")
    return "".join("\n" if leaf.type.endswith("break") else leaf.content for leaf in leaves)
