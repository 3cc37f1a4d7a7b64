"""Finds a file's places: the shots of a video, what is said, and the passages of pages and texts.

Each kind of work goes on from a cursor, and yields parts that can be committed one by one.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from inlaid import notices, progress
from inlaid.media import Audio, Document, Image, Video, open_video
from inlaid.media.detect import attachment, from_file
from inlaid.media.document.load import has_pages, open_document, text_layers
from inlaid.media.source import opened
from inlaid.media.survey import survey
from inlaid.media.text import load_text
from inlaid.media.video.shots import shots
from inlaid.models.family import TranscriptionParams
from inlaid.prompt import Part
from inlaid.results import Transcript, timed_words
from inlaid.scripts import ends_sentence
from inlaid.search.places.passages import passages
from inlaid.search.places.store import Place
from inlaid.subtitles import Cue, Limits, cut_into_cues
from inlaid.tasks import read
from inlaid.tasks.service import Service
from inlaid.tasks.transcribe import transcribe

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".org")
SECONDS_AT_ONCE, PASSAGES_AT_ONCE = 300, 512
MOMENT = Limits(line_width=320, max_lines=1, max_seconds=10)  # The largest place in speech.
LEAST_WORDS = 5  # A shorter sentence joins the next.
LEAST_LAYER = 40  # With fewer letters and digits than this, a page is taken for a scan.


class Found(NamedTuple):
    cursor: int  # Where to go on after these.
    places: list[Place]
    inputs: Iterator[Part]  # What to embed for each.


def kind_of(path: str) -> tuple[str, float]:
    """A file's kind, and its seconds, pages or bytes. Raises if it is of none that is searched."""
    with opened(path, "file") as content:
        is_document, size = has_pages(content), content.size
    if is_document:
        with open_document(Document(path)) as document:
            return "document", len(document.numbers)
    if Path(path).suffix.lower() in TEXT_SUFFIXES and isinstance(attachment(path, {}), str):
        return "text", size
    if not isinstance(item := from_file(path, animations=True), Audio | Video):
        return "picture", 1
    seconds, has_sound = survey(item)
    return "sound" if isinstance(item, Audio) else "video" if has_sound else "silent video", seconds


def seen(path: str, cursor: int) -> Generator[Found]:
    """Yield a video's shots, each with its middle frame to embed. The cursor counts frames."""
    with open_video(Video(path)) as clip:
        edges = np.append(clip.times, clip.duration).tolist()
        while cursor < len(clip.times):
            progress.callback.get()("Watching", cursor, len(clip.times))
            end = int(clip.times.searchsorted(edges[cursor] + SECONDS_AT_ONCE))
            found, cursor = shots(clip, range(cursor, end)), end
            places = [Place(start=edges[shot.start], end=edges[shot.stop]) for shot in found]
            frames = clip.frames(shot[len(shot) // 2] for shot in found)
            yield Found(cursor, places, (Image(frame.image) for frame in frames))


def said(path: str, ears: Service, track: int | None) -> Generator[Found]:
    transcript = transcribe(ears, Audio(path, track=track), TranscriptionParams(words=True))
    for line in transcript.warnings:
        notices.warn(line)
    cues = (cue for sentence in _sentences(transcript) for cue in cut_into_cues(sentence, MOMENT))
    yield _found(1, [Place(text, start, end) for start, end, text in cues])


def _sentences(transcript: Transcript) -> Iterator[list[Cue]]:
    """Yield the timed words of each sentence."""
    words: list[Cue] = []
    for word in timed_words(transcript.segments):
        words.append(word)
        if ends_sentence(word.text) and len(words) >= LEAST_WORDS:
            yield words
            words = []
    yield words


def in_text(path: str, cursor: int, fits: Callable[[str], bool]) -> Generator[Found]:
    """Yield the passages of a text file. The cursor counts them."""
    with opened(path, "file") as content:
        rest = islice(passages(load_text(content), fits), cursor, None)
    while places := [Place(text, line=line) for line, text in islice(rest, PASSAGES_AT_ONCE)]:
        yield _found(cursor := cursor + len(places), places)


def on_pages(
    path: str, cursor: int, fits: Callable[[str], bool], reader: Callable[[], Service]
) -> Generator[Found]:
    """Yield the passages of each page's text layer, or of a model's reading where it has none.
    The cursor counts pages."""
    layers = text_layers(Document(path))
    pending = range(cursor + 1, len(layers) + 1)
    scanned = {n for n in pending if sum(map(str.isalnum, layers[n - 1])) < LEAST_LAYER}

    def readings() -> Generator[str]:
        for scan in read.scans(reader(), [Document(path, sorted(scanned))]):
            if isinstance(scan, Exception):
                raise scan
            for line in scan.page.warnings:
                notices.warn(line)
            yield "\n\n".join(block.text for block in scan.page.blocks)

    places: list[Place] = []
    with closing(readings()) as texts:
        for number in pending:
            progress.callback.get()("Reading pages", number - 1, len(layers))
            text = (next(texts) if number in scanned else "") or layers[number - 1]
            places += [Place(own, page=number) for _, own in passages(text, fits)]
            if number in scanned or number == pending[-1] or len(places) >= PASSAGES_AT_ONCE:
                yield _found(number, places)
                places = []


def _found(cursor: int, places: list[Place]) -> Found:
    return Found(cursor, places, (place.text for place in places))
