"""`inlaid transcribe`"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Any

from typer import Argument, Exit, Option

from inlaid import progress
from inlaid.cli import flags, output
from inlaid.cli.terminal import note, note_warning, print_text, progress_bar
from inlaid.errors import InlaidError
from inlaid.models import defaults
from inlaid.results import Transcript
from inlaid.subtitles import Limits

FILES_AT_ONCE = 8
SHARES = 1000  # Each file's part of the progress bar has this many steps.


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
    words: Annotated[bool, Option("--words", help="Give the times of words too.")] = False,
    line_width: Annotated[int, Option(help="Characters in a subtitle's line.")] = Limits.line_width,
    max_lines: Annotated[int, Option(help="Lines in a subtitle.")] = Limits.max_lines,
    max_seconds: Annotated[
        float, Option(help="The most that a subtitle lasts.")
    ] = Limits.max_seconds,
    segments: Annotated[bool, Option("--segments", help="A subtitle for each phrase.")] = False,
    out_dir: Annotated[Path | None, Option(help="Save each transcript in this folder.")] = None,
    skip_existing: flags.SkipExisting = False,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Write down what is said. Several files are worked on together."""
    form, cut = Format.json if as_json else form, Limits(line_width, max_lines, max_seconds)
    suffix = "txt" if form == Format.text else form
    targets = output.targets_in(out_dir, files, suffix, skip_existing, "transcripts")
    if out_dir and not (files := list(targets)):
        return

    from inlaid.media import Audio
    from inlaid.models.family import TranscriptionParams
    from inlaid.tasks import transcribe as transcription

    has_cues = form in (Format.srt, Format.vtt)
    limits = asdict(cut) if has_cues and not segments else {}
    # On a terminal, plain text is shown as it is heard.
    is_live = form == Format.text and not (out_dir or words) and sys.stdout.isatty()
    heard: list[SimpleQueue[str | None]] = [SimpleQueue() for _ in files]
    shares, current, failed = [0] * len(files), 0, False
    report: progress.Callback = progress.ignore
    tasks: dict[int, str] = {}  # What each file has last reported.

    def work(index: int) -> Transcript:
        progress.callback.set(partial(advance, index))
        timed = (bool(limits) and transcription.can_time_words(service)) if has_cues else words
        try:
            options = TranscriptionParams(language, translate, prompt, words=timed)
            audio = Audio(files[index], track=track)
            if not is_live:
                return transcription.transcribe(service, audio, options)
            job = transcription.Transcription(service, audio, options)
            for segment, _ in job.heard():
                heard[index].put(segment.text)
            return job.transcript
        finally:
            heard[index].put(None)

    def advance(index: int, task: str, done: int, total: int) -> None:
        shares[index], tasks[index] = SHARES * done // total, task
        show_progress()

    def show_progress() -> None:
        place = f"File {current + 1:,} of {len(files):,}: " * (len(files) > 1)
        report(place + tasks.get(current, "Listening"), sum(shares), SHARES * len(files))

    def wait(index: int) -> None:
        """Shows progress until the file is done. Text is printed while the bar is away."""
        nonlocal report
        line: str | None = ""
        while line is not None:
            with progress_bar():
                report = progress.callback.get()
                show_progress()
                line = heard[index].get()
            if line is not None:
                print_text(line + "\n")

    # The engine closes first, which ends the threads' work if we are interrupted.
    with (
        ThreadPoolExecutor(FILES_AT_ONCE) as threads,
        engine_flags.serving(model, "transcribe") as service,
    ):
        futures = [threads.submit(Context().run, work, index) for index in range(len(files))]
        for current, file in enumerate(files):
            heading = f"==> {file} <==\n" * (len(files) > 1 and form != Format.json)
            try:
                print_text(heading * is_live)
                wait(current)
                transcript = futures[current].result()
                for line in transcript.warnings:
                    note_warning(line if file[-40:] in line else f"{file}: {line}")
                text = _render(transcript, form, file, limits)
                if out_dir:
                    output.save({targets[file]: text.encode(errors="replace")}, backup=True)
                elif not is_live:
                    print_text(heading + text)
            except InlaidError as error:
                note(f"inlaid: {error}")
                failed = True
    if failed:
        raise Exit(2)


def _render(transcript: Transcript, form: Format, file: str, limits: dict[str, Any]) -> str:
    match form:
        case Format.srt:
            return transcript.to_srt(**limits)
        case Format.vtt:
            return transcript.to_vtt(**limits)
        case Format.json:
            return json.dumps({"file": file, **asdict(transcript)}) + "\n"
    words = [word for segment in transcript.segments for word in segment.words]
    lines = [f"{word.start:.2f}\t{word.end:.2f}\t{word.text}" for word in words]
    return "\n".join(lines or [transcript.text]) + "\n"
