"""`inlaid transcribe`"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from inlaid import progress
from inlaid.cli import flags, output
from inlaid.cli.terminal import note, note_warning, print_text, progress_bar
from inlaid.errors import InlaidError
from inlaid.models import defaults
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
    model: flags.Model = defaults.TRANSCRIBE_MODEL,
    form: Annotated[Format, Option("--format", help="How to write a transcript.")] = Format.text,
    language: Annotated[str | None, Option(help="A code such as en; else detected.")] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str, Option(help="Names and spellings to expect.")] = "",
    track: flags.Track = None,
    out_dir: Annotated[Path | None, Option(help="Save each transcript in this folder.")] = None,
    skip_existing: flags.SkipExisting = False,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Write down what is said. Several files are worked on together."""
    form = Format.json if as_json else form
    suffix = "txt" if form == Format.text else form
    targets = output.targets_in(out_dir, files, suffix, skip_existing, "transcripts")
    if out_dir and not (files := list(targets)):
        return

    from inlaid.media import Audio
    from inlaid.models.family import TranscriptionParams
    from inlaid.tasks import transcribe as transcription

    options = TranscriptionParams(language, translate, prompt)
    shares, failed = [0] * len(files), False

    def work(index: int) -> Transcript:
        progress.callback.set(partial(advance, index))
        return transcription.transcribe(service, Audio(files[index], track=track), options)

    def advance(index: int, task: str, done: int, total: int) -> None:
        shares[index] = SHARES * done // total
        report(task, sum(shares), SHARES * len(files))

    def deliver(file: str, transcript: Transcript) -> None:
        for line in transcript.warnings:
            note_warning(line if file[-40:] in line else f"{file}: {line}")
        text = _render(transcript, form, file)
        if out_dir:
            output.save({targets[file]: text.encode(errors="replace")}, backup=True)
        else:
            has_heading = len(files) > 1 and form != Format.json
            print_text(f"==> {file} <==\n" * has_heading + text)

    # The engine closes first, which ends the threads' work if we are interrupted.
    with (
        ThreadPoolExecutor(FILES_AT_ONCE) as threads,
        engine_flags.serving(model, "transcribe") as service,
    ):
        report: progress.Callback = progress.ignore
        futures = [threads.submit(Context().run, work, index) for index in range(len(files))]
        for file, future in zip(files, futures, strict=True):
            try:
                with progress_bar():
                    report = progress.callback.get()
                    transcript = future.result()
                deliver(file, transcript)
            except InlaidError as error:
                note(f"inlaid: {error}")
                failed = True
    if failed:
        raise Exit(2)


def _render(transcript: Transcript, form: Format, file: str) -> str:
    match form:
        case Format.srt:
            return transcript.to_srt()
        case Format.vtt:
            return transcript.to_vtt()
        case Format.json:
            return json.dumps({"file": file, **asdict(transcript)}) + "\n"
    return transcript.text + "\n"
