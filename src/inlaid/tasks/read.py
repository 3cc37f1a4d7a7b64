"""Reads documents: their pages are rendered in turn, read several at once, and given in order."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import PIL.Image

from inlaid import progress
from inlaid.cancellation import Cancelled
from inlaid.core import threads
from inlaid.documents import geometry, markdown
from inlaid.errors import InlaidError, InputError
from inlaid.media import Document, Image, budget
from inlaid.media.document.load import OpenDocument, Rendered, open_document
from inlaid.media.document.pdf import MOST_SIDE
from inlaid.results import Page, Reading
from inlaid.tasks.read_page import PageReader
from inlaid.tasks.service import Service

# Enough for one page to be encoded while others are decoded, and few enough for the default KV
# cache. Each holds its pixels, so the calls that read at the same time divide this among them.
PAGES_AT_ONCE = 6


@dataclass(frozen=True)
class Scan:
    """A page with its picture, and its place among the pages that were chosen of its document."""

    page: Page
    index: int
    count: int
    rendered: Rendered | None = None  # None if rendering failed.
    turns: int = 0

    def figures(self) -> Iterator[tuple[int, PIL.Image.Image]]:
        """Each picture and chart, cropped and upright, with the index of its block."""
        for index, block in enumerate(self.page.blocks):
            if self.rendered and block.box and block.kind in markdown.FIGURES:
                picture = self.rendered.picture
                crop = picture.crop(geometry.in_pixels(block.box, picture.size))
                yield index, geometry.turned(crop, self.turns)


def as_document(source: Any) -> Document:
    if not isinstance(source, Document | Image):
        return Document(source)
    if source.detail == "low" or source.max_pixels:
        raise InputError("read needs a page's full detail; leave out detail and max_pixels")
    return source if isinstance(source, Document) else Document(source.source)


def read(service: Service, source: Any) -> Reading:
    return Reading(pages=list(pages(service, source)))


def pages(service: Service, source: Any) -> Generator[Page]:
    with closing(scans(service, [as_document(source)])) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, InlaidError):
                raise outcome
            progress.callback.get()("Reading pages", outcome.index + 1, outcome.count)
            yield outcome.page


def scans(service: Service, documents: Iterable[Document]) -> Generator[Scan | InlaidError]:
    """Each page of each document, in order. One that cannot be opened gives its error instead."""
    service.config.require("chat")
    if "image" not in service.prompts.processor.placeholders:
        name = service.config.checkpoint.name
        raise InputError(f"model {name!r} cannot read, since it cannot see; choose another model")
    reader = PageReader(service)

    def finish(unread: tuple[str, Scan] | InlaidError) -> Scan | InlaidError:
        if isinstance(unread, InlaidError):
            return unread
        name, scan = unread
        if not scan.rendered:
            return scan
        with service.call() as warnings:
            page, turns = reader.read(name, scan.page.number, scan.rendered)
        return replace(
            scan, page=replace(page, warnings=scan.page.warnings + warnings), turns=turns
        )

    def at_once() -> int:
        return max(1, PAGES_AT_ONCE // len(service.readers))

    service.readers.add(reader)
    try:
        with closing(_rendered(service, documents)) as unread:
            yield from threads.mapped(finish, unread, at_once)
    finally:
        service.readers.remove(reader)


def _rendered(
    service: Service, documents: Iterable[Document]
) -> Generator[tuple[str, Scan] | InlaidError]:
    """Each page's name and its unread scan. A document's own warnings go with its first page."""
    for item in documents:
        with ExitStack() as stack:
            try:
                with service.call() as warnings:
                    document = stack.enter_context(open_document(item))
            except Cancelled:
                raise
            except InlaidError as error:
                yield error
                continue
            for index, number in enumerate(document.numbers):
                try:
                    rendered, own = _render(service, document, number)
                except InputError as error:
                    if len(document.numbers) == 1:
                        yield error
                        break
                    rendered, own = None, [str(error)]
                own = own if index else warnings + own
                page = Page(number=number, complete=False, warnings=own)
                yield document.name_of(number), Scan(page, index, len(document.numbers), rendered)


def _render(
    service: Service, document: OpenDocument, number: int
) -> tuple[Rendered | None, list[str]]:
    with service.call() as warnings, budget.lease():
        rendered = document.render(number)
        rendered.picture.thumbnail((MOST_SIDE, MOST_SIDE), PIL.Image.Resampling.LANCZOS)
    return rendered, warnings
