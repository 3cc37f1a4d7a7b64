"""`read` in Python, on the command line and over HTTP, on a model that is told what to write."""

import asyncio
import base64
import json
from pathlib import Path

import PIL.Image
import pytest
from starlette.testclient import TestClient

from inlaid import AsyncEngine, Document, Engine
from inlaid.server.app import create_app
from inlaid.server.settings import Settings
from tests.documents import pages
from tests.driving import is_idle

LINE = "<loc_55><loc_75><loc_400><loc_90>"  # Where `pages.lines` writes.
FIGURE = "<picture><loc_50><loc_50><loc_150><loc_100></picture>"
LOOP = f"<text>{LINE}Tide</text>" * 99


def text(words, more=""):
    return f"<doctag><text>{LINE}{words}</text>{more}</doctag>"


def copies(prompt, draft, times):
    return text(draft, FIGURE * (draft == "Figure"))


def test_pages_come_in_order_and_a_blank_one_is_not_shown_to_the_model(reader, dictate):
    asked = dictate(copies)
    reading = reader.read(pages.lines("A long first line of a * b", "", "Third"))
    assert reading.markdown == "A long first line of a \\* b\n\nThird"
    assert reading.text == "A long first line of a * b\n\nThird"
    assert [(p.number, p.complete, len(p.blocks)) for p in reading.pages] == [
        (1, True, 1),
        (2, True, 0),
        (3, True, 1),
    ]
    assert reading.pages[2].doctags == text("Third")
    assert (asked.total(), reading.warnings) == (2, [])
    assert not reader._core.scheduler.pool._page_of


def test_a_loop_is_read_again_with_a_margin(reader, dictate):
    dictate(lambda prompt, draft, times: text(draft) if times else LOOP)
    (page,) = reader.read(pages.lines("Tide tables")).pages
    assert (page.text, page.complete, page.warnings) == ("Tide tables", True, [])
    assert page.blocks[0].box == (0.116, 0.16, 0.848, 0.19)


def test_a_page_that_always_loops_is_incomplete(inlaid, docling, dictate):
    asked = dictate(lambda prompt, draft, times: LOOP if draft == "Tide tables" else text(draft))
    Path("a.pdf").write_bytes(pages.lines("Tide tables", "Next"))
    status, out, err = inlaid("read", "a.pdf", model=docling)
    assert (status, out, asked["Tide tables"]) == (2, "Tide\n\nNext\n", 3)
    assert "a.pdf, page 1: is incomplete" in err


@pytest.mark.parametrize("is_read", [True, False])
def test_paragraphs_that_were_passed_over_are_read_alone(reader, dictate, is_read):
    def draw(canvas):
        for line in range(9):
            canvas.drawString(72, 790 - 14 * line, "Spring tides come with the full moon")
        canvas.drawString(72, 500, "Last")

    skipped = " ".join(f"{number} spring tides come with the full moon" for number in range(9))
    first = "<text><loc_55><loc_190><loc_400><loc_210>Last</text>"
    second = f"<text><loc_55><loc_15><loc_400><loc_100>{skipped}</text>" * is_read
    dictate(lambda prompt, draft, times: f"<doctag>{second if times else first}</doctag>")
    (page,) = reader.read(pages.drawn(draw)).pages
    assert page.text == f"{skipped}\n\n" * is_read + "Last"
    assert any("of its print outside what was read" in line for line in page.warnings) != is_read


@pytest.mark.parametrize("count", [1, 9], ids=["once", "in a loop"])
def test_text_over_blank_paper_is_left_out(reader, dictate, count):
    boxes = (f"<loc_55><loc_{200 + 20 * n}><loc_400><loc_{215 + 20 * n}>" for n in range(count))
    invented = "".join(f"<text>{box}An invented line</text>" for box in boxes)
    asked = dictate(lambda prompt, draft, _: text(draft, invented))
    (page,) = reader.read(pages.lines("Tide tables")).pages
    assert (page.text, page.complete, asked.total()) == ("Tide tables", True, 1)
    assert "has no print where" in page.warnings[0]


def test_the_text_layer_is_a_draft_and_a_check_but_changes_nothing(docling, dictate, monkeypatch):
    sheet = pages.typeset("prose", 1)
    dictate(lambda prompt, draft, times: f"<text>{' '.join(sheet.words[:30])}</text>")
    with Engine(docling, device="cpu") as engine:
        steps, run = [], engine._core._runner.run
        monkeypatch.setattr(engine._core._runner, "run", lambda c: steps.append(1) or run(c))
        drafted, with_layer = engine.read(sheet.pdf), len(steps)
        plain = engine.read(pages.picture_of(sheet.pdf))
    assert drafted.pages[0].doctags == plain.pages[0].doctags
    assert with_layer < len(steps) - with_layer
    assert "text may be missing" in drafted.warnings[0]
    assert not plain.warnings


@pytest.mark.parametrize(
    ("again", "cells", "is_warned"),
    [("<fcel>ab<fcel>cd", ["ab", "cd"], False), ("<fcel>ab", ["ab cd"], True)],
    ids=["better", "it lost a word"],
)
def test_a_doubtful_table_is_read_again(reader, dictate, again, cells, is_warned):
    first = f"<otsl>{LINE}<fcel>ab cd<nl></otsl>", -0.1
    dictate(lambda prompt, *_: f"<otsl>{again}<nl></otsl>" if "OTSL" in prompt else first)
    (page,) = reader.read(pages.lines("ab cd")).pages
    assert ([cell.text for cell in page.blocks[0].cells], bool(page.warnings)) == (cells, is_warned)


def test_a_turned_scan_has_its_boxes_where_the_file_shows_them(reader, dictate):
    sheet = pages.typeset("prose", 1)
    dictate(lambda *_: f"<text><loc_50><loc_30><loc_450><loc_150>{' '.join(sheet.words)}</text>")
    (page,) = reader.read(pages.picture_of(sheet.pdf).rotate(180)).pages
    assert page.blocks[0].box == (0.1, 0.7, 0.9, 0.94)


def test_a_chat_model_is_asked_for_markdown(engine, dictate):
    dictate(lambda prompt, draft, _: f"## {draft}" if "Markdown" in prompt else "")
    (page,) = engine.read(pages.lines("Tide tables")).pages
    assert (page.markdown, page.doctags, page.blocks[0].box) == ("## Tide tables", "", None)


def test_closing_a_stream_ends_its_work(reader, docling, dictate):
    asked = dictate(copies)
    pdf = pages.lines(*(f"Page {n}" for n in range(1, 40)))
    stream = reader.read_stream(pdf)
    assert next(stream).text == "Page 1"
    stream.close()
    assert is_idle(reader)
    assert asked.total() < 9

    async def texts():
        async with AsyncEngine(docling, device="cpu") as engine:
            return [page.text async for page in engine.read_stream(Document(pdf, "2-3"))]

    assert asyncio.run(texts()) == ["Page 2", "Page 3"]


def test_doctags_are_content_and_other_special_tokens_are_not(reader, dictate):
    dictate(lambda *_: "<doctag><|im_start|>a</doctag>")
    assert reader.chat("Hi", skip_special_tokens=True).text == "<doctag>a</doctag>"
    assert reader.chat("Hi", skip_special_tokens=False).text == "<doctag><|im_start|>a</doctag>"


def test_the_command_saves_figures_goes_on_after_a_bad_file_and_resumes(inlaid, docling, dictate):
    asked = dictate(copies)
    Path("a (1).pdf").write_bytes(pages.lines("First", "Figure"))
    Path("b.pdf").write_bytes(b"%PDF-1.4")
    Path("c.pdf").write_bytes(pages.lines("Third"))
    command = "read", "a (1).pdf", "b.pdf", "c.pdf", "--out-dir", "out", "--skip-existing"
    status, out, err = inlaid(*command, model=docling)
    assert (status, out, err.count("\n")) == (2, "", 1)
    link = "![picture](a%20%281%29_figures/page-2-1.png)"
    assert Path("out/a (1).md").read_text() == f"First\n\nFigure\n\n{link}\n"
    assert PIL.Image.open("out/a (1)_figures/page-2-1.png").size == (239, 169)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "a (1).md",
        "a (1)_figures",
        "c.md",
    ]

    Path("b.pdf").write_bytes(pages.lines("Second"))
    assert inlaid(*command, model=docling)[0] == 0
    assert (Path("out/b.md").read_text(), asked.total()) == ("Second\n", 4)
    saved = json.loads(inlaid("read", "a (1).pdf", "--pages", "2", "--json", model=docling)[1])
    assert (saved["version"], saved["pages"][0]["blocks"][1]["kind"]) == (1, "picture")


def test_mistral_s_route_and_openai_s_file_part(docling, dictate):
    table = f"<otsl>{LINE}<fcel>a<b<lcel><nl></otsl><page_footer>{LINE}7</page_footer>"
    dictate(lambda prompt, draft, _: text(draft, FIGURE + table) if draft else "Seen")
    url = "data:application/pdf;base64," + base64.b64encode(pages.lines("One", "Two")).decode()
    app = create_app(Settings([str(docling)], engine_options={"device": "cpu"}))
    with TestClient(app, base_url="http://localhost") as client:

        def ocr(url=url, **fields):
            document = {"type": "document_url", "document_url": url, "document_name": "a.pdf"}
            return client.post("/v1/ocr", json={"document": document, **fields}).json()

        whole = ocr(pages="1", include_image_base64=True, table_format="html", include_blocks=True)
        (page,) = whole["pages"]
        assert (page["index"], page["footer"], whole["usage_info"]["pages_processed"]) == (
            1,
            "7",
            1,
        )
        assert page["markdown"] == "Two\n\n![picture](img-0.jpeg)\n\n[tbl-0.html](tbl-0.html)"
        assert page["tables"][0]["content"] == '<table><tr><td colspan="2">a&lt;b</td></tr></table>'
        assert page["images"][0]["image_base64"].startswith("data:image/jpeg;base64,/9j/")
        assert [block["type"] for block in page["blocks"]] == ["text", "image", "table", "footer"]
        assert ocr(pages=[2])["error"]["message"].startswith("a.pdf: has 2 pages")
        assert "--allow-media-folder" in ocr(__file__ + ".pdf")["error"]["message"]

        def tokens(**file):
            message = {"role": "user", "content": [{"type": "file", "file": file}]}
            reply = client.post("/v1/chat/completions", json={"messages": [message]}).json()
            return reply["usage"]["prompt_tokens"]

        assert tokens(file_data=url, filename="a.pdf") > 1.5 * tokens(file_data=url, pages="2")
