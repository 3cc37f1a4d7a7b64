"""An open document, whose pages are rendered as they are asked for."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, cast

import PIL.Image

from inlaid import notices
from inlaid.errors import InputError
from inlaid.media import budget, isolation, limits, peak_memory
from inlaid.media.document import pdf
from inlaid.media.document.selection import Ranges, chosen, read_ranges
from inlaid.media.errors import printable, warn_of_damage
from inlaid.media.formats import tiff
from inlaid.media.formats.byte_range import ByteRange, RangeReader
from inlaid.media.formats.signatures import unreadable
from inlaid.media.image.load import load_image
from inlaid.media.image.opener import is_image
from inlaid.media.items import Document, Image
from inlaid.media.source import Content, Reader, is_encoded, name_of, opened


class Rendered(NamedTuple):
    picture: PIL.Image.Image  # New, upright and RGB.
    text: str = ""  # A PDF's text layer, which may be wrong, hidden or absent.
    dpi: float | None = None


class OpenDocument:
    """A document whose chosen pages are `numbers`, from 1. This base class holds one picture."""

    def __init__(self, source: Any, ranges: Ranges) -> None:
        self.source, self.name = source, name_of(source, "document")
        self.numbers: Sequence[int] = self._choose(ranges)

    def render(self, number: int) -> Rendered:
        return Rendered(load_image(Image(self.source)))

    def name_of(self, number: int) -> str:
        return f"{self.name}, page {number}"

    def release(self) -> None:
        """Frees what rendering holds. A later page takes it again."""

    def _choose(self, ranges: Ranges) -> list[int]:
        return chosen(self.name, ranges, 1)


class _Tiff(OpenDocument):
    def __init__(self, content: Content, ranges: Ranges, found: list[tiff.Directory]) -> None:
        self._pages = tiff.pages(found)
        is_endless = len(found) == tiff.MOST_DIRECTORIES
        limits.check_pages(content.name, len(found if is_endless else self._pages))
        if any(directory.following >= content.size for directory in found):
            warn_of_damage(content.name, f"is cut off after page {len(self._pages):,}")
        super().__init__(content, ranges)

    def render(self, number: int) -> Rendered:
        content = self.source
        patches = tiff.patches_for(content.read_at(0, 16), self._pages[number - 1])
        alone = RangeReader(Reader(content), ByteRange(0, content.size, patches))
        return Rendered(load_image(Image(Content(self.name_of(number), cast(IO[bytes], alone)))))

    def _choose(self, ranges: Ranges) -> list[int]:
        return chosen(self.name, ranges, len(self._pages))


class _Pdf(OpenDocument):
    """One child process renders the pages in order. Asking for another starts a new one."""

    _results: Generator[Any] | None = None
    _next: int | None = None  # The page that `_results` gives next.

    def render(self, number: int) -> Rendered:
        budget.claim(peak_memory.of_array(pdf.MOST_SIDE, pdf.MOST_SIDE))
        try:
            if number != self._next:
                with notices.collected():  # They were given when the file was opened.
                    self._choose([(n, n) for n in self.numbers if n >= number])
            assert self._results
            self._next = next(self._later, None)
            rendered = Rendered(next(self._results), *next(self._results))
        except InputError as error:
            self.release()
            cause = str(error).removeprefix(printable(self.name))
            raise InputError(printable(self.name_of(number)) + cause) from error
        if self._next is None:
            self.release()
        return rendered

    def release(self) -> None:
        if self._results:
            self._results.close()
        self._results = self._next = None

    def _choose(self, ranges: Ranges) -> list[int]:
        self.release()
        bounds = isolation.Bounds(limits.PAGE_SECONDS, limits.PAGE_BYTES)
        self._results = isolation.run(pdf.render, self.source, ranges, bounds=bounds)
        numbers: list[int] = next(self._results)
        self._next, self._later = numbers[0], iter(numbers[1:])
        return numbers


def has_pages(content: Content) -> bool:
    """Whether a file is a PDF, or a TIFF of several pages."""
    return bool(_tiff_directories(content)) if is_image(content) else pdf.is_pdf(content)


@contextmanager
def open_document(item: Document) -> Iterator[OpenDocument]:
    ranges = read_ranges(item.pages)
    if not is_encoded(item.source):
        yield OpenDocument(item.source, ranges)
        return
    with opened(item.source, item.modality) as content:
        if found := _tiff_directories(content):
            yield _Tiff(content, ranges, found)
        elif is_image(content):
            yield OpenDocument(content, ranges)
        elif pdf.is_pdf(content):
            document = _Pdf(content, ranges)
            try:
                yield document
            finally:
                document.release()
        else:
            raise unreadable(content, "a PDF or a picture")


def text_layers(item: Document) -> list[str]:
    """The text that each page of the whole file holds. That of a scan is empty."""
    with opened(item.source, item.modality) as content:
        if is_image(content):
            return [""] * (len(tiff.pages(_tiff_directories(content))) or 1)
        bounds = isolation.Bounds(limits.PAGE_SECONDS, limits.PAGE_BYTES)
        texts = isolation.run(pdf.text_layers, content, bounds=bounds)
        # pdfium marks the hyphen of a word that a line's end divides.
        return [re.sub("[\x02\ufffe]\\s*|\r", "", text) for text in texts]


def _tiff_directories(content: Content) -> list[tiff.Directory]:
    """The directories of a TIFF that has several pages, or had them before it was cut off."""
    found = tiff.directories(Reader(content).file)
    pages = tiff.pages(found)
    is_cut = any(page.following >= content.size for page in pages)
    has_several = len(pages) > 1 or is_cut
    return found if has_several and not tiff.is_raw(content.read_at(0, 16), found) else []
