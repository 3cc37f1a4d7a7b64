"""From a model's output to blocks, and from blocks to Markdown."""

import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from inlaid import Block
from inlaid.documents import doctags, from_markdown, otsl
from inlaid.documents.markdown import html_table, to_markdown, to_text

AT = "<loc_50><loc_100><loc_250><loc_400>"
VIEWER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PAGE = (
    f"<doctag><page_header>{AT}Head</page_header>\n<title>{AT}Tides</title>\n"
    f"<section_header_level_2>{AT}Why</section_header_level_2>\n<text>{AT}If a < b [9].</text>\n"
    f"<ordered_list><list_item>{AT}One</list_item>"
    f"<unordered_list><list_item>{AT}· Inner</list_item></unordered_list>"
    f"<list_item>{AT}Two</list_item></ordered_list>\n"
    f"<code>{AT}<_HTML_><title>```</title><code>x</code> y\n  z\n</code>\n"
    f"<formula>{AT}a ^ 2 < b</formula>\n"
    f"<picture>{AT}<logo><caption><loc_50><loc_410><loc_250><loc_420>Fig. 1</caption></picture>\n"
    f"<checkbox_selected>{AT}Yes</checkbox_selected><checkbox_unselected>{AT}No</checkbox_unselected>"
    f"<inline>{AT}<text>Call</text><code>f</code></inline>"
    f"<footnote>{AT}A note</footnote><page_footer>{AT}7</page_footer></doctag>"
)
TABLE = (
    f"<otsl>{AT}<ched>Port<ched>Tide<lcel><nl><ucel><ched>Low<ched>High<nl>"
    "<fcel>a|b<fcel>-1<lcel><nl><ecel><ucel><xcel><nl>"
    "<caption><loc_50><loc_80><loc_250><loc_90>Table 1</caption></otsl>"
)


def test_every_kind_of_block():
    blocks = doctags.parse(PAGE)
    assert to_markdown(blocks) == (
        "# Tides\n\n### Why\n\nIf a \\< b [9].\n\n1. One\n   - Inner\n2. Two\n\n"
        "````html\n<title>```</title><code>x</code> y\n  z\n````\n\n$$a ^ 2 \\lt  b$$\n\n"
        "<!-- picture -->\n\nFig. 1\n\n- [x] Yes\n- [ ] No\n\nCall f\n\nA note"
    )
    assert [(b.kind, b.text) for b in blocks[:: len(blocks) - 1]] == [
        ("page_header", "Head"),
        ("page_footer", "7"),
    ]
    assert blocks[1].box == (0.1, 0.2, 0.5, 0.8)
    assert [block.label for block in blocks if block.label] == ["HTML", "logo"]
    assert to_text(blocks).startswith("Tides\n\nWhy\n\nIf a < b [9].\n\n1. One\n  - Inner\n2. Two")


def test_merged_cells_and_a_caption_above():
    caption, table = doctags.parse(TABLE)
    assert caption.text == "Table 1"
    spans = {cell.text: (cell.row_span, cell.column_span) for cell in table.cells}
    assert (spans["Port"], spans["Tide"], spans["-1"]) == ((2, 1), (1, 2), (2, 2))
    assert to_markdown([table]).splitlines() == [
        "| Port | Tide | Tide |",
        "|---|---|---|",
        "| Port | Low | High |",
        "| a\\|b | -1 |  |",
        "|  | -1 |  |",
    ]
    assert table.text == "Port\tTide\n\tLow\tHigh\na|b\t-1"
    assert '<td rowspan="2" colspan="2">-1</td>' in html_table(table.cells)


NAMES = [*doctags._KINDS, *doctags._LISTS, *doctags._GROUPS, *otsl.TAGS, "key_1", "link_2"]
TAGS = [f"<{slash}{name}>" for name in NAMES for slash in ("", "/")]
PIECES = st.sampled_from(TAGS) | st.sampled_from([AT, "<loc_7>", "<", "\n", None, None, None])


@given(st.lists(PIECES, max_size=40), st.integers(0, 12))
def test_any_output_keeps_its_words(pieces, cut):
    markup = "".join(f" W{i}W " if piece is None else piece for i, piece in enumerate(pieces))
    markup = markup[: len(markup) - cut]
    blocks = doctags.parse(markup)
    body = [block for block in blocks if not block.kind.startswith("page_")]
    words = re.compile(r"W\d+W").findall
    assert sorted(words(" ".join(block.text for block in blocks))) == sorted(words(markup))
    assert set(words(to_markdown(blocks))) == set(words(" ".join(block.text for block in body)))


def test_every_cut_of_a_page_parses():
    for end in range(len(whole := PAGE + TABLE)):
        assert "loc_" not in to_markdown(doctags.parse(whole[:end]))


MARKUP = ["<script>", "&amp;", "1.", "2)", "](x)", "]: x", "http://a.b", "a", "é", "---", "  "]
WORDS = st.lists(st.sampled_from([*"\\`*_[]()<>|~#+-=!$&:\n", *MARKUP]), min_size=1).map("".join)


@given(WORDS, st.sampled_from(["text", "title", "caption", "checkbox_selected", "table"]))
def test_a_page_s_words_stay_text(text, kind):
    cells = otsl.cells_of([("fcel", text)]) if kind == "table" else []
    tokens = VIEWER.parse(to_markdown([Block(kind=kind, text=text, cells=cells)]))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {"text"}
    assert "".join(child.content for child in inline).removeprefix("[x]").split() == text.split()


@given(WORDS, st.sampled_from(["formula", "code", "list_item"]))
def test_no_block_becomes_html_or_a_link(text, kind):
    shown = VIEWER.render(to_markdown([Block(kind=kind, text=text, label=text)]))
    assert not re.search("<(script|a|img)", shown)


def test_markdown_that_nests_without_end_is_kept_as_text():
    for written in ("*" * 3000 + "a" + "*" * 3000, "- " * 300 + "a\n\nb", ">" * 100 + "a"):
        assert from_markdown.parse(written) == [Block(kind="text", text=written)]


def test_a_chat_model_s_markdown():
    written = (
        "```markdown\n# Tides\n\n**Low** <b>[a](x)\n\n3. One\n   - Two\n\n|a|b|\n|-|-|\n|1|2|\n```"
    )
    blocks = from_markdown.parse(written)
    assert not any(block.box for block in blocks)
    assert to_markdown(blocks) == (
        "# Tides\n\nLow \\<b>[a\\](x)\n\n3. One\n   - Two\n\n| a | b |\n|---|---|\n| 1 | 2 |"
    )
