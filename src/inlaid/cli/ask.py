"""`inlaid ask`"""

import json
import os
import stat
import sys
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from inlaid.cli import flags
from inlaid.cli.ask_each import EachFlags, ask_each
from inlaid.cli.hearing import with_transcripts
from inlaid.cli.terminal import note, note_warning, print_answer, print_text, progress_bar
from inlaid.errors import InputError
from inlaid.models import defaults
from inlaid.results import Delta, Reply

if TYPE_CHECKING:
    from inlaid.documents.question import Question
    from inlaid.prompt import Part

DEFAULT_MAX_TOKENS = 512
FIELD_TOKENS = 64
STDIN = "-"


@flags.with_flag_groups
def ask(
    question: Annotated[str, Argument(help="What to ask.")],
    files: Annotated[
        list[str] | None,
        Argument(help="Pictures, documents, text, sound and video: paths, URLs, or - for stdin."),
    ] = None,
    *,
    model: flags.Model = defaults.CHAT_MODEL,
    system: flags.System = None,
    as_json: flags.AsJson = False,
    pages: flags.Pages = None,
    transcribe: flags.Transcribe = True,
    fields: Annotated[
        str | None, Option(help="Values to find, as in shop,date:date,total:number,paid:cash|card.")
    ] = None,
    date_order: Annotated[
        str | None, Option(metavar="dmy|mdy", help="How to read a date such as 03/04/2025.")
    ] = None,
    each_flags: EachFlags,
    engine_flags: flags.EngineFlags,
    media_flags: flags.MediaFlags,
    sampling: flags.SamplingFlags,
) -> None:
    """Ask one question about any mix of files, or about each of many. The answer is cut at 512
    tokens by default."""
    if _is_media_file(question):
        raise InputError(f'the question comes first, as in: inlaid ask "What is this?" {question}')
    files, media = files or [], asdict(media_flags) | {"pages": pages}
    asked = _read_question(question, system, fields, date_order, sampling, bool(each_flags.each))
    if each_flags.each:
        if as_json:
            raise InputError("--each writes a table; for JSON, give --out a name in .jsonl")
        _note_unread_stdin(files, "save it and give that file")
        ask_each(
            asked, files, media | {"no_transcribe": not transcribe}, each_flags, model, engine_flags
        )
        return
    if each_flags.out or each_flags.ray:
        raise InputError("--out and --ray go with --each, which names the files to make rows of")
    parts = _attach(files, media)
    _note_unread_stdin(files, "give - as a file")
    has_schema = asked.sampling["schema"] is not None
    if asked.fields or (has_schema and parts):
        fits = _extract(asked, parts, model, engine_flags, as_json, transcribe)
    else:
        with progress_bar():
            engine = engine_flags.open(model)
        with engine:
            parts = with_transcripts(parts, engine._service, transcribe)
            reply = print_answer(engine.stream(asked.messages(parts), **asked.sampling), as_json)
        fits = not has_schema or _is_json(reply.text)
    if not fits:
        note("inlaid: the answer is not whole JSON that fits the schema")
        raise Exit(2)


def _read_question(
    text: str,
    system: str | None,
    spec: str | None,
    date_order: Any,
    sampling: flags.SamplingFlags,
    is_table: bool,
) -> "Question":
    from inlaid.documents.fields import fields_of, read_fields
    from inlaid.documents.question import Question

    if date_order not in (None, "dmy", "mdy"):
        raise InputError(f"--date-order must be dmy or mdy, not {date_order!r:.40}")
    if spec is not None and sampling.schema is not None:
        raise InputError("give either --fields or --schema")
    keywords, fields = sampling.keywords(), [] if spec is None else read_fields(spec)
    if is_table and isinstance(keywords["schema"], dict):
        fields = fields_of(keywords["schema"]) or []
    if sampling.max_tokens is None:
        usual = FIELD_TOKENS if fields else DEFAULT_MAX_TOKENS
        keywords["max_tokens"] = max(usual, sampling.min_tokens or 0)
    if fields and sampling.temperature is None:
        keywords["temperature"] = 0
    return Question(text, system, keywords, fields, date_order)


def _attach(files: list[str], options: dict[str, Any]) -> list["Part"]:
    """Open each file as media or as text. Among several files, a text follows its file's name."""
    from inlaid.media.detect import attachment
    from inlaid.media.source import fetch

    if files.count(STDIN) > 1:
        raise InputError("stdin can be read only once; give - once")
    parts: list[Part] = []
    for file in files:
        part = attachment(fetch(_Stdin(), "stdin") if file == STDIN else file, options)
        is_named = isinstance(part, str) and len(files) > 1 and file != STDIN
        parts.append(f"{Path(file).name}:\n{part}" if is_named else part)
    return parts


class _Stdin:
    name = "stdin"

    def read(self, size: int) -> bytes:
        return sys.stdin.buffer.read(size)


def _note_unread_stdin(files: list[str], remedy: str) -> None:
    """Warn of input on stdin. To read it unasked would hang on a pipe that is kept open."""
    with suppress(OSError, ValueError):
        status = os.fstat(sys.stdin.fileno())
        is_fed = stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size)
        if is_fed and not {STDIN, "/dev/stdin", "/dev/fd/0"} & set(files):
            note_warning(f"stdin is not read; to ask about it, {remedy}")


def _extract(
    question: "Question",
    parts: list["Part"],
    model: str,
    engine: flags.EngineFlags,
    as_json: bool,
    transcribe: bool,
) -> bool:
    """Prints the values as JSON, and returns whether that is what was asked for."""
    from inlaid.tasks import extract

    with engine.serving(model, "chat") as service:
        parts = with_transcripts(parts, service, transcribe)
        with progress_bar():
            if question.fields:
                values, problems = extract.ask_fields(service, question, parts)
            else:
                reply, fits = extract.ask_schema(service, question, parts)
    if not question.fields:
        print_answer(_at_once(reply), as_json)
        return fits
    print_text(json.dumps(values, ensure_ascii=False, default=float) + "\n")
    for line in problems:
        note_warning(line)
    return True


def _at_once(reply: Reply) -> Generator[Delta]:
    yield Delta(text=reply.text, reasoning=reply.reasoning, reply=reply)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_media_file(text: str) -> bool:
    """Whether the question is only a file's name, whose content a model would make up."""
    from inlaid.media.detect import attachment

    try:
        return Path(text).is_file() and (not isinstance(attachment(text, {}), str) or "." in text)
    except (OSError, InputError):
        return False
