"""`inlaid chat`"""

import codecs
import difflib
import io
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from inlaid.cli import flags
from inlaid.cli.hearing import with_transcripts
from inlaid.cli.interrupts import cleaning_up, surviving_ctrl_c
from inlaid.cli.terminal import note, print_answer, progress_bar
from inlaid.errors import InlaidError, InputError
from inlaid.models import defaults

HELP = "/file PATH... attaches to your next message, /clear starts again, /exit or Ctrl-D leaves."
COMMANDS = ("/file", "/clear", "/exit", "/quit", "/help")


@flags.with_flag_groups
def chat(
    files: Annotated[list[str] | None, Argument(help="Files for the first message.")] = None,
    *,
    model: flags.Model = defaults.CHAT_MODEL,
    system: flags.System = None,
    as_json: flags.AsJson = False,
    pages: flags.Pages = None,
    transcribe: flags.Transcribe = True,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
    sampling: flags.SamplingFlags,
) -> None:
    """Hold a conversation. A picture is read once, however often you ask about it."""
    from inlaid.media.detect import attachment

    media = asdict(media_flags) | {"pages": pages}
    attached = [attachment(path, media) for path in files or ()]
    keywords = sampling.keywords()
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    history = opening
    warned: set[str] = set()  # Each turn repeats the warnings of the whole history.
    with progress_bar():
        engine = engine_flags.open(model)
    note(HELP)
    with engine, surviving_ctrl_c(), _restoring_terminal():
        for line in _lines():
            command = line.split(maxsplit=1)[0]
            try:
                if command in ("/exit", "/quit"):
                    return
                if command == "/clear":
                    history, attached, warned = opening, [], set()
                elif command == "/file":
                    paths = _paths(line.removeprefix(command).lstrip())
                    attached += [attachment(path, media) for path in paths]
                elif command == "/help":
                    note(HELP)
                elif meant := _mistyped(command):
                    raise InputError(f"there is no command {command}; did you mean {meant}?")
                else:
                    # A turn that fails takes its files with it, or they could block later turns.
                    given, attached = attached, []
                    given = with_transcripts(given, engine._service, transcribe)
                    content = [*given, line] if given else line
                    asked = [*history, {"role": "user", "content": content}]
                    reply = print_answer(engine.stream(asked, **keywords), as_json, warned)
                    warned.update(reply.warnings)
                    history = [*asked, {"role": "assistant", "content": reply.text.lstrip(" ")}]
            except InlaidError as error:
                note(f"inlaid: {error}")
            except KeyboardInterrupt:
                note(" Stopped; that turn is forgotten.")


def _restoring_terminal() -> AbstractContextManager[None]:
    """Restore the terminal's echo, which readline turns off, even if a signal ends the process."""
    if sys.platform == "win32" or not sys.stdin.isatty():  # Windows has no readline.
        return nullcontext()
    import termios

    modes = termios.tcgetattr(sys.stdin)

    def restore() -> None:
        with suppress(termios.error):  # The terminal has hung up.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)

    return cleaning_up(restore)


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        _read_leniently(sys.stdin)
    interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").lstrip("\ufeff").strip():
                yield line


def _read_leniently(stdin: io.TextIOWrapper) -> None:
    """Accept UTF-16 and any line ending on stdin. Bytes that do not decode get a warning."""
    raw = stdin.buffer
    start = raw.peek(2) if isinstance(raw, io.BufferedReader) and not raw.isatty() else b""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        stdin.reconfigure(encoding="utf-16", errors="replace", newline=None)
    else:
        stdin.reconfigure(errors="surrogateescape", newline=None)


def _mistyped(word: str) -> str | None:
    """The command that `word` nearly spells, if any. A message may begin with a path like /etc."""
    close = word.startswith("/") and difflib.get_close_matches(word.lower(), COMMANDS, cutoff=0.8)
    return close[0] if close else None


def _paths(text: str) -> list[str]:
    """Read the argument of /file: one path as it stands, or several as a shell would split them."""
    with suppress(OSError):
        if Path(whole := _at_home(text)).is_file():
            return [whole]
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.sep == "\\":  # There a backslash is part of a path, and so is an apostrophe.
        lexer.escape, lexer.quotes = "", '"'
    try:
        words = list(lexer)
    except ValueError as error:
        raise InputError(f"cannot read those paths: {error}") from None
    if not words:
        raise InputError("/file needs a path or a URL")
    return [_at_home(word) for word in words]


def _at_home(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith(("~/", f"~{os.sep}")) else path
