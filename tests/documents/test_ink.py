"""What a page's picture says without a model: blank, turned, and too little ink for a loop."""

import PIL.ImageOps
import pytest

from inlaid.documents import doctags, geometry, loops
from inlaid.documents.ink import Ink
from tests.documents import pages

BLANK = pages.picture_of(pages.drawn(lambda canvas: None))
PROSE = pages.picture_of(pages.typeset("prose", 1).pdf)
ROW = ["Gravel", "12", "40.00", "300"]


def test_a_blank_page_is_blank_however_it_was_scanned():
    assert all(Ink(picture).is_blank() for picture in (BLANK, pages.scanned(BLANK, 1)))
    assert Ink(PIL.Image.new("RGB", (1, 900))).is_blank()


@pytest.mark.parametrize(("text", "points", "y"), [("1", 9, 40), ("I", 200, 400)])
def test_one_character_is_not_blank(text, points, y):
    pdf = pages.drawn(lambda c: (c.setFont("Times-Roman", points), c.drawString(300, y, text)))
    picture = pages.picture_of(pdf)
    assert not Ink(pages.scanned(picture, 1)).is_blank()
    assert not Ink(PIL.ImageOps.invert(picture)).is_blank()


@pytest.mark.parametrize("turns", range(4))
def test_the_way_up(turns):
    candidates = Ink(pages.scanned(PROSE, 2, -90 * turns)).likely_turns()
    assert (candidates[0], candidates[-1]) == (turns, 0)


@pytest.mark.parametrize("turns", range(4))
def test_a_box_turns_back_with_its_picture(turns):
    box, turned = (0.125, 0.25, 0.5, 0.375), geometry.turned(PROSE.resize((64, 128)), turns)
    original = geometry.turned(turned, 4 - turns)
    crop = original.crop(geometry.in_pixels(geometry.turned_back(box, turns), original.size))
    assert geometry.turned(crop, turns) == turned.crop(geometry.in_pixels(box, turned.size))


def repeats_until_noticed(start, piece, ink, most):
    texts = (start + "".join(map(piece, range(count))) for count in range(most + 1))
    return next((n for n, t in enumerate(texts) if loops.has_run_away(t, doctags.parse, ink)), None)


def test_rows_that_truly_repeat_are_kept_but_no_more_than_the_ink_holds():
    ink = Ink(pages.picture_of(pages.typeset("table", 1, rows=[ROW] * 8).pdf))
    row = "".join(f"<fcel>{cell}" for cell in ROW) + "<nl>"
    start = "<otsl><loc_90><loc_70><loc_410><loc_170>"
    assert 8 < repeats_until_noticed(start, lambda _: row, ink, 40) <= 24


@pytest.mark.parametrize(
    ("piece", "most"),
    [
        (lambda _: "<text><loc_50><loc_50><loc_450><loc_80>The council approved it</text>", 3),
        (lambda _: "<picture><loc_50><loc_50><loc_450><loc_80></picture>\n", 3),
        (lambda n: f"<text><loc_50><loc_{300 + 9 * n}><loc_90><loc_{309 + 9 * n}>Fin</text>\n", 3),
        (lambda _: "<ecel>" * 20, 18),
    ],
    ids=["in one place", "without text", "down blank paper", "empty cells"],
)
def test_a_loop_is_noticed_within_a_few_repeats(piece, most):
    assert repeats_until_noticed("<doctag>", piece, Ink(PROSE), most)
