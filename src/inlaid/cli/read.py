"""`inlaid read`"""

import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

from typer import Argument, Exit, Option

from inlaid import progress
from inlaid.cli import flags, output
from inlaid.cli.terminal import note, note_warning, print_text, progress_bar
from inlaid.errors import InlaidError, InputError
from inlaid.models import defaults
from inlaid.results import Page

if TYPE_CHECKING:
    from inlaid.tasks.read import Scan

JSON_VERSION = 1


class Format(StrEnum):
    md = "md"
    text = "text"
    json = "json"
    doctags = "doctags"


@flags.with_flag_groups
def read(
    files: Annotated[list[str], Argument(help="PDFs, TIFFs and pictures: paths or URLs.")],
    *,
    model: flags.Model = defaults.READ_MODEL,
    pages: flags.Pages = None,
    form: Annotated[Format, Option("--format", help="How to write a reading.")] = Format.md,
    out_dir: Annotated[Path | None, Option(help="Save each reading and its figures here.")] = None,
    skip_existing: flags.SkipExisting = False,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Turn documents into Markdown. The status is 2 if a file failed or a page is incomplete."""
    form = Format.json if as_json else form
    suffix = "txt" if form == Format.text else form
    targets = output.targets_in(out_dir, files, suffix, skip_existing, "readings")
    if out_dir and not (files := list(targets)):
        return

    from inlaid.media import Document
    from inlaid.tasks.read import scans

    documents, failed = [Document(file, pages) for file in files], False
    with engine_flags.serving(model, "chat") as service:
        if form == Format.doctags and not service.tokenizer.has_doctags:
            raise InputError(f"model {model!r} writes no DocTags; choose another --format")
        with closing(scans(service, documents)) as outcomes:
            for number, file in enumerate(files, 1):
                place = f"File {number:,} of {len(files):,}: " * (len(files) > 1)
                own = _OneFile(outcomes, place)
                try:
                    _deliver(file, own, form, targets.get(file), has_heading=len(files) > 1)
                except InlaidError as error:
                    if own.is_waiting:  # The engine failed. A file's own error comes as an outcome.
                        raise
                    note(f"inlaid: {error}")
                    own.skip_rest()
                failed |= not own.is_complete
    if failed:
        raise Exit(2)


class _OneFile:
    """Takes one file's pages from those of all files. It shows progress, and prints warnings."""

    def __init__(self, outcomes: Iterator["Scan | InlaidError"], place: str) -> None:
        self._outcomes, self._place = outcomes, place
        self._done, self._count = 0, 1
        self.is_complete, self.is_waiting = True, False

    def __iter__(self) -> Iterator["Scan"]:
        while self._done < self._count:
            with progress_bar():
                known = f" of {self._count:,}" * bool(self._done)
                task = f"{self._place}page {self._done + 1:,}{known}"
                progress.callback.get()(task.capitalize(), self._done, self._count)
                self.is_waiting = True
                outcome = next(self._outcomes)
                self._done, self.is_waiting = self._done + 1, False
            if isinstance(outcome, InlaidError):
                self._done = self._count
                raise outcome
            self._count = outcome.count
            self.is_complete &= outcome.page.complete
            for line in outcome.page.warnings:
                note_warning(line)
            yield outcome

    def skip_rest(self) -> None:
        self.is_complete = False
        for _ in self:
            pass


def _deliver(
    file: str, scans: Iterable["Scan"], form: Format, target: Path | None, has_heading: bool
) -> None:
    """Print a reading page by page, or save it as `target` once it and its figures are whole."""
    is_linked = form in (Format.md, Format.json)
    pages = (_with_figures(scan, target) if target and is_linked else scan.page for scan in scans)
    if target:
        text = "".join(_pieces(file, pages, form))
        output.save({target: text.encode(errors="replace")}, backup=True)
        return
    heading = f"==> {file} <==\n" * (has_heading and form != Format.json)
    for index, piece in enumerate(_pieces(file, pages, form)):
        print_text(piece if index else heading + piece)


def _pieces(file: str, pages: Iterable[Page], form: Format) -> Iterator[str]:
    if form == Format.json:
        listed = [asdict(page) for page in pages]
        yield json.dumps({"version": JSON_VERSION, "file": file, "pages": listed}) + "\n"
    elif form == Format.doctags:
        yield from ((page.doctags or "<doctag></doctag>") + "\n" for page in pages)
    else:
        texts = (page.markdown if form == Format.md else page.text for page in pages)
        for index, text in enumerate(filter(None, texts)):
            yield "\n" * bool(index) + text + "\n"


def _with_figures(scan: "Scan", target: Path) -> Page:
    """Saves a page's figures in a folder beside `target`, and links them in its Markdown."""
    from inlaid.documents.markdown import to_markdown

    links = {}
    for count, (index, figure) in enumerate(scan.figures(), 1):
        relative = f"{target.stem}_figures/page-{scan.page.number}-{count}.png"
        figure.save(file := io.BytesIO(), "PNG")
        output.save({target.parent / relative: file.getvalue()}, backup=True)
        links[index] = quote(os.fsencode(relative))
    return replace(scan.page, markdown=to_markdown(scan.page.blocks, links))
