"""Answers a question about files with values: one for each field, or JSON that fits a schema.

A mask that forces a value into another form makes a small model write a wrong one. So the model
writes values as they are printed, and they are converted afterwards.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from inlaid.core import client
from inlaid.documents.fields import Field
from inlaid.documents.question import Question
from inlaid.documents.values import Ambiguous, DateOrder, Unclear, date_in
from inlaid.errors import InputError
from inlaid.prompt import Part, Tools
from inlaid.results import Reply
from inlaid.tasks.chat import prepare_chat
from inlaid.tasks.generation import Awaited
from inlaid.tasks.service import Service

# A value is taken for a guess if another wording does not confirm it, and its tokens together are
# less likely than this.
LEAST_CHANCE = 0.2
SCHEMA_PROMPT = "Answer in JSON with this schema, and copy values as they are printed:"
_JSON_SCALAR = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|[-\w.+]+')


class Extracted(NamedTuple):
    values: dict[str, Any]  # None stands for a value that is absent or unclear.
    problems: list[str]


def ask(
    service: Service,
    question: Question,
    files: Sequence[Part],
    more: str = "",
    opening: str = "",
    **sampling: Any,
) -> Reply:
    """One chat about `files`. `more` follows the question; the answer goes on from `opening`."""
    keywords = {**question.sampling, **sampling}
    messages = question.messages(files, more)
    messages += [{"role": "assistant", "content": opening}] * bool(opening)
    adapter = keywords.pop("adapter", None)
    job = prepare_chat(service, messages, Tools(), None, keywords, adapter, bool(opening))
    return client.result(service.core, Awaited(job))


def ask_fields(service: Service, question: Question, files: Sequence[Part]) -> Extracted:
    """Asks a short question for each field. All but the first find the files in the caches."""
    values: dict[str, Any] = {}
    problems: list[str] = []
    for wanted in question.fields:
        replies = [
            ask(service, question, files, *wording, schema=None, top_logprobs=0)
            for wording in wanted.wordings()
        ]
        values[wanted.name], problem = _value_of(wanted, replies, question.date_order)
        problems += [*replies[0].warnings, *[f"{wanted.name}: {problem}"] * bool(problem)]
    return Extracted(values, list(dict.fromkeys(problems)))


def _value_of(wanted: Field, replies: list[Reply], order: DateOrder | None) -> tuple[Any, str]:
    """The value, and what is doubtful about it, from the answers to a field's two wordings."""
    answers = [reply.text.strip().partition("\n")[0] for reply in replies]
    if wanted.is_denied_by(answers[0]):
        return None, "is not shown"
    found, faults = [], []
    for answer, reply in zip(answers, replies, strict=True):
        try:
            if reply.finish_reason == "length" and wanted.kind == "text":
                raise Unclear("was cut off (--max-tokens)")
            found.append((wanted.value_in(answer, order), reply))
        except Unclear as fault:
            faults.append(f"{answer.rstrip('.')[:80]!r} {fault}")
            if isinstance(fault, Ambiguous) and not found:
                break
    if not found:
        return None, faults[0]
    (value, reply), *others = found
    if others and str(others[0][0]).casefold() == str(value).casefold():
        return value, ""
    rival = f", or {others[0][0]}" if others else ""
    if _chance(reply) < LEAST_CHANCE and not wanted.choices:
        return None, f"may not be shown; the model guessed {value}{rival}"
    return value, f"the model was unsure of {value}{rival}"


def _chance(reply: Reply) -> float:
    """The answer's probability, without its last two tokens: mostly a full stop and the end."""
    steps = list(zip(reply.token_ids, reply.logprobs or (), strict=True))
    return math.exp(sum(logprobs[token] for token, logprobs in steps[: max(1, len(steps) - 2)]))


def ask_schema(service: Service, question: Question, files: Sequence[Part]) -> tuple[Reply, bool]:
    """A reply whose text is JSON, and whether that is whole and fits the schema. The model is
    shown the schema. A warning names each value that is unclear, or that the mask forced."""
    schema, asked = question.sampling["schema"], question.sampling.get("top_logprobs")
    loose = _without_date_formats(schema)
    told = f"{SCHEMA_PROMPT} {json.dumps(loose, ensure_ascii=False)}"
    reply = ask(service, question, files, told, schema=loose, top_logprobs=asked or 1)
    if reply.finish_reason == "length":
        return reply, False
    try:
        whole = {"": json.loads(reply.text)}  # Wrapped, so that a bare value has a parent too.
    except ValueError:
        if not question.sampling.get("stop"):
            raise
        raise InputError("a stop string cut the answer's JSON short; leave out --stop") from None
    is_greedy = not question.sampling.get("temperature")
    warnings = reply.warnings + list(_forced(service, reply, whole) if is_greedy else ())
    paths = [] if loose == schema else _misfit_dates(schema, whole[""])
    if not (fits := paths is not None):
        warnings.append("its dates are as they were printed, since the schema is too intricate")
    for *parents, last in (("", *path) for path in paths or ()):
        parent: Any = whole
        for key in parents:
            parent = parent[key]
        try:
            parent[last] = date_in(parent[last], question.date_order).isoformat()
        except Unclear as fault:
            warnings.append(f"{_name((*parents, last))}: {parent[last][:80]!r} {fault}")
            parent[last], fits = None, False
    text = json.dumps(whole[""], ensure_ascii=False) if paths else reply.text
    logprobs = None if asked is None else reply.logprobs
    return replace(reply, text=text, warnings=warnings, logprobs=logprobs), fits


def _without_date_formats(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_date_formats, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else _without_date_formats(value)
        for key, value in schema.items()
        if (key, value) != ("format", "date")
    }


def _misfit_dates(schema: Mapping[str, Any], value: object) -> list[tuple[Any, ...]] | None:
    """The path of each string that should be a possible date in ISO's form, and is not. None if
    the schema is too intricate to tell."""
    from inlaid.sampling.schema.checking import Checker  # Slow to import.
    from inlaid.sampling.schema.normalizing import read_schema

    return Checker(read_schema(schema), {}).misfits(value, "date", _is_iso_date)


def _is_iso_date(text: str) -> bool:
    try:
        return date_in(text).isoformat() == text
    except Unclear:
        return False


def _forced(service: Service, reply: Reply, whole: dict[str, Any]) -> Iterator[str]:
    """A line for each value in which the model's likeliest token was one that the mask forbade."""
    decode, overruled, start = service.tokenizer.decode, [], 0
    for token, logprobs in zip(reply.token_ids, reply.logprobs or (), strict=True):
        written, wished = decode([token]), decode([next(iter(logprobs))])
        if (at := reply.text.find(written.strip(), start)) < 0:  # It is a part of a character.
            continue
        start = at + len(written.strip())
        if written.strip()[:1] != wished.strip()[:1] and written.strip():
            overruled.append(at)
    scalars = (found for found in _JSON_SCALAR.finditer(reply.text) if not found[2])
    for path, found in zip(_leaves(whole), scalars, strict=False):
        if any(found.start() + bool(found[1]) <= at < found.end() for at in overruled):
            yield f"{_name(path)}: the schema forced {found[0][:80]}, against the model's choice"


def _leaves(value: object, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if not isinstance(value, dict | list):
        yield path
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _leaves(inner, (*path, key))


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path[1:])) or "answer"
