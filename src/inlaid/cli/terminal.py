"""Results go to stdout; progress, thinking and timings to stderr."""

import json
import os
import sys
import threading
from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import chain
from typing import TextIO

from inlaid import progress
from inlaid.cli.interrupts import cleaning_up
from inlaid.errors import TextForMedia
from inlaid.results import Delta, Reply

# A model can be led to write escape sequences, which a terminal would obey.
_CONTROLS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n"}
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*_CONTROLS, *b"\t\n")}


def note(text: str) -> None:
    print(" ".join(text.splitlines()).translate(_CONTROLS), file=sys.stderr, flush=True)


def note_warning(line: str) -> None:
    note(f"inlaid: warning: {line}")


def note_skipped(error: Exception, for_text: str = "") -> None:
    """`for_text` is this command's remedy for a text or a PDF, if it has one."""
    told = str(error)
    if isinstance(error, TextForMedia):
        told = "; ".join(filter(None, [error.without_remedy, for_text]))
    note(f"inlaid: skipped {told}")


def print_row(*cells: str) -> None:
    """Print one line of cells between tabs, with controls escaped. A path keeps its bytes."""
    line = "\t".join(cell.translate(_ESCAPES) for cell in cells)
    sys.stdout.flush()
    sys.stdout.buffer.write(os.fsencode(line) + b"\n")
    sys.stdout.buffer.flush()


def print_marked(text: str, marks: Sequence[range]) -> None:
    """Print an indented line of `text` from near its first mark on, with the marks in bold."""
    from rich.console import Console
    from rich.text import Text

    line = Text(text.translate(_CONTROLS))
    for mark in marks:
        line.stylize("bold", mark.start, mark.stop)
    start = text.rfind(" ", 0, max(0, marks[0].start - 30)) + 1 if marks else 0
    Console().print(
        Text("\t" + "..." * bool(start)) + line[start:], no_wrap=True, overflow="ellipsis"
    )


def print_text(text: str) -> None:
    _write(text, sys.stdout)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show the block's progress on a terminal, from its first report on."""
    if not (sys.stderr.isatty() or os.environ.keys() & {"FORCE_COLOR", "TTY_COMPATIBLE"}):
        yield  # Nothing would be shown, so the time of importing rich is saved.
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    row, lock, over = bar.add_task(""), threading.Lock(), False

    def show(task: str, done: int, total: int) -> None:
        with lock:
            if not over:
                bar.update(row, description=task, completed=done, total=total)
                bar.start()

    def show_cursor() -> None:
        if bar.live.is_started:  # Bypasses the console's lock, which a stopped thread may hold.
            os.write(console.file.fileno(), b"\x1b[?25h\n")

    token = progress.callback.set(show)
    with cleaning_up(show_cursor):
        try:
            yield
        finally:
            progress.callback.reset(token)
            with lock:
                over = True
                bar.stop()


def print_answer(
    deltas: Generator[Delta], as_json: bool = False, warned: Container[str] = ()
) -> Reply:
    """Stream an answer, then its warnings, except those that the user was `warned` of before."""
    with closing(deltas):
        with progress_bar():
            first = next(deltas)
        begun = False
        for delta in chain([first], deltas):
            if delta.reasoning and not as_json:
                _write(delta.reasoning, sys.stderr)
            text = delta.text if begun else delta.text.lstrip(" ")
            if text and not as_json:
                begun = True
                _write(text, sys.stdout)
    reply = delta.reply
    assert reply
    if as_json:
        print_json(asdict(reply))
    else:
        print(flush=True)
    for line in reply.warnings:
        if line not in warned:
            note_warning(line)
    if reply.finish_reason == "length":
        note(f"The answer was cut at {len(reply.token_ids)} tokens (--max-tokens, or the context).")
    note(_summary(reply))
    return reply


def _write(text: str, file: TextIO) -> None:
    if file.isatty():
        text = text.replace("\r", "").translate(_CONTROLS)
    encoding = file.encoding
    print(text.encode(encoding, "replace").decode(encoding), end="", file=file, flush=True)


def _summary(reply: Reply) -> str:
    first, total, count = reply.timings["first_token"], reply.timings["total"], len(reply.token_ids)
    cached = f" ({reply.cached_tokens} cached)" if reply.cached_tokens else ""
    speed = f" at {(count - 1) / (total - first):.0f}/s" if count > 1 else ""
    return (
        f"[{reply.prompt_tokens} tokens in{cached}, first out after {first:.2f} s, {count}{speed}]"
    )
