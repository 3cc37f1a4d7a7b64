"""Renders a PDF with pdfium. This runs only in a child process, since pdfium is not thread-safe,
and may crash or hang on a bad file."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import PIL.Image

from inlaid.media import limits
from inlaid.media.document.selection import Ranges, chosen
from inlaid.media.errors import as_input_errors, damaged, input_error, warn, warn_of_damage
from inlaid.media.source import Content, Reader

POINTS_AN_INCH = 72
DPI = 144
# A page's longer side stays within these. Some scans state their size in pixels, or in inches.
LEAST_SIDE, MOST_SIDE = 1024, 4096
MAX_TEXT_CHARACTERS = 100_000
# pdfium keeps every stream that it has read, so the file is opened anew after this many pages.
PAGES_AN_OPENING = 8


def is_pdf(content: Content) -> bool:
    """Viewers allow up to 1,024 bytes before the header, such as those of a mail or a printer."""
    start = content.read_at(0, 1024).find(b"%PDF-")
    return start == 0 or (start > 0 and _has_end(content))


def render(content: Content, ranges: Ranges) -> Iterator[Any]:
    """Yields the numbers of the chosen pages. Then, for each, its picture and `(text, dpi)`."""
    with closing(_open(content)) as pdf:
        limits.check_pages(content.name, len(pdf))
        _warn_of_losses(pdf, content)
        numbers = chosen(content.name, ranges, len(pdf))
    yield numbers
    for page in _pages(content, numbers):
        with as_input_errors(content.name):
            (picture, dpi), text = _picture_of(page), _text_of(page)
        yield picture
        yield text, dpi


def text_layers(content: Content) -> Iterator[str]:
    """Yields the text of each page, without rendering it."""
    with closing(_open(content)) as pdf:
        limits.check_pages(content.name, count := len(pdf))
        _warn_of_losses(pdf, content)
    for page in _pages(content, range(1, count + 1)):
        with as_input_errors(content.name):
            text = _text_of(page)
        yield text


def _pages(content: Content, numbers: Sequence[int]) -> Iterator[Any]:
    for start in range(0, len(numbers), PAGES_AN_OPENING):
        with closing(_open(content)) as pdf:
            for number in numbers[start : start + PAGES_AN_OPENING]:
                with as_input_errors(content.name):
                    page = pdf[number - 1]
                with closing(page):
                    yield page


def _text_of(page: Any) -> str:
    return page.get_textpage().get_text_bounded()[:MAX_TEXT_CHARACTERS]


def _open(content: Content) -> Any:
    import pypdfium2
    from pypdfium2 import raw

    try:
        pdf = pypdfium2.PdfDocument(Reader(content))
        pdf.init_forms()
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            remedy = "open it in a viewer, and save a copy without a password"
            raise input_error(content.name, "is encrypted", remedy) from None
        if error.err_code == raw.FPDF_ERR_SUCCESS:
            raise input_error(content.name, "has no pages", "export it again") from None
        raise damaged(content.name, "its pages cannot be found") from None
    return pdf


def _warn_of_losses(pdf: Any, content: Content) -> None:
    from pypdfium2 import raw

    if not _has_end(content):
        warn_of_damage(content.name, "lacks its end, so pages may be missing or blank")
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        loss = "is an XFA form, of which only the fallback pages are read"
        warn(content.name, loss, "print it to a new PDF from Adobe Reader")
    if count := pdf.count_attachments():
        loss = f"has {count} attached file{'s' * (count > 1)}, and only its own pages are read"
        warn(content.name, loss, "save an attachment from a viewer to have it read")


def _has_end(content: Content) -> bool:
    tail = content.read_at(max(0, content.size - (1 << 16)), 1 << 16)
    return b"%%EOF" in tail.rstrip(b"\0 \r\n")[-1024:]


def _picture_of(page: Any) -> tuple[PIL.Image.Image, float]:
    """The page within its crop box, turned as it says, with its annotations and form fields."""
    points = max(page.get_size())
    scale = min(max(DPI / POINTS_AN_INCH, LEAST_SIDE / points), MOST_SIDE / points)
    return page.render(scale).to_pil().convert("RGB"), scale * POINTS_AN_INCH
