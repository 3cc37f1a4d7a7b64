"""What the engine gives back."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from inlaid import scripts, subtitles
from inlaid.subtitles import Cue

FinishReason = Literal["stop", "length", "tool_calls"]
# As in OpenAI's API, so that it can go back into a conversation as it is.
ToolCall = dict[str, Any]
Box = tuple[float, float, float, float]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A whole answer.

    `token_ids` includes the token that ended it. `logprobs`, if `top_logprobs` was set, has one
    `{token id: logprob}` per token, likeliest first, from the model's raw distribution.
    `timings` holds seconds since the call: `prepared`, `first_token` and `total`.
    `warnings` has a line for each part of the input that was left out or changed.
    `drafted` counts the tokens that were guessed ahead, and `accepted` those that were right.
    """

    text: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    timings: dict[str, float]
    logprobs: list[dict[int, float]] | None = None
    warnings: list[str] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The next piece of an answer. The last one carries the whole `reply`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # Each comes whole.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] | None = None
    reply: Reply | None = None


@dataclass(frozen=True, kw_only=True)
class Word:
    """A word with its punctuation, from `start` to `end` in seconds. `probability` is the mean of
    its tokens'."""

    start: float
    end: float
    text: str
    probability: float


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A phrase, from `start` to `end` in seconds, with its `words` if they were asked for.

    The rest is of the window that it was heard in: the mean `logprob` of a token, the chance of
    `no_speech`, a `temperature` that is raised where decoding looped, and the code of the
    `language` that was spoken.
    """

    start: float
    end: float
    text: str
    token_ids: list[int]
    logprob: float
    no_speech: float
    temperature: float
    language: str | None = None
    words: list[Word] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """`language` is the code of the one spoken for longest; None if it was not given and nobody
    spoke. `warnings` has a line for each part of the recording that was left out or changed.
    """

    text: str
    language: str | None
    segments: list[Segment]
    duration: float
    warnings: list[str] = field(default_factory=list)

    def to_srt(self, **limits: Any) -> str:
        """With words or any of the limits `line_width`, `max_lines` and `max_seconds`, cues are
        cut to be read. Otherwise each segment is a cue."""
        return subtitles.to_srt(cues_of(self, limits))

    def to_vtt(self, **limits: Any) -> str:
        """As `to_srt`."""
        return subtitles.to_vtt(cues_of(self, limits))


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A cell of a table. `row` and `column` count from 0, and a merged cell spans several."""

    text: str
    row: int
    column: int
    row_span: int = 1
    column_span: int = 1
    is_header: bool = False


@dataclass(frozen=True, kw_only=True)
class Block:
    """One part of a page, such as a paragraph or a table. docs/documents.md lists the kinds.

    `box` is its left, top, right and bottom, from 0 to 1, or None if the model gave none.
    `level` is a heading's rank or a list item's depth, from 1, and `number` the item's place in a
    numbered list. `label` is the language of code, or the class of a picture.
    """

    kind: str
    text: str
    box: Box | None = None
    level: int | None = None
    number: int | None = None
    label: str | None = None
    cells: list[Cell] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Page:
    """A page that was read. `number` counts from 1 in its file, and `blocks` are in reading order.

    `markdown` and `text` leave out running heads and feet. `doctags` is the model's own output, if
    it writes DocTags. A page is not `complete` if the model looped or was cut off, or if it could
    not be rendered; `warnings` says which.
    """

    number: int
    markdown: str = ""
    text: str = ""
    doctags: str = ""
    complete: bool = True
    blocks: list[Block] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """A document that was read."""

    pages: list[Page]

    @property
    def markdown(self) -> str:
        return "\n\n".join(page.markdown for page in self.pages if page.markdown)

    @property
    def text(self) -> str:
        return "\n\n".join(page.text for page in self.pages if page.text)

    @property
    def complete(self) -> bool:
        return all(page.complete for page in self.pages)

    @property
    def warnings(self) -> list[str]:
        return [line for page in self.pages for line in page.warnings]


def compression_ratio(text: str) -> float:
    return len(data := text.encode()) / len(zlib.compress(data))


def cues_of(transcript: Transcript, limits: dict[str, Any]) -> list[Cue]:
    segments = transcript.segments
    if limits or any(segment.words for segment in segments):
        spoken = timed_words(segments)
        return subtitles.cut_into_cues(spoken, subtitles.Limits(**limits), transcript.duration)
    return [Cue(s.start, s.end, " ".join(s.text.replace("\0", " ").split())) for s in segments]


def timed_words(segments: list[Segment]) -> Iterator[Cue]:
    """Each word, or each segment that has none, with the space before it."""
    before = ""
    for segment in segments:
        text, at = " " * (not scripts.is_unspaced(before, segment.text)) + segment.text, 0
        before = segment.text
        timed: list[Word] | list[Segment] = segment.words or [segment]
        for own in timed:
            found = text.find(own.text, at)
            yield Cue(own.start, own.end, " " * (found != at) + own.text)
            at = found + len(own.text) if found >= 0 else at
