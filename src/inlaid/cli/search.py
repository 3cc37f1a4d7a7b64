"""`inlaid search`"""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from inlaid.cli import flags
from inlaid.cli.terminal import (
    note,
    note_skipped,
    note_warning,
    print_json,
    print_marked,
    print_row,
    progress_bar,
)
from inlaid.errors import InputError
from inlaid.models import defaults
from inlaid.subtitles import clock

if TYPE_CHECKING:
    from inlaid.search.places import Match
    from inlaid.tasks.service import Service

TERMINAL_LINES = 20
_LIKE_A_PATH = re.compile(
    r"^(?:~|\.\.?|[a-z]:)?[/\\]\S|\S\.(?:jpe?g|png|webp|avif|hei[cf]|tiff?|gif|bmp|"
    r"mp[34]|m4[av]|mov|mkv|webm|avi|wav|flac|ogg|opus|pdf)$",
    re.IGNORECASE,
)


@dataclass
class PlaceFlags:
    places: Annotated[
        bool, Option("--places", help="Rank moments, pages and passages, not files.")
    ] = False
    text_model: Annotated[str, Option(help="Embeds words, for --places.")] = defaults.TEXT_MODEL
    speech_model: Annotated[str, Option(help="Transcribes, for --places.")] = (
        defaults.TRANSCRIBE_MODEL
    )
    read_model: Annotated[str, Option(help="Reads scans, for --places.")] = defaults.READ_MODEL


@flags.with_flag_groups
def search(
    query: Annotated[str | None, Argument(help="Text, or a file to find the likes of.")] = None,
    folder: Annotated[str | None, Argument(help="Searched at any depth.")] = None,
    *,
    model: flags.Model = defaults.EMBED_MODEL,
    top: Annotated[
        int | None,
        Option(min=1, help="Show this many. By default 20, or all files if stdout is no terminal."),
    ] = None,
    min_score: Annotated[float | None, Option(help="Show only what scores this or more.")] = None,
    index: Annotated[
        Path | None, Option(help="Keep vectors in this file, not in your cache folder.")
    ] = None,
    prune: Annotated[bool, Option("--prune", help="First forget the files that are gone.")] = False,
    as_json: flags.AsJson = False,
    place_flags: PlaceFlags,
    vector_flags: flags.VectorFlags,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
) -> None:
    """List a folder's media files, or the places in its files, the best match first."""
    if prune and query is None:
        _prune(index, None)
        return
    if query is None or folder is None:
        raise InputError('give a query and a folder, as in: inlaid search "a red cup" photos')
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise InputError(f"{folder}: is not a folder; the query comes first, then the folder")
    if not query.strip():
        raise InputError("the query is empty; give some text, or a file")
    wanted = media_flags.open(query) if os.path.isfile(query) else query  # noqa: PTH113
    if wanted is query and _LIKE_A_PATH.search(query):
        note_warning(f"{query}: no such file, so it is searched for as text")
    if prune:
        _prune(index, folder)
    has_limit = place_flags.places or sys.stdout.isatty()
    top = top or (TERMINAL_LINES if has_limit and min_score is None else None)
    least = -float("inf") if min_score is None else min_score

    from inlaid.search import VectorStore, default_location, files_under, rank
    from inlaid.search.places import Finder
    from inlaid.search.places.extraction import TEXT_SUFFIXES
    from inlaid.search.places.models import Models

    remedy = f"--places searches PDFs, and texts that end in {', '.join(TEXT_SUFFIXES)}"
    skip = partial(note_skipped, for_text=remedy)
    with ExitStack() as stack:

        def load(name: str, ability: str) -> "Service":
            """Load a model. Only that of `--model` gets flags other than the device and threads."""
            plain = flags.EngineFlags(device=engine_flags.device, threads=engine_flags.threads)
            own = engine_flags if name == model else plain
            return stack.enter_context(own.serving(name, ability))

        others = place_flags.text_model, place_flags.speech_model, place_flags.read_model
        models = Models(load, model, *others, asdict(vector_flags), asdict(media_flags))
        key = "" if place_flags.places else models.sight.key
        store = stack.enter_context(closing(VectorStore(index or default_location(), key)))
        paths = [path for path in files_under(folder, skip) if not store.owns(path)]
        if place_flags.places:
            finder = Finder(store, models, media_flags.open, skip, _announce)
            with progress_bar():
                matches = finder.find(wanted, paths)
            _print_places(islice(takewhile(lambda m: m.score >= least, matches), top), as_json)
            note(f"[{finder.searched:,} places, {finder.indexed:,} files newly indexed]")
            return
        with progress_bar():
            vector, embedder = models.sight.vector(wanted), models.sight.documents
            ranking = rank(vector, paths, media_flags.open, embedder, store, skip)

    for score, path in takewhile(lambda match: match[0] >= least, ranking.matches[:top]):
        if as_json:
            print_json({"score": score, "path": path})
        else:
            print_row(f"{score:.4f}", path)
    note(f"[{len(ranking.matches)} files, {ranking.embedded} newly embedded]")


def _prune(index: Path | None, folder: str | None) -> None:
    from inlaid.search import default_location
    from inlaid.search.database import Database
    from inlaid.search.pruning import prune

    with closing(Database(index or default_location())) as database:
        note(f"[{prune(database, folder):,} deleted files pruned from {database.location}]")


def _announce(files: Counter[str], amounts: Counter[str]) -> None:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'s' * (count != 1)}"

    videos, seconds = (own["video"] + own["silent video"] for own in (files, amounts))
    entries = [
        (videos, "video", f" ({clock(seconds)})"),
        (files["sound"], "recording", f" ({clock(amounts['sound'])})"),
        (files["document"], "document", f" ({counted(amounts['document'], 'page')})"),
        (files["text"], "text", f" ({amounts['text'] / 1000:,.0f} kB)"),
        (files["picture"], "picture", ""),
    ]
    if listed := ", ".join(counted(count, noun) + size for count, noun, size in entries if count):
        note(f"To index: {listed}. If it is stopped, the next search goes on from there.")


def _print_places(matches: Iterable["Match"], as_json: bool) -> None:
    for score, path, how, place, marks in matches:
        label = f"p. {place.page}" if place.page else f"line {place.line}" if place.line else ""
        label = label if place.start is None else clock(place.start)
        if as_json:
            words = list(dict.fromkeys(place.text[mark.start : mark.stop] for mark in marks))
            known = {name: value for name, value in place._asdict().items() if value is not None}
            print_json(
                {"score": score, "path": path, "place": label, "how": how, **known, "words": words}
            )
            continue
        print_row(f"{score:.4f}", path, label)
        if place.text and sys.stdout.isatty():
            print_marked(place.text, marks)
