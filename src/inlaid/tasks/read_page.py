"""Reads one page. The model is watched as it writes, and asked again in another way if it fails."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean
from typing import Any

import PIL.Image

from inlaid.core import client
from inlaid.documents import doctags, from_markdown, geometry, loops, markdown, text_layer
from inlaid.documents.ink import Ink
from inlaid.media import Image
from inlaid.media.document.load import Rendered
from inlaid.media.errors import warn
from inlaid.prompt import Tools
from inlaid.results import Block, Page
from inlaid.tasks.chat import prepare_chat
from inlaid.tasks.generation import Awaited, Job
from inlaid.tasks.service import Service

GREEDY = {"temperature": 0, "repetition_penalty": 1, "top_logprobs": 0, "max_tokens": 16_384}
LAST_RESORT: dict[str, Any] = {"temperature": 0.5, "top_p": 0.9, "seed": 0}
MARGIN = 0.06  # Added to a page that looped, so that every tile of it is cut elsewhere.
QUICK_CHECK, THOROUGH_CHECK = 16, 128  # In tokens, how often a reading is checked for a loop.
# A page is the right way up if its reading has this many likely characters for each mark of ink.
UPRIGHT_SHARE = 0.25
TURN_COST = 24  # The characters that a turned reading must gain, so that a bare page is not turned.
TABLE_DOUBT = 0.02  # The mean surprise of a table's tokens, in nats, above which it is read again.


@dataclass(frozen=True)
class _Attempt:
    markup: str
    blocks: list[Block]
    tokens: list[tuple[str, float]]  # The text of each, and its log-probability.
    fault: str  # Why it is not complete, if it is not.
    has_surplus: bool = False  # It covers the page, and has blocks besides that are not on it.

    @property
    def likely_characters(self) -> float:
        """How many of its letters and digits are right, if the model's confidence is a guide."""
        confidence = fmean(math.exp(logprob) for _, logprob in self.tokens)
        words = {word for block in self.blocks for word in block.text.split()}
        count = len("".join(words)) if self.fault else loops.characters(self.blocks)
        return count * confidence**2

    def doubt(self, start: int = 0, end: float = math.inf) -> float:
        """The mean surprise of the tokens that wrote `markup[start:end]`."""
        ends = accumulate(len(text) for text, _ in self.tokens)
        pairs = zip(self.tokens, ends, strict=True)
        return -fmean([logprob for (_, logprob), at in pairs if start < at <= end] or [0])


class PageReader:
    """Reads the pages of one call, from several threads. They share the engine as one owner."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._format: Any = doctags if service.tokenizer.has_doctags else from_markdown

    def read(self, name: str, number: int, rendered: Rendered) -> tuple[Page, int]:
        """The page, and by how many quarter turns its picture was turned to be read."""
        ink, draft = Ink(rendered.picture), text_layer.as_draft(rendered.text)
        page, turns = Page(number=number), 0
        if not ink.is_blank():
            turns, picture, ink, attempt = self._first(rendered.picture, ink, draft)
            for another in self._retries(picture, ink, draft) if attempt.fault else ():
                attempt = max(attempt, another, key=lambda a: (not a.fault, a.likely_characters))
                if not attempt.fault:
                    break
            markup = self._with_tables_checked(name, attempt, picture, ink, draft)
            if self._format is doctags and not attempt.fault:
                markup = self._with_skips_read(name, markup, picture, ink, draft)
            blocks: list[Block] = self._format.parse(markup)
            if attempt.fault:
                warn(name, f"is incomplete, since the model {attempt.fault}", "check it by eye")
            elif attempt.has_surplus:
                loss = "has no print where the model wrote some of its text, which is left out"
                warn(name, loss, "the DocTags keep it")
            if attempt.fault or attempt.has_surplus:
                blocks = loops.supported(blocks, ink)
            page = Page(
                number=number,
                markdown=markdown.to_markdown(blocks),
                text=markdown.to_text(blocks),
                doctags=markup if self._format is doctags else "",
                complete=not attempt.fault,
                blocks=[
                    replace(b, box=b.box and geometry.turned_back(b.box, turns)) for b in blocks
                ],
            )
        if share := text_layer.missing_share(rendered.text, " ".join(b.text for b in page.blocks)):
            loss = (
                f"text may be missing, since the reading lacks {share:.0%} of the file's own words"
            )
            warn(name, loss, "check it by eye")
        return page, turns

    def _first(
        self, picture: PIL.Image.Image, ink: Ink, draft: str
    ) -> tuple[int, PIL.Image.Image, Ink, _Attempt]:
        """Reads the page each way up that its ink suggests, until one reading is convincing."""
        tried = []
        for turns in ink.likely_turns():
            upright = geometry.turned(picture, turns)
            own = Ink(upright) if turns else ink
            tried.append((turns, upright, own, attempt := self._ask(upright, own, draft)))
            if not attempt.fault and attempt.likely_characters > UPRIGHT_SHARE * own.marks():
                return tried[-1]
        return max(
            tried, key=lambda entry: entry[-1].likely_characters - TURN_COST * bool(entry[0])
        )

    def _retries(self, picture: PIL.Image.Image, ink: Ink, draft: str) -> Iterator[_Attempt]:
        size = round(picture.width * (1 + MARGIN)), round(picture.height * (1 + MARGIN))
        yield self._ask(geometry.on_white(picture, size), ink, draft, scale=1 + MARGIN)
        yield self._ask(picture, ink, draft, **LAST_RESORT)

    def _with_skips_read(
        self, name: str, markup: str, picture: PIL.Image.Image, ink: Ink, draft: str
    ) -> str:
        """The model may pass over paragraphs. It is shown those alone, with the rest erased."""
        if not loops.unread_share(blocks := doctags.parse(markup), ink):
            return markup
        own = Ink(rest := geometry.erased(picture, [block.box for block in blocks if block.box]))
        again = self._ask(rest, own, draft)
        is_clean = (
            not again.fault and loops.supported(doctags.parse(again.markup), own) == again.blocks
        )
        if is_clean and again.likely_characters > UPRIGHT_SHARE * own.marks():
            markup = doctags.merged(markup, again.markup)
        if share := loops.unread_share(doctags.parse(markup), ink):
            warn(name, f"has {share:.0%} of its print outside what was read", "check it by eye")
        return markup

    def _with_tables_checked(
        self, name: str, attempt: _Attempt, picture: PIL.Image.Image, ink: Ink, draft: str
    ) -> str:
        """The markup, in which each table that the model doubted was read again, enlarged."""

        def checked(table: re.Match[str]) -> str:
            box = doctags.box_of(table["start"])
            if not box or (doubt := attempt.doubt(*table.span("cells"))) <= TABLE_DOUBT:
                return table[0]
            crop = picture.crop(geometry.in_pixels(geometry.grown(box, 0.006), picture.size))
            border = max(crop.size) // 16
            square = geometry.on_white(crop, (max(crop.size) + 2 * border,) * 2, border)
            again = self._ask(square, Ink(square), draft, prompt=doctags.TABLE_PROMPT)
            markup, found = table[0], doctags.TABLE.search(again.markup)
            if found and not again.fault and _keeps_words(table["cells"], found["cells"]):
                markup, doubt = table["start"] + found["cells"], again.doubt(*found.span("cells"))
            if doubt > TABLE_DOUBT:
                warn(name, "has a table whose cells the model was unsure of", "check it by eye")
            return markup

        is_checked = self._format is doctags and not attempt.fault
        return doctags.TABLE.sub(checked, attempt.markup) if is_checked else attempt.markup

    def _ask(
        self,
        picture: PIL.Image.Image,
        ink: Ink,
        draft: str,
        prompt: str = "",
        scale: float = 1,
        **sampling: Any,
    ) -> _Attempt:
        """`scale` is the size of `picture` over that of the page in its corner."""

        def parse(markup: str) -> list[Block]:
            return self._format.parse(doctags.scaled(markup, scale))

        question = [Image(picture), prompt or self._format.PROMPT]
        keywords = GREEDY | {"prediction": draft} | sampling
        job = prepare_chat(self._service, question, Tools(), None, keywords)
        task = _Watched(job, lambda text, thorough: loops.has_run_away(text, parse, ink, thorough))
        client.result(self._service.core, task, owner=self)
        markup = "".join(text for text, _ in task.tokens)
        if task.fault:
            markup = re.sub(r"</?\w*\Z", "", markup)  # It may have been stopped inside a tag.
        kept = loops.supported(blocks := parse(markup), ink)
        # A model that runs away only after the page's last block has still read all of the page.
        has_ended = not task.fault or blocks[-1:] != kept[-1:]
        markup = doctags.scaled(markup, scale)
        if len(kept) < len(blocks) and has_ended and loops.cover(kept, ink):
            return _Attempt(markup, kept, task.tokens, "", has_surplus=True)
        return _Attempt(markup, blocks, task.tokens, task.fault)


class _Watched(Awaited):
    """A request that also ends once its answer has run away."""

    def __init__(self, job: Job, has_run_away: Callable[[str, bool], bool]) -> None:
        super().__init__(job)
        self.sequence.publishes = False  # Or pages that are read once would fill the whole cache.
        self._has_run_away = has_run_away
        self.tokens: list[tuple[str, float]] = []
        self.fault = ""

    def step(self, output: Any) -> bool | None:
        delta = self.request.step(output)
        assert delta.logprobs
        self.tokens.append((delta.text, delta.logprobs[0][delta.token_ids[0]]))
        if delta.reply or len(self.tokens) % QUICK_CHECK == 0:
            thorough = bool(delta.reply) or len(self.tokens) % THOROUGH_CHECK == 0
            if self._has_run_away("".join(text for text, _ in self.tokens), thorough):
                self.fault = "repeated itself or wrote what is not there"
            elif delta.reply and delta.reply.finish_reason == "length":
                self.fault = "ran out of context"
        self.finished = bool(delta.reply or self.fault)
        return self.finished or None


def _keeps_words(old: str, new: str) -> bool:
    """Whether a second reading of a table has the first's words. It tends to skip a row."""
    before, after = (" ".join(b.text for b in doctags.parse(cells)) for cells in (old, new))
    words = set(before.split())
    return 50 * sum(word not in after for word in words) <= len(words)  # 2% may be lost.
