"""Makes PDFs whose words and cells are known."""

import io
import random
from typing import NamedTuple

import numpy as np
import PIL.Image
import pypdfium2
from reportlab import platypus
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SUBJECTS = ("The council", "Our supplier", "Each tenant", "The harbour office", "A second survey")
VERBS = ("approved", "questioned", "postponed", "described", "measured", "will replace", "recorded")
OBJECTS = ("the winter timetable", "a shorter lease", "three damaged pumps", "the eastern footpath")
ENDS = ("before the audit", "without much delay", "after a long debate", "in late September")
GOODS = ("Copper", "Barley", "Timber", "Gravel", "Linen", "Paper", "Glass", "Rubber", "Cotton")


class Sheet(NamedTuple):
    kind: str
    pdf: bytes
    words: list  # In reading order, without those of a table.
    rows: list


def drawn(*draw_pages, size=A4, **options):
    """A PDF with a page for each function, which is given reportlab's canvas."""
    canvas = Canvas(file := io.BytesIO(), size, invariant=True, **options)
    for draw in draw_pages:
        draw(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def lines(*texts, **options):
    """A PDF with one line on each page."""
    return drawn(*(lambda c, text=text: c.drawString(72, 700, text) for text in texts), **options)


def picture_of(pdf, index=0):
    return pypdfium2.PdfDocument(pdf)[index].render(2).to_pil().convert("RGB")


def scanned(picture, seed, degrees=0):
    """As from a flatbed: grey, grainy and askew, with dust, a shadow and two punched holes."""
    draw = np.random.default_rng(seed)
    askew = picture.convert("L").rotate(draw.uniform(-1, 1), PIL.Image.BICUBIC, fillcolor=255)
    grey = np.asarray(askew) * np.linspace(0.85, 0.95, askew.width) + 8
    (height, width), (y, x) = grey.shape, np.indices(grey.shape)
    grey[:, :14] *= 0.3
    for hole in (0.37, 0.63):
        grey[np.hypot(y - hole * height, x - 0.055 * width) < 16] = 30
    for top, left in draw.integers(0, (height, width), (12, 2)):
        grey[top : top + 2, left : left + 2] = 60
    noisy = (grey + draw.normal(0, 5, grey.shape)).clip(0, 255).astype(np.uint8)
    PIL.Image.fromarray(noisy).rotate(degrees, expand=True).save(file := io.BytesIO(), "JPEG")
    return PIL.Image.open(file)


def as_pdf(picture, rotation=0):
    size = picture.width / 2, picture.height / 2
    plain = drawn(lambda c: c.drawImage(ImageReader(picture), 0, 0, *size), size=size)
    (pdf := pypdfium2.PdfDocument(plain))[0].set_rotation(rotation)
    pdf.save(file := io.BytesIO())
    return file.getvalue()


def typeset(kind, seed, columns=1, rows=(), ruled=True, merged=False):
    draw = random.Random(seed)
    font = draw.choice(("Helvetica", "Times-Roman"))
    body = ParagraphStyle("body", fontName=font, fontSize=11, leading=14, spaceAfter=9)
    title = ParagraphStyle("title", body, fontName="Helvetica-Bold", fontSize=15, leading=20)
    parts = SUBJECTS, VERBS, OBJECTS, ENDS
    texts = [f"Notes on {draw.choice(GOODS).lower()}"] + [
        " ".join(" ".join(map(draw.choice, parts)) + "." for _ in range(3))
        for _ in range(1 if rows else 3 * columns)
    ]
    story = [platypus.Paragraph(text, body if i else title) for i, text in enumerate(texts)]
    if rows:
        style = [("GRID", (0, 0), (-1, -1), 0.5, "black")] * ruled
        style += [("LINEBELOW", (0, 0), (-1, 0), 1, "black"), ("FONT", (0, 0), (-1, -1), font)]
        style += [("SPAN", (1, 0), (-1, 0)), ("ALIGN", (1, 0), (-1, 0), "CENTER")] * merged
        story.append(platypus.Table(rows, [90] * len(rows[0]), style=style))

    def page(canvas):
        for column in range(columns):
            width = 470 / columns
            platypus.Frame(62 + column * width, 480, width - 8, 300).addFromList(story, canvas)
        assert not story

    return Sheet(kind, drawn(page), " ".join(texts).split(), list(rows))


def table(seed, count):
    draw = random.Random(seed)
    return [["Material", "Lots", "Price", "Stock"]] + [
        [
            good,
            str(draw.randint(2, 99)),
            f"{draw.uniform(1, 400):.2f}",
            str(draw.randint(100, 9999)),
        ]
        for good in draw.sample(GOODS, count)
    ]


def twenty():
    def scan(kind, seed, degrees=0, rotation=0, **options):
        sheet = typeset(kind, seed, **options)
        return sheet._replace(pdf=as_pdf(scanned(picture_of(sheet.pdf), seed, degrees), rotation))

    repeated = table(0, 1)[:1] + [["Gravel", "12", "40.00", "300"]] * 8
    blank = drawn(lambda canvas: None)
    return [
        *(typeset("one column", seed) for seed in (1, 2)),
        *(typeset("two columns", seed, columns=2) for seed in (3, 4, 5)),
        *(typeset("table", seed, rows=table(seed, seed), ruled=seed % 2) for seed in (6, 7, 8)),
        typeset("table", 9, rows=[["", "This year", "", ""], *table(9, 4)], merged=True),
        typeset("table of equal rows", 10, rows=repeated),
        scan("scan", 11),
        scan("scan", 12, columns=2),
        scan("scan", 13, rows=table(13, 5)),
        scan("scan that the file turns upright", 14, degrees=90, rotation=90),
        *(scan("turned scan", seed, degrees) for seed, degrees in enumerate((90, 180, 270), 15)),
        scan("turned scan", 18, 90, rows=table(18, 5)),
        Sheet("blank", blank, [], []),
        Sheet("blank", as_pdf(scanned(picture_of(blank), 20)), [], []),
    ]
