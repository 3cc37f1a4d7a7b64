"""Answers one question about each of many files, in this process or in an actor on Ray."""

import json
import logging
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from inlaid.batch.lines import Json, Line, LoadError, Outcomes
from inlaid.cancellation import Cancelled
from inlaid.config import EngineConfig
from inlaid.core import threads
from inlaid.documents.question import Question
from inlaid.errors import InlaidError, InputError
from inlaid.media.detect import attachment
from inlaid.models import defaults
from inlaid.sampling.params import read_sampling
from inlaid.server.settings import Settings
from inlaid.tasks import extract
from inlaid.tasks.extract import Extracted
from inlaid.tasks.hearing import Ears
from inlaid.tasks.service import Service

FILE, ANSWER, PROBLEM = "file", "answer", "problem"
# Fields are asked one after another, so few files are under way: their pixels must stay cached.
FILES_AT_ONCE, FILES_WITH_FIELDS = 16, 4


def columns_of(question: Question) -> list[str]:
    names = [field.name for field in question.fields] or _properties(question) or [ANSWER]
    if taken := {FILE, PROBLEM} & set(names):
        raise InputError(f"the table has its own column {taken.pop()!r}; rename that field")
    return [FILE, *names, PROBLEM]


def _properties(question: Question) -> list[str]:
    schema = question.sampling.get("schema")
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    return list(properties) if isinstance(properties, Mapping) else []


class RowClient:
    """As `BatchClient`, but a line is a path in JSON. Its outcome has `values` and `problems`."""

    def __init__(self, settings: Settings, question: Question, media: Mapping[str, Any]) -> None:
        self._question, self._media = question, media
        try:
            config = EngineConfig(settings.models[0], **settings.engine_options)
            config.require("chat")
            # A fault of the question is reported once, and not in every row.
            keywords = dict(question.sampling)
            config.adapters.require(keywords.pop("adapter", None))
            read_sampling(keywords, {}, config.choices)
            self._service = Service(config)
        except InlaidError as error:
            raise LoadError(str(error)) from error
        tell, transcribes = logging.getLogger("inlaid").warning, not media.get("no_transcribe")
        self._ears = Ears(defaults.TRANSCRIBE_MODEL, self._service, tell, transcribes)

    def answer(self, lines: Iterable[Line]) -> Outcomes:
        at_once = FILES_WITH_FIELDS if self._question.fields else FILES_AT_ONCE
        return threads.mapped(self._outcome, lines, lambda: at_once, ordered=False)

    def close(self) -> None:
        self._ears.close()
        self._service.core.close()

    def _outcome(self, line: Line) -> tuple[int, Json]:
        try:
            with self._service.call() as warnings:
                values, problems = self._extract(json.loads(line.text))
        except Cancelled:
            raise
        except InlaidError as error:
            self._service.core.require_open()
            values, problems, warnings = {}, [str(error)], []
        # An outcome travels as JSON, so a number's printed digits go beside it.
        printed = {name: f"{v:f}" for name, v in values.items() if isinstance(v, Decimal)}
        values |= {name: float(digits) for name, digits in printed.items()}
        return line.number, {"values": values, "printed": printed, "problems": warnings + problems}

    def _extract(self, path: str) -> Extracted:
        service, question = self._service, self._question
        files = self._ears.hear([attachment(path, self._media)])
        if question.fields:
            return extract.ask_fields(service, question, files)
        has_schema = question.sampling.get("schema") is not None
        reply = (
            extract.ask_schema(service, question, files)[0]
            if has_schema
            else extract.ask(service, question, files)
        )
        is_cut = reply.finish_reason == "length"
        cut = [f"the answer was cut at {len(reply.token_ids)} tokens (--max-tokens)"] * is_cut
        if not has_schema:
            return Extracted({ANSWER: reply.text.strip()}, reply.warnings + cut)
        if is_cut:
            return Extracted({}, [*reply.warnings, f"{cut[0]}: {reply.text.strip()}"])
        value = json.loads(reply.text)
        is_row = _properties(question) and isinstance(value, dict)
        return Extracted(value if is_row else {ANSWER: value}, reply.warnings)
