"""Parses DocTags, the markup of docling's models, into blocks.

An element is `<tag>`, four `<loc_N>` for its box, its text, and `</tag>`. The text is not escaped,
so a page about HTML may hold `<title>`. Any string parses: what is not markup is kept as text.
"""

import re
from collections.abc import Set
from dataclasses import dataclass, field

from inlaid.documents import otsl
from inlaid.results import Block, Box

ROOT = "<doctag>"
PROMPT = "Convert this page to docling."
TABLE_PROMPT = "Convert table to OTSL."
GRID = 500  # A location runs from 0 to this, across the page or down it.
LOCATION = re.compile(r"<loc_(\d{1,9})>")
TABLE = re.compile(r"(?P<start><otsl>(?:<loc_\d+>)*)(?P<cells>.*?)(?=<caption>|</otsl>)", re.DOTALL)

# The kind of block that each tag gives.
_KINDS = {
    **{name: name for name in ("title", "text", "caption", "footnote", "list_item", "formula")},
    **{name: name for name in ("code", "picture", "chart", "page_header", "page_footer")},
    **{name: name for name in ("checkbox_selected", "checkbox_unselected")},
    **{f"section_header_level_{level}": "section_header" for level in range(1, 7)},
    **dict.fromkeys(("otsl", "document_index"), "table"),
    **dict.fromkeys(("paragraph", "reference", "references", "smiles", "inline"), "text"),
}
_LISTS = ("ordered_list", "unordered_list")
_GROUPS = ("doctag", "group", "form", "key_value_region", "page_break")  # Only their parts count.
_WITH_CELLS = ("table", "chart", "picture")
_WITH_CAPTIONS = (*_WITH_CELLS, "code")

_NAMES = "|".join([*_KINDS, *_LISTS, *_GROUPS, *otsl.TAGS, r"(?:key|value|link|loc)_\d+"])
_KNOWN = re.compile(rf"</?(?:{_NAMES})>")
_MARKUP_FOLLOWS = re.compile(rf"\s*(?:{_KNOWN.pattern}|\Z)")
# Tokenizers have the beginnings of numbered tags as tokens, and languages and classes too.
_TOKEN = re.compile(rf"{_KNOWN.pattern}|</?(?:key|value|link|loc|rec)_|<_.+_>")
_TAG = re.compile(r"<(/?)([a-z][a-z_0-9]{0,39})>((?:<loc_\d{1,9}>)*)")
_ELEMENT = re.compile(rf"(<({'|'.join([*_KINDS, *_LISTS])})>.*?</\2>)", re.DOTALL)  # Outermost.
_CUT_LOCATION = re.compile(r"<loc(?:_\d*)?\Z")
_LANGUAGE = re.compile(r"\s*<_([^<>\s]{1,40})_>")


def tags_among(tokens: Set[str]) -> set[str]:
    """Those of a vocabulary's special tokens that are DocTags; none if it lacks the root tag."""
    return set(filter(_TOKEN.fullmatch, tokens)) if ROOT in tokens else set()


def parse(markup: str) -> list[Block]:
    return _Parser(_CUT_LOCATION.sub("", markup)).blocks()


def box_of(locations: str) -> Box | None:
    values = [min(int(value), GRID) / GRID for value in LOCATION.findall(locations)]
    if len(values) < 4:
        return None
    (left, right), (top, bottom) = sorted(values[0:4:2]), sorted(values[1:4:2])
    return left, top, right, bottom


def scaled(markup: str, factor: float) -> str:
    """The markup with each location multiplied."""
    if factor == 1:
        return markup
    return LOCATION.sub(lambda at: f"<loc_{min(round(factor * int(at[1])), GRID)}>", markup)


def merged(markup: str, more: str) -> str:
    """Insert each element of `more` before the first that lies below it, or else at the end."""
    elements = _ELEMENT.findall(markup)
    places: list[tuple[int, str]] = []
    for new, _ in _ELEMENT.findall(more):
        left, top, right, _ = box_of(new) or (0, 1, 1, 1)
        boxes = ((old, box_of(old)) for old, _ in elements)
        below = (old for old, b in boxes if b and b[1] >= top and b[0] < right and left < b[2])
        following = next(below, "</doctag>")
        places.append((markup.find(following) if following in markup else len(markup), new))
    for at, new in sorted(places, key=lambda place: place[0])[::-1]:
        markup = f"{markup[:at]}{new}\n{markup[at:]}"
    return markup


@dataclass
class _Element:
    tag: str
    box: Box | None = None
    level: int | None = None
    number: int | None = None
    label: str | None = None
    # Each cell's tag and text. What stands before the first cell has no tag.
    pieces: list[tuple[str, list[str]]] = field(default_factory=lambda: [("", [])])

    @property
    def kind(self) -> str:
        return _KINDS.get(self.tag, "text")

    @property
    def is_empty(self) -> bool:
        return len(self.pieces) == 1 and not self.pieces[0][1]

    def block(self) -> Block:
        pieces = [(tag, "".join(texts)) for tag, texts in self.pieces]
        text, label, cells = pieces[0][1], self.label, []
        if self.kind == "code":
            if language := _LANGUAGE.match(text):
                text, label = text[language.end() :], language[1]
            text, label = text.strip("\n").rstrip(), None if label == "unknown" else label
        elif self.kind == "table" or len(pieces) > 1:
            text = otsl.as_text(cells := otsl.cells_of(pieces))
        else:
            text = text.strip()
        places = {"level": self.level, "number": self.number}
        return Block(kind=self.kind, text=text, box=self.box, label=label, cells=cells, **places)


class _Parser:
    def __init__(self, markup: str) -> None:
        self._markup = markup
        self._elements: list[_Element] = []
        self._open: list[_Element] = []  # An element, and perhaps a caption inside it.
        self._lists: list[int | None] = []  # For each open list, its count if it is numbered.

    def blocks(self) -> list[Block]:
        start = 0
        for tag in _TAG.finditer(self._markup):
            self._write(self._markup[start : tag.start()])
            start = tag.end()
            if not (self._end(tag) if tag[1] else self._begin(tag)):
                self._write(LOCATION.sub("", tag[0]))
        self._write(self._markup[start:])
        blocks = (element.block() for element in self._elements)
        return [b for b in blocks if b.text or b.kind.startswith(("picture", "chart", "checkbox"))]

    def _write(self, text: str) -> None:
        if not self._open and text.strip():
            self._add(_Element("text"))
        if self._open and text:
            self._open[-1].pieces[-1][1].append(text)

    def _begin(self, tag: re.Match[str]) -> bool:
        """Acts on an opening tag, or returns False if it is the page's own text."""
        name, box, inner = tag[2], box_of(tag[0]), self._open[-1] if self._open else None
        kind, is_known = inner.kind if inner else None, bool(_KNOWN.match(tag[0]))
        if name.startswith(("loc_", "link_")) and is_known:
            if box and (not inner or inner.box):  # An element that lacks its tag.
                self._add(_Element("text", box))
        elif name in otsl.TAGS and kind != "code":
            if kind not in _WITH_CELLS:
                self._add(_Element("otsl"))
            self._open[-1].pieces.append((name, []))
        elif inner and inner.tag == "inline" and name in ("text", "code", "formula"):
            self._write(" " * (not inner.is_empty))
        elif inner and inner.is_empty and name == "inline":
            self._open.append(_Element(name, pieces=inner.pieces))  # It writes into its parent.
        elif inner and kind in ("picture", "chart") and inner.is_empty and not (is_known or box):
            inner.label = inner.label or name
        elif (name in _LISTS and kind != "code") or (name in _GROUPS and (box or not inner)):
            self._open = []
            if name in _LISTS:
                self._lists.append(0 if name == "ordered_list" else None)
        elif box or (is_known and (not inner or (kind in _WITH_CELLS and name == "caption"))):
            self._add(self._element(name, box))
        else:
            return False
        return True

    def _end(self, tag: re.Match[str]) -> bool:
        """Acts on a closing tag, or returns False if it is the page's own text."""
        name, tags = tag[2], [element.tag for element in self._open]
        is_last = _MARKUP_FOLLOWS.match(self._markup, tag.end(2) + 1)
        if "inline" in tags and name in ("text", "code", "formula"):
            return True
        if name in tags and (is_last or name != "code"):
            del self._open[tags.index(name) :]
        elif _KNOWN.match(tag[0]) and (not tags or (is_last and tags[-1] != "code")):
            self._open = []
            if name in _LISTS and self._lists:
                self._lists.pop()
        else:
            return False
        return True

    def _element(self, name: str, box: Box | None) -> _Element:
        element = _Element(name, box)
        if element.kind == "section_header":
            element.level = int(name[-1])
        elif name == "list_item":
            element.level = max(1, len(self._lists))
            if self._lists and (count := self._lists[-1]) is not None:
                element.number = self._lists[-1] = count + 1
        return element

    def _add(self, element: _Element) -> None:
        """A caption is written inside its table or picture, but read first if it stands above."""
        outer = self._open[0] if self._open else None
        if outer and outer.kind in _WITH_CAPTIONS and element.tag in ("caption", "footnote"):
            is_above = bool(element.box and outer.box and element.box[1] < outer.box[1])
            is_above &= self._elements[-1] is outer
            self._elements.insert(len(self._elements) - is_above, element)
            self._open = [outer, element]
        else:
            self._elements.append(element)
            self._open = [element]
