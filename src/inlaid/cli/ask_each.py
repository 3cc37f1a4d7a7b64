"""`inlaid ask --each`"""

import glob
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from inlaid.cli import flags, interrupts, output
from inlaid.cli.batch import RAY_SHUTDOWN_SECONDS
from inlaid.cli.terminal import note, note_skipped, note_warning, print_text, progress_bar
from inlaid.errors import InputError
from inlaid.server.settings import Settings

if TYPE_CHECKING:
    from inlaid.documents.question import Question


@dataclass
class EachFlags:
    each: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="A row for each file here: a file, a folder or a pattern."),
    ] = None
    out: Annotated[
        Path | None, Option(help="The table of --each, in .csv or .jsonl. A job resumes from it.")
    ] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run --each on this Ray cluster, or local.")
    ] = None


def ask_each(
    question: "Question",
    more: list[str],
    media: dict[str, Any],
    given: EachFlags,
    model: str,
    engine_flags: flags.EngineFlags,
) -> None:
    """`more` holds the other files of a pattern that a shell expanded after `--each`."""
    from inlaid.batch.each import Each
    from inlaid.media.document.selection import read_ranges

    try:
        read_ranges(media["pages"])
    except ValueError:
        raise InputError("--pages counts from 1, as in 1-3,7 or 5-") from None
    out, named = given.out, [*(given.each or ()), *more]
    if out:
        output.require_distinct([out], inputs=named)
    found = (file for path in named for file in _files_of(path))
    unique = {os.path.realpath(file): file for file in reversed(list(found))}
    unique.pop(os.path.realpath(out) if out else "", None)
    if not (files := sorted(unique.values())):
        raise InputError(f"{named[0]}: has no files; name files, a folder or a pattern")
    job = Each(
        files, question, media, Settings([model], engine_options=engine_flags.options()), given.ray
    )
    with (
        interrupts.grace(RAY_SHUTDOWN_SECONDS) if given.ray else nullcontext(),
        progress_bar() if out or not sys.stdout.isatty() else nullcontext(),
    ):
        earlier, problems = job.to_file(out) if out else (0, job.to_stream(_print_rows))
    if problems.rows:
        note_warning(f"{problems.rows:,} with a problem, such as {problems.first}")
    place = f" in {out}" * bool(out) + f", {earlier:,} from before" * bool(earlier)
    note(f"[{len(files):,} row{'s' * (len(files) > 1)}{place}]")


def _files_of(path: str) -> Iterator[str]:
    from inlaid.search.files import files_under

    if "://" in path:
        yield path
        return
    if path == "-":
        raise InputError("--each takes files, and cannot read stdin; save it first")
    matches = [path] if os.path.lexists(path) else glob.glob(path, recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"{path}: no such file, and no file matches it; check the path")
    for match in map(os.path.normpath, matches):
        if os.path.isdir(match):  # noqa: PTH112 (never raises)
            yield from map(os.path.normpath, files_under(match, note_skipped))
        else:
            yield match


def _print_rows(text: str) -> None:
    print_text(text.replace("\r\n", "\n"))  # The stream ends lines as its system does.
