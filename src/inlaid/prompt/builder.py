"""Puts a `Prompt` together from a conversation, from raw text or ids, or from rows."""

import operator
import re
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import ArrayLike

from inlaid.errors import CheckpointError, InputError
from inlaid.media import Document, Media
from inlaid.media.source.deferred import Deferred
from inlaid.ops import PAGE_TOKENS
from inlaid.prompt.expansions import Expansion, ExpansionCache
from inlaid.prompt.messages import Message
from inlaid.prompt.pages import DocumentPages
from inlaid.prompt.prefill import Prefill
from inlaid.prompt.processor import Processor
from inlaid.prompt.rows import read_rows
from inlaid.prompt.spans import ROWS, Prompt, Span, digest_of
from inlaid.prompt.template import ChatTemplate
from inlaid.prompt.tokenizer import Tokenizer
from inlaid.prompt.tools import Tools
from inlaid.prompt.values import MAX_NESTING, nests_beyond

# Text with more characters than this for each token of context is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 64


class PromptTooLong(InputError):
    """The prompt does not fit in the context."""


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate
    processor: Processor
    expansions: ExpansionCache
    context: int
    vocab_size: int
    width: int
    answers: bool = True  # Whether a prompt must leave room for a token after it.
    # The pages of documents that one call has expanded, so that it can try how many of them fit.
    known_pages: dict[Media, Expansion] = field(default_factory=dict)

    def from_messages(
        self,
        messages: list[Message],
        options: Mapping[str, Any],
        tools: Tools,
        prefill: Prefill | None = None,
    ) -> Prompt:
        """Each page of a document becomes a picture."""
        if not any(isinstance(part, Document) for m in messages for part in m.parts):
            return self._from_messages(messages, options, tools, prefill)
        if "image" not in self.processor.placeholders:
            raise InputError("this model takes no documents, since it cannot see; choose another")
        builder = replace(self, known_pages={})
        with DocumentPages(messages) as paged:

            def build(pages: int) -> Prompt:
                return builder._from_messages(paged.messages(pages), options, tools, prefill)

            def overflows(pages: int) -> bool:
                with suppress(PromptTooLong):
                    build(pages)
                    return False
                return True

            with suppress(PromptTooLong):
                return build(paged.count)
            if (fitting := bisect_left(range(paged.count), True, key=overflows) - 1) < 0:
                return build(0)  # The rest is too long by itself.
            raise PromptTooLong(
                f"the prompt is too long: {fitting:,} of its {paged.count:,} pages fit in the "
                f"context of {self.context:,} tokens; choose pages or less detail, or use read"
            )

    def _from_messages(
        self,
        messages: list[Message],
        options: Mapping[str, Any],
        tools: Tools,
        prefill: Prefill | None,
    ) -> Prompt:
        fields = [message.fields for message in messages]
        if nests_beyond([fields, options], MAX_NESTING + 3):
            raise InputError(f"calls and template options may nest {MAX_NESTING} levels at most")
        parts = [part for message in messages for part in message.parts]
        media = [part for part in parts if not isinstance(part, str)]
        texts = [part for part in parts if isinstance(part, str)]
        self.check_characters(_characters([texts, fields, options, tools.offered]))
        self.check_media(media)
        text = self.template.render(messages, options, tools, prefill)
        return self._from_text(text, media, framed=False)

    def from_raw(self, prompt: str | Sequence[int], media: Sequence[Media]) -> Prompt:
        self.check_media(media)
        if not isinstance(prompt, str):
            return self._from_ids(self._read_ids(prompt), media)
        self.check_characters(len(prompt))
        if len(self._split(prompt)) == 2 * len(media) + 1:
            return self._from_text(prompt, media, framed=True)
        return self._from_ids(self.tokenizer.encode(prompt, framed=True), media)

    def from_rows(self, embeds: ArrayLike) -> Prompt:
        rows = read_rows("embeds", embeds, self.width)
        self._check_length(len(rows))
        # A span for each page, so that prompts which begin alike share their pages.
        spans = []
        for start in range(0, len(rows), PAGE_TOKENS):
            page = rows[start : start + PAGE_TOKENS]
            spans.append(Span(ROWS, digest_of(page, ROWS), len(page), page, start))
        return self.finish([0] * len(rows), spans)

    def _from_text(self, text: str, media: Sequence[Media], framed: bool) -> Prompt:
        """Tokenizes the text whole, as the reference does, with one token for each span."""
        self.check_characters(len(text))
        for placeholder in self.processor.placeholders.values():
            if placeholder.wrapper:
                text = text.replace(placeholder.text.join(placeholder.wrapper), placeholder.text)
        pieces = self._split(text)
        if pieces[1::2] != [self.processor.placeholders[item.modality].text for item in media]:
            raise InputError("the placeholders in the prompt are not in the order of the media")
        text, marks, spans = pieces[0], [], []
        for expansion, following in zip(self._expand(media), pieces[2::2], strict=True):
            for piece in expansion:
                if isinstance(piece, Span):
                    marks.append(len(text))
                    spans.append(piece)
                    piece = self.tokenizer.token_of(self._token_id(piece)) or ""
                text += piece
            text += following

        short, holders = self.tokenizer.encode_marked(text, marks, framed=framed)
        token_ids: list[int] = []
        placed, cursor = [], 0
        for span, index in zip(spans, holders, strict=True):
            if short[index] != self._token_id(span):
                raise CheckpointError(
                    f"the tokenizer lacks the {span.modality} placeholder, token "
                    f"{self._token_id(span)}; give the prompt as token ids"
                )
            token_ids += short[cursor:index]
            placed.append(self._append(token_ids, span))
            cursor = index + 1
        return self.finish(token_ids + short[cursor:], placed)

    def _from_ids(self, given: list[int], media: Sequence[Media]) -> Prompt:
        """Places media among token ids. An item has one placeholder there, or all of its own."""
        ids = {placeholder.token_id for placeholder in self.processor.placeholders.values()}
        slots = [index for index, token_id in enumerate(given) if token_id in ids]
        expansions = self._expand(media)
        sizes = [sum(s.length for s in pieces if isinstance(s, Span)) for pieces in expansions]
        miscount = InputError(
            f"the prompt holds {len(slots)} placeholders for {len(media)} media items"
            + (f"; give each item one, or all of its own ({sizes}), in order" if media else "")
        )

        token_ids: list[int] = []
        placed, cursor, used = [], 0, 0

        def take(span: Span, count: int) -> None:
            """Copies the ids before the next placeholder, then skips `count` placeholders."""
            nonlocal cursor, used
            start = slots[used] if used < len(slots) else len(given)
            if given[start : start + count] != [self._token_id(span)] * count:
                raise miscount
            token_ids.extend(given[cursor:start])
            cursor, used = start + count, used + count

        for number, (expansion, size) in enumerate(zip(expansions, sizes, strict=True)):
            spans = [piece for piece in expansion if isinstance(piece, Span)]
            room = len(slots) - used - (len(media) - number - 1)  # Later items need one each.
            run = spans[0].length
            if room >= size and slots[used + run - 1] - slots[used] == run - 1:
                for span in spans:
                    take(span, span.length)
                    placed.append(self._append(token_ids, span))
                continue
            take(spans[0], 1)
            if wrapper := self.processor.placeholders[spans[0].modality].wrapper:
                around = token_ids[-1:] + given[cursor : cursor + 1]
                if around == [self.tokenizer.id_of(token) for token in wrapper]:
                    token_ids.pop()
                    cursor += 1
            for piece in _join_texts(expansion):
                if isinstance(piece, Span):
                    placed.append(self._append(token_ids, piece))
                else:
                    token_ids += self.tokenizer.encode(piece)
        if used != len(slots):
            raise miscount
        return self.finish(token_ids + given[cursor:], placed)

    def _split(self, text: str) -> list[str]:
        """Splits at placeholders: texts have the even indices, and placeholders the odd."""
        texts = [re.escape(p.text) for p in self.processor.placeholders.values()]
        return re.split(f"({'|'.join(texts)})", text) if texts else [text]

    def _expand(self, media: Sequence[Media]) -> list[Expansion]:
        """Each item's spans and texts. It stops as soon as the media alone overflow the context."""
        expansions: list[Expansion] = []
        tokens = 0
        for item in media:
            if not isinstance(item.source, Deferred):
                pieces = self.expansions.expand(item, room=self.context - self.answers - tokens)
            elif not (pieces := self.known_pages.get(item, [])):
                pieces = self.known_pages[item] = self.expansions.expand(item)
            expansions.append(pieces)
            tokens += sum(piece.length for piece in pieces if isinstance(piece, Span))
            if tokens + self.answers > self.context:
                raise self._too_long(f"its media alone take over {tokens - 1:,} tokens")
        return expansions

    def _append(self, token_ids: list[int], span: Span) -> Span:
        placed = replace(span, start=len(token_ids))
        token_ids += [self._token_id(span)] * span.length
        return placed

    def _token_id(self, span: Span) -> int:
        return self.processor.placeholders[span.modality].token_id

    def finish(self, token_ids: list[int], spans: list[Span]) -> Prompt:
        self._check_length(len(token_ids))
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self.vocab_size:
                raise InputError(
                    f"the prompt holds token {token_id}; the model's are 0 to {self.vocab_size - 1}"
                )
        return self.processor.annotate(Prompt(token_ids, spans))

    def _read_ids(self, prompt: Sequence[int]) -> list[int]:
        try:
            self._check_length(len(prompt))
            return [operator.index(token_id) for token_id in prompt]
        except TypeError:
            raise InputError("the prompt must be a string or a flat list of token ids") from None

    def check_media(self, media: Sequence[Media]) -> None:
        for item in media:
            if not isinstance(item, Media):
                raise InputError(f"media must be Image, Audio or Video, not {type(item).__name__}")
            if isinstance(item, Document):
                raise InputError(
                    "a Document goes in chat or read; here, pass each page as an Image"
                )
            if item.modality not in self.processor.placeholders:
                takes = ", ".join(["text", *self.processor.placeholders])
                raise InputError(f"this model takes no {item.modality} input, only: {takes}")

    def check_characters(self, count: int) -> None:
        if count > self.context * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(
                f"it has over {self.context * MAX_CHARACTERS_PER_TOKEN:,} characters"
            )

    def _check_length(self, count: int) -> None:
        if not count:
            raise InputError("the prompt is empty")
        if count + self.answers > self.context:
            raise self._too_long(f"it has {count:,} tokens")

    def _too_long(self, size: str) -> InputError:
        remedy = ", or use fewer frames or less detail" if self.processor.placeholders else ""
        holds = f"{self.context:,} tokens" + " with the answer" * self.answers
        return PromptTooLong(
            f"the prompt is too long: {size}, and the context holds {holds}; shorten it{remedy}"
        )


def _characters(value: object) -> int:
    """The total length of the strings in a nested value, plus one for each other entry."""
    total, pending = 0, [value]
    while pending:
        entry = pending.pop()
        total += len(entry) if isinstance(entry, str) else 1
        if isinstance(entry, Mapping):
            pending += [*entry, *entry.values()]
        elif isinstance(entry, list | tuple):
            pending += entry
    return total


def _join_texts(expansion: Expansion) -> Expansion:
    joined: Expansion = []
    for piece in expansion:
        if joined and isinstance(piece, str) and isinstance(joined[-1], str):
            joined[-1] += piece
        else:
            joined.append(piece)
    return joined
