"""`inlaid speak`"""

import sys
from collections.abc import Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from inlaid.cli import flags, output
from inlaid.cli.terminal import note, print_json, progress_bar
from inlaid.errors import InputError
from inlaid.models import defaults

if TYPE_CHECKING:
    from inlaid.media.speech import Speech


@flags.with_flag_groups
def speak(
    text: Annotated[str, Argument(help="What to say; - reads it from stdin.")],
    *,
    out: Annotated[
        Path, Option("--out", "-o", help="A .wav, .mp3, .flac, .opus or .pcm file; - is stdout.")
    ] = Path("speech.wav"),
    voice: Annotated[str | None, Option(help="A voice file, or a name in INLAID_VOICES.")] = None,
    seed: Annotated[int | None, Option(help="Makes the speech repeatable.")] = None,
    skip_existing: flags.SkipExisting = False,
    model: flags.Model = defaults.SPEAK_MODEL,
    as_json: flags.AsJson = False,
    engine_flags: flags.EngineFlags,
) -> None:
    """Say a text, into a sound file."""
    from inlaid.media.speech import format_of, write
    from inlaid.models.family import SpeechParams
    from inlaid.tasks.speak import MAX_CHARACTERS, SpeechJob, check_text

    form, piped = format_of(out), str(out) == "-"
    if not piped:
        if output.is_skipped(out, skip_existing):
            return
        output.require_writable(out)
        output.require_distinct([out], inputs=[voice])
    elif as_json or sys.stdout.isatty():
        raise InputError("--out - writes sound to stdout; redirect that, and leave out --json")
    if text == "-":
        text = _read_stdin(MAX_CHARACTERS)
    check_text(text)
    if model == defaults.SPEAK_MODEL:
        defaults.require_voice(voice, text)
    seconds = 0.0

    def timed(pieces: Iterator["Speech"]) -> Iterator["Speech"]:
        nonlocal seconds
        for piece in pieces:
            seconds += len(piece.samples) / piece.sample_rate
            yield piece

    with engine_flags.serving(model, "speak") as service, progress_bar():
        job = SpeechJob(service, SpeechParams(text, voice, seed))
        with (
            nullcontext(sys.stdout.buffer) if piped else output.replacing(out, backup=True) as file,
            closing(job.pieces()) as pieces,
        ):
            write(timed(pieces), form, file)
    if as_json:
        print_json({"file": str(out), "duration": seconds})
    note(f"[{seconds:.1f} s of speech in {'stdout' if piped else out}]")


def _read_stdin(characters: int) -> str:
    """Read stdin as text, but only enough of it to tell that it has more than `characters`."""
    data = sys.stdin.buffer.read(4 * (characters + 2))
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return data.decode(encoding, "replace" if len(data) > 4 * (characters + 1) else "strict")
    except UnicodeDecodeError:
        raise InputError("stdin is not UTF-8 text; convert it first") from None
