"""Puts a picture of each page in the place of a conversation's documents."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Self

import PIL.Image

from inlaid.media import Document, Image, hashing
from inlaid.media.document.load import OpenDocument, open_document
from inlaid.media.source import Content
from inlaid.media.source.deferred import Deferred
from inlaid.prompt.messages import Message, Part


class DocumentPages:
    """Holds the documents open. A page is rendered only when its picture is expanded."""

    def __init__(self, messages: list[Message]) -> None:
        self._messages = messages
        self._pictures: dict[Document, list[Image]] = {}
        self._rendering: OpenDocument | None = None  # Only one at a time has a child process.
        self.count = 0  # Of pages.

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for part in (part for message in self._messages for part in message.parts):
                if isinstance(part, Document):
                    if part not in self._pictures:
                        self._turn_to(document := stack.enter_context(open_document(part)))
                        self._pictures[part] = list(self._pictures_of(part, document))
                    self.count += len(self._pictures[part])
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def messages(self, pages: int) -> list[Message]:
        """The conversation with only the first so many of all its pages."""
        room = iter(range(pages))

        def parts_of(message: Message) -> Iterator[Part]:
            for part in message.parts:
                if isinstance(part, Document):
                    pictures = self._pictures[part]
                    yield from pictures[: len(list(islice(room, len(pictures))))]
                else:
                    yield part

        return [
            replace(message, parts=list(parts_of(message)) or [""]) for message in self._messages
        ]

    def _pictures_of(self, item: Document, document: OpenDocument) -> Iterator[Image]:
        picture = partial(Image, detail=item.detail, max_pixels=item.max_pixels)
        if not isinstance(document.source, Content):
            yield picture(document.source)
            return
        digest = hashing.digest(document.source)
        for number in document.numbers:
            load = partial(self._render, document, number)
            yield picture(Deferred(document.name_of(number), (digest, number), load))

    def _render(self, document: OpenDocument, number: int) -> PIL.Image.Image:
        self._turn_to(document)
        return document.render(number).picture

    def _turn_to(self, document: OpenDocument) -> None:
        if self._rendering and self._rendering is not document:
            self._rendering.release()
        self._rendering = document
