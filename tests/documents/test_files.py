"""Documents as input: their pages as a viewer shows them, their faults, and their place in chat."""

import io
import re

import numpy as np
import PIL.Image
import psutil
import pypdfium2
import pytest

from inlaid import Document, Engine, Image, notices
from inlaid.errors import InputError
from inlaid.media import limits
from inlaid.media.document.load import open_document
from tests import tiny
from tests.documents import pages

THREE = pages.lines("one", "two", "three")


def tiff_of(*pictures):
    pictures[0].save(file := io.BytesIO(), "TIFF", save_all=True, append_images=pictures[1:])
    return file.getvalue()


def rendered(*arguments):
    with open_document(Document(*arguments)) as document:
        return {number: document.render(number) for number in document.numbers}


def has_ink(picture, box):
    return np.asarray(picture.crop(box)).min() < 100


@pytest.mark.parametrize(
    ("chosen", "numbers"),
    [
        (None, [1, 2, 3]),
        (" 3, 1 \u2013 2,2", [1, 2, 3]),
        ("2-", [2, 3]),
        (2, [2]),
        (iter([3, 1]), [1, 3]),
    ],
)
def test_a_choice_of_a_tiff_s_pages(chosen, numbers):
    pictures = [tiny.picture(300 + 90 * seed, 200, seed) for seed in range(3)]
    with notices.collected() as warnings:
        found = rendered(tiff_of(*pictures), chosen)
    assert {n: page.picture.tobytes() for n, page in found.items()} == {
        n: pictures[n - 1].tobytes() for n in numbers
    }
    assert not warnings


@pytest.mark.parametrize("chosen", ["0", "3-1", "", "a", [], [1.5], True, "1,,2", "-2"])
def test_a_choice_that_is_none(chosen):
    with pytest.raises(InputError, match="pages cannot be"):
        Document(THREE, chosen)


def test_pages_have_their_turn_crop_form_fields_and_annotations():
    def form(canvas):
        canvas.acroForm.textfield("Filled", x=0, y=742, borderWidth=0, fillColor=None)
        canvas.highlightAnnotation("Note", (0, 0, 99, 99), Color=[0, 0, 0.1])

    pdf = pypdfium2.PdfDocument(pages.drawn(form, lambda c: c.rect(0, 0, 99, 99, fill=1)))
    pdf[1].set_cropbox(0, 0, 400, 600)
    pdf[1].set_rotation(90)
    pdf.save(file := io.BytesIO())
    first, second = (
        page.picture for page in rendered(b"A mail's junk\n" + file.getvalue()).values()
    )
    assert has_ink(first, (0, 120, 240, 200))
    assert has_ink(first, (20, 1550, 100, 1650))
    assert second.size == (1200, 800)
    assert has_ink(second, (0, 0, 150, 150))
    assert not has_ink(second, (0, 600, 150, 800))


def test_a_long_file_and_a_large_drawing():
    found = rendered(pages.lines(*map(str, range(1, 5001)), size=(2384, 3370)), "4991-")
    assert [page.text for page in found.values()] == list(map(str, range(4991, 5001)))
    assert found[5000].picture.height == 4096


@pytest.mark.parametrize(
    ("data", "chosen", "cause"),
    [
        (b"", None, "is empty"),
        (pages.lines("secret", encrypt="password"), None, "is encrypted"),
        (THREE[:200], None, "is truncated or damaged"),
        (THREE, "2-7", "has 3 pages, and no page 7"),
        (b"Only text", None, "is a text file, not a PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_one_line(data, chosen, cause):
    with pytest.raises(InputError, match=rf"^document \(.* bytes\): {cause}.*$"):
        rendered(data, chosen)


def test_a_file_that_was_cut_off_says_so():
    whole = tiff_of(tiny.picture(99, 99), tiny.picture(99, 99))
    with notices.collected() as warnings:
        assert len(rendered(THREE.removesuffix(b"%%EOF\n"), 1)) == 1
        assert len(rendered(whole[: len(whole) // 2])) == 1
    assert [line.split(": ")[1][:13] for line in warnings] == ["lacks its end", "is cut off af"]


def test_too_many_pages(monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_PAGES", 2)
    for data in THREE, tiff_of(*[tiny.picture(9, 9)] * 3):
        with pytest.raises(InputError, match="more pages than the limit of 2"):
            rendered(data)


def test_a_page_that_never_ends_fails_alone(monkeypatch):
    """Each form draws the one before it twice."""

    def endless(canvas):
        for depth in range(40):
            canvas.beginForm(f"f{depth}")
            for _ in range(2):
                canvas.doForm(f"f{depth - 1}") if depth else canvas.line(0, 0, 9, 9)
            canvas.endForm()
        canvas.doForm("f39")

    with open_document(Document(pages.drawn(endless, lambda c: c.drawString(9, 9, "b")))) as file:
        file.release()
        monkeypatch.setattr(limits, "PAGE_BYTES", 300 << 20)
        with pytest.raises(InputError, match="page 1: its decoder took more than the limit"):
            file.render(1)
        assert file.render(2).text == "b"


def test_a_renderer_that_crashes_costs_one_page():
    others = set(psutil.Process().children())
    with open_document(Document(THREE)) as document:
        (child,) = set(psutil.Process().children()) - others
        child.kill()
        with pytest.raises(InputError, match="page 1: its decoder crashed"):
            document.render(1)
        assert document.render(2).text == "two"
    assert set(psutil.Process().children()) == others


def test_in_chat_each_page_is_a_picture_and_is_rendered_once(engine):
    asked = {"max_tokens": 4, "top_logprobs": 2}
    pictures = [Image(pages.picture_of(THREE, index), detail="low") for index in (0, 2)]
    expected = engine.chat([*pictures, "What?"], **asked)
    for _ in range(2):
        reply = engine.chat([Document(THREE, "1,3", detail="low"), "What?"], **asked)
        assert (reply.prompt_tokens, reply.logprobs) == (expected.prompt_tokens, expected.logprobs)
    assert engine._service.expansions.hits == 2


def test_too_many_pages_for_the_context_says_how_many_fit(engine):
    data = tiff_of(*(PIL.Image.new("L", (40, 50), shade) for shade in range(30)))
    with pytest.raises(InputError, match="of its 30 pages fit") as error:
        engine.chat([Document(data), "What?"])
    fitting = int(re.search(r"(\d+) of its", str(error.value))[1])
    assert engine.chat([Document(data, f"1-{fitting}"), "What?"], max_tokens=1).token_ids
    with pytest.raises(InputError, match=f"{fitting} of its {fitting + 1} pages fit"):
        engine.chat([Document(data, f"1-{fitting + 1}"), "What?"])


def test_where_a_document_cannot_go(engine, llama):
    with pytest.raises(InputError, match="goes in chat or read"):
        engine.generate("<image>", [Document(THREE)])
    with Engine(llama.folder, device="cpu") as blind:
        for call in blind.chat, blind.read:
            with pytest.raises(InputError, match="cannot see"):
                call(Document(THREE))
