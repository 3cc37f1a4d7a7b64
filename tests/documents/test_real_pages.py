"""granite-docling on pages whose words and cells are known."""

import os
from collections import Counter
from difflib import SequenceMatcher

import pytest

from inlaid import Engine
from inlaid.models import defaults
from tests.documents import pages

pytestmark = [
    pytest.mark.real_weights,
    pytest.mark.skipif(not os.environ.get("INLAID_SLOW_TESTS"), reason="it takes minutes"),
]


def words_in_order(sheet, page):
    read = " ".join(block.text for block in page.blocks if block.kind != "table").split()
    matcher = SequenceMatcher(None, sheet.words, read, autojunk=False)
    return sum(match.size for match in matcher.get_matching_blocks()), len(read)


def cells_in_place(sheet, page):
    read = {(cell.row, cell.column): cell.text for block in page.blocks for cell in block.cells}
    true = {(r, c): text for r, row in enumerate(sheet.rows) for c, text in enumerate(row) if text}
    return sum(read.get(place) == text for place, text in true.items()), len(true)


def test_twenty_pages_have_their_words_and_cells():
    total = Counter()
    with Engine(defaults.READ_MODEL, device="cpu") as engine:
        for sheet in pages.twenty():
            (page,) = engine.read(sheet.pdf).pages
            (words, written), (cells, of) = words_in_order(sheet, page), cells_in_place(sheet, page)
            total.update(words=words, written=written, true=len(sheet.words), cells=cells, of=of)
            print(
                f"{sheet.kind}: {words}/{len(sheet.words)} words, {cells}/{of} cells", page.warnings
            )
            total["incomplete"] += not page.complete
            assert page.blocks or sheet.kind == "blank"
            assert not page.blocks or sheet.kind != "blank"
    print(dict(total))
    assert total["words"] >= 0.95 * max(total["true"], total["written"])
    assert total["cells"] >= 0.9 * total["of"]
    assert not total["incomplete"]
