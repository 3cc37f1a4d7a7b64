"""Writes blocks as GitHub's Markdown or as plain text. A page's own words never become markup."""

import html
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from inlaid.results import Block, Cell

FURNITURE = ("page_header", "page_footer")  # Running heads and feet, which are left out.
FIGURES = ("picture", "chart")
MAX_LIST_DEPTH = 8

# What could be markup anywhere. An underscore inside a word is none, nor is a citation like [9].
_INLINE = re.compile(r"[\\`*<|~]|\](?=[(:])|\[(?=[\[^])|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])")
# The place for a backslash in what could begin a heading, a quote, a list or a rule.
_LINE_START = re.compile(r"^(?:(?=[#>+=\[-])|\d{1,9}(?=[.)](?: |$)))")
_BULLET = re.compile(r"[\u00b7\u2022\u2023\u25a0\u25aa\u25cb\u25cf\u25e6\uf0b7]\s*|[-*\u2013] ")
_NUMBERED = re.compile(r"(\d{1,9})[.)] ")
_CHECKBOXES = {"checkbox_selected": "- [x] ", "checkbox_unselected": "- [ ] "}
# LaTeX that looks the same, but is neither HTML nor a link where formulas are not rendered.
_MATH = {"<": r"\lt ", "$": r"\$", "`": "'", "](": "] (", "]:": "] :"}


def to_markdown(blocks: Sequence[Block], links: Mapping[int, str] | None = None) -> str:
    """`links` has the URL of each figure or table that is kept apart, by its index."""
    return _joined(_markdown_of(blocks, links or {}))


def to_text(blocks: Iterable[Block]) -> str:
    def lines() -> Iterator[tuple[str, bool]]:
        for block in blocks:
            if block.kind == "list_item":
                yield "  " * ((block.level or 1) - 1) + "".join(_list_item(block)), True
            elif block.kind in _CHECKBOXES:
                yield _CHECKBOXES[block.kind][2:] + block.text, True
            elif block.kind not in FURNITURE:
                yield block.text, False

    return _joined(lines())


def html_table(cells: Sequence[Cell]) -> str:
    """A table in HTML, which unlike Markdown can merge cells."""
    rows = [""] * max(cell.row + cell.row_span for cell in cells)
    for cell in cells:
        tag, spans = "th" if cell.is_header else "td", (cell.row_span, cell.column_span)
        attributes = (
            f' {n}span="{span}"' for n, span in zip(("row", "col"), spans, strict=True) if span > 1
        )
        rows[cell.row] += f"<{tag}{''.join(attributes)}>{html.escape(cell.text)}</{tag}>"
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"


def escaped(text: str) -> str:
    """`text` on one line, such that Markdown shows just those characters."""
    return _LINE_START.sub(r"\g<0>\\", _inline(text))


def _inline(text: str) -> str:
    line = _INLINE.sub(r"\\\g<0>", " ".join(text.split()))
    return line.replace("$", r"\$") if line.count("$") > 1 else line


def _joined(pieces: Iterable[tuple[str, bool]]) -> str:
    """Puts a blank line between pieces, except between two that are items of a list."""
    joined, was_item = [], False
    for text, is_item in pieces:
        if text:
            joined += ["\n" if is_item and was_item else "\n\n", text]
            was_item = is_item
    return "".join(joined[1:])


def _markdown_of(blocks: Sequence[Block], links: Mapping[int, str]) -> Iterator[tuple[str, bool]]:
    indents: list[int] = []  # The width of the marker of each list item that is open.
    for index, block in enumerate(blocks):
        if block.kind == "list_item":
            del indents[min(block.level or 1, MAX_LIST_DEPTH) - 1 :]
            marker, text = _list_item(block)
            yield " " * sum(indents) + marker + escaped(text), True
            indents.append(len(marker))
        elif block.kind not in FURNITURE:
            indents.clear()
            url = links.get(index)
            if block.kind in FIGURES:
                yield f"![{block.kind}]({url})" if url else f"<!-- {block.kind} -->", False
            is_apart = url and block.kind == "table"
            yield f"[{url}]({url})" if is_apart else _body(block), block.kind in _CHECKBOXES


def _list_item(block: Block) -> tuple[str, str]:
    """The marker and the text. The model may have copied a bullet or a number from the page."""
    if printed := _NUMBERED.match(block.text):
        return f"{printed[1]}. ", block.text[printed.end() :]
    marker, bullet = f"{block.number}. " if block.number else "- ", _BULLET.match(block.text)
    return marker, block.text[bullet.end() if bullet else 0 :]


def _body(block: Block) -> str:
    if block.cells:
        return _table(block.cells)
    match block.kind:
        case "title" | "section_header":
            text = re.sub(r"(?<!\S)#+$", r"\\\g<0>", _inline(block.text))  # It would be dropped.
            return f"{'#' * min(1 + (block.level or 0), 6)} {text}"
        case "code":
            fence = "`" * max([2, *map(len, re.findall("`+", block.text))]) + "`"
            language = re.sub(r"[^\w+#-]", "", block.label or "").lower()
            return f"{fence}{language}\n{block.text}\n{fence}"
        case "formula":
            latex = " ".join(block.text.replace(r"\$", "$").split())
            for unsafe, same in _MATH.items():
                latex = latex.replace(unsafe, same)
            return f"$${latex}$$"
    return _CHECKBOXES.get(block.kind, "") + escaped(block.text)


def _table(cells: Sequence[Cell]) -> str:
    """Markdown cannot merge cells. So that each row and column reads alone, a cell's text is
    repeated in each row that it spans, and in each column too if it is at the top."""
    width = max(cell.column + cell.column_span for cell in cells)
    rows = [[""] * width for _ in range(max(cell.row + cell.row_span for cell in cells))]
    for cell in cells:
        for row in rows[cell.row : cell.row + cell.row_span]:
            for column in range(cell.column, cell.column + (1 if cell.row else cell.column_span)):
                row[column] = cell.text
    lines = [f"| {' | '.join(map(_inline, row))} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * width, *lines[1:]])
