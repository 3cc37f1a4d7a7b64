"""`inlaid search`"""

import json
import os
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from inlaid.cli import flags
from inlaid.cli.terminal import note, note_skipped, print_json, print_row, progress_bar
from inlaid.errors import InputError
from inlaid.models import defaults

TERMINAL_LINES = 20


@flags.with_flag_groups
def search(
    query: Annotated[str, Argument(help="Text, or a file to find the likes of.")],
    folder: Annotated[str, Argument(help="Searched at any depth.")],
    *,
    model: flags.Model = defaults.EMBED_MODEL,
    top: Annotated[
        int | None, Option(min=1, help="Show this many. By default 20 on a terminal, else all.")
    ] = None,
    index: Annotated[
        Path | None, Option(help="Keep vectors in this file, not in your cache folder.")
    ] = None,
    as_json: flags.AsJson = False,
    vector_flags: flags.VectorFlags,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
) -> None:
    """List a folder's pictures, sound and video, the best match first."""
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise InputError(f"{folder}: is not a folder; the query comes first, then the folder")
    if not query.strip():
        raise InputError("the query is empty; give some text, or a file")
    wanted = media_flags.open(query) if os.path.isfile(query) else query  # noqa: PTH113

    from inlaid.search import VectorStore, default_location, files_under, rank
    from inlaid.tasks.embed import Embedder

    with engine_flags.serving(model, "embed") as service, progress_bar():
        (vector,) = Embedder(service, role="query", **asdict(vector_flags)).all([wanted]).values
        embedder = Embedder(service, role="document", **asdict(vector_flags))
        media_options = asdict(media_flags)
        if media_flags.track is None:
            del media_options["track"]  # Keys of released indexes have no such field.
        options = service.config.precisions, asdict(vector_flags), media_options
        key = json.dumps([service.config.revision(), *options], sort_keys=True)
        with closing(VectorStore(index or default_location(), key)) as store:
            paths = [path for path in files_under(folder, note_skipped) if not store.owns(path)]
            ranking = rank(vector, paths, media_flags.open, embedder, store, note_skipped)

    for score, path in ranking.matches[: top or (TERMINAL_LINES if sys.stdout.isatty() else None)]:
        if as_json:
            print_json({"score": score, "path": path})
        else:
            print_row(f"{score:.4f}", path)
    note(f"[{len(ranking.matches)} files, {ranking.embedded} newly embedded]")
