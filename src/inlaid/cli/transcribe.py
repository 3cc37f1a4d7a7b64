"""`inlaid transcribe`"""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from inlaid import progress
from inlaid.cli import flags
from inlaid.cli.output import replacing, require_writable
from inlaid.cli.terminal import note, print_text, progress_bar
from inlaid.errors import InlaidError, InputError
from inlaid.results import Transcript

FILES_AT_ONCE = 8
SHARES = 1000  # Of the progress bar, for each file.


class Format(StrEnum):
    text = "text"
    json = "json"
    srt = "srt"
    vtt = "vtt"


@flags.with_flag_groups
def transcribe(
    files: Annotated[list[str], Argument(help="Sound or video: paths or URLs.")],
    *,
    model: flags.Model = flags.TRANSCRIBE_MODEL,
    form: Annotated[Format, Option("--format", help="How to write a transcript.")] = Format.text,
    language: Annotated[str | None, Option(help="A code such as en; else detected.")] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str, Option(help="Names and spellings to expect.")] = "",
    out_dir: Annotated[Path | None, Option(help="Save each transcript in this folder.")] = None,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Write down what is said. Several files are worked on together."""
    from inlaid.models.family import Listening
    from inlaid.runtime import transcription

    form = Format.json if as_json else form
    targets = _targets(files, out_dir, form) if out_dir else [None] * len(files)
    asked, shares, failed = Listening(language, translate, prompt), [0] * len(files), False

    def work(index: int) -> Transcript:
        progress.listener.set(partial(advance, index))
        return transcription.transcribe(service, files[index], asked)

    def advance(index: int, task: str, done: int, total: int) -> None:
        shares[index] = SHARES * done // total
        report(task, sum(shares), SHARES * len(files))

    # The engine closes first, which ends the threads' work if we are interrupted.
    with (
        ThreadPoolExecutor(FILES_AT_ONCE) as threads,
        engine_flags.serving(model, "transcribe") as service,
    ):
        report: progress.Listener = progress.ignore
        futures = [threads.submit(Context().run, work, index) for index in range(len(files))]
        for file, target, future in zip(files, targets, futures, strict=True):
            with progress_bar():
                report = progress.listener.get()
                error = future.exception()
            if isinstance(error, InlaidError):
                note(f"inlaid: {error}")
                failed = True
            elif target:
                with replacing(target) as saved:
                    saved.write(_spelled(future.result(), form, file).encode(errors="replace"))
            else:
                has_heading = len(files) > 1 and form != Format.json
                print_text(
                    f"==> {file} <==\n" * has_heading + _spelled(future.result(), form, file)
                )
    if failed:
        raise Exit(2)


def _targets(files: list[str], folder: Path, form: Format) -> list[Path]:
    suffix = "txt" if form == Format.text else form
    targets = [folder / f"{Path(file).stem}.{suffix}" for file in files]
    target, count = Counter(targets).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} transcripts would be saved as {target}; make separate runs")
    for target in targets:
        require_writable(target)
    return targets


def _spelled(transcript: Transcript, form: Format, file: str) -> str:
    match form:
        case Format.srt:
            return transcript.to_srt()
        case Format.vtt:
            return transcript.to_vtt()
        case Format.json:
            return json.dumps({"file": file, **asdict(transcript)}) + "\n"
    return transcript.text + "\n"
