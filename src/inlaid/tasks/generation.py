"""Generates an answer on the engine's thread: logits in, deltas out."""

import time
from collections.abc import AsyncGenerator, Collection, Generator, Sequence
from contextlib import aclosing, closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from inlaid import progress
from inlaid.core import client
from inlaid.core.engine_core import EngineCore
from inlaid.drafts import Drafter, DraftSource
from inlaid.prompt import ROWS, Prompt, Tokenizer, ToolCallFormat, Tools
from inlaid.results import Delta, FinishReason, Reply
from inlaid.sampling.detokenizer import Detokenizer, MarkerScanner
from inlaid.sampling.grammar import ForcedTokens, Grammar
from inlaid.sampling.lookup import IndexedText, Lookup, Prediction, Repetition
from inlaid.sampling.params import ModelSchema, SamplingParams
from inlaid.sampling.parser import AnswerParser
from inlaid.sampling.sampler import Draw, Logits, Sampled, Sampler, sample_row
from inlaid.scheduling import sequence


class DraftTexts(NamedTuple):
    """What a job's answers may repeat. It is indexed once, on the caller's thread."""

    prompt: IndexedText
    prediction: IndexedText | None


@dataclass(frozen=True)
class Job:
    """A prepared prompt with its sampling parameters. Each `Request` is one answer to it."""

    prompt: Prompt
    sampling: SamplingParams
    tokenizer: Tokenizer
    eos_ids: Collection[int]
    context: int
    started: float
    call_format: ToolCallFormat = field(default_factory=ToolCallFormat)
    tools: Tools = field(default_factory=Tools)
    grammar: Grammar | None = None
    warnings: tuple[str, ...] = ()  # From preparing the prompt.
    resumed: AnswerParser | None = None  # A parser that has read the caller's prefill.
    texts: DraftTexts | None = None  # None turns drafts off.

    @property
    def binds_whole(self) -> bool:
        """Whether the grammar binds all of the answer, and not only the calls in it."""
        return self.sampling.schema is not None or self.tools.required


class Request:
    """One answer in progress: sampling, grammar, detokenizing, stop strings and parsing."""

    def __init__(self, job: Job, choice: int = 0) -> None:
        """Each `choice` of one job draws its own random numbers."""
        prompt, sampling, call_format = job.prompt, job.sampling, job.call_format
        self.sequence = sequence.Sequence(prompt)
        self.report = progress.callback.get()
        self.finished = False
        self.reasoning_tokens = 0  # With the markers around the thinking.
        self._job = job
        self._max_tokens = min(
            sampling.max_tokens or job.context, job.context - len(prompt.token_ids)
        )
        has_ids = not any(span.modality == ROWS for span in prompt.spans)
        self._sampler = Sampler(sampling, prompt.token_ids if has_ids else (), job.eos_ids, choice)
        self._binds_whole = job.binds_whole
        self._grammar = job.grammar.fork() if job.grammar and self._binds_whole else None
        decode = partial(job.tokenizer.decode, keep_controls=not sampling.skip_special_tokens)
        self._detokenizer = Detokenizer(decode, prompt.token_ids[-8:] if job.resumed else ())
        self._stops = MarkerScanner(sampling.stop)

        # Markers that are control tokens have no text of their own, but the parser must see them.
        call_markers = (*call_format.call, call_format.stray_opening, call_format.quote)
        markers = [*(call_format.thinking or ()), *(call_markers if job.tools.allowed else ())]
        ids = {job.tokenizer.id_of(marker): marker for marker in markers}
        self._markers = {i: m for i, m in ids.items() if i is not None and not decode([i])}
        tail = job.tokenizer.decode(prompt.token_ids[-8:], keep_controls=True).rstrip()
        opening, end = call_format.thinking or ("", "")
        is_thinking = bool(opening) and tail.endswith(opening + call_format.thinking_label.rstrip())
        self._parser = deepcopy(job.resumed) or AnswerParser(call_format, job.tools, is_thinking)
        # The grammar lets the token that opens thinking pass, and then the one that follows it.
        opening_id = None if tail.endswith(end) else job.tokenizer.id_of(opening)
        self._exempt = [] if opening_id is None or job.resumed else [opening_id]
        self._after_thinking = (
            job.tokenizer.encode(call_format.after_thinking)[:1] if job.grammar else []
        )
        if job.grammar and not self._binds_whole and self._parser.open_call is not None:
            self._grammar = job.grammar.after(self._parser.open_call)

        self._forced = ForcedTokens()
        self._prediction: Prediction | None = None
        if job.texts:
            sources: list[DraftSource] = [self._forced] if job.grammar else []
            if job.texts.prediction:
                self._prediction = Prediction(job.texts.prediction)
                sources.append(self._prediction)
            sources += [Lookup(job.texts.prompt), Repetition()]
            self.sequence.drafter = Drafter(sources, self._max_tokens)

        self._to_validate: str | None = None  # The finished JSON, if a pydantic class was given.
        self._deltas: list[Delta] = []
        self._timings = {"prepared": time.perf_counter() - job.started}

    @property
    def prediction_tokens(self) -> tuple[int, int]:
        """How many of the prediction's tokens have appeared in the answer, and how many not."""
        return self._prediction.tally() if self._prediction else (0, 0)

    def draw(self) -> Draw:
        """How to sample the next token. A grammar does not bind the thinking that comes first."""
        if not self._grammar:
            return self._sampler.draw()
        if self._parser.is_thinking:
            allowed = np.ones(self._grammar.vocab_size, bool)
            allowed[list(self._job.eos_ids)] = False  # What the grammar asks for is still owed.
        else:
            allowed = self._grammar.allowed()
            allowed[self._exempt] = True
        return self._sampler.draw(allowed)

    def step(self, output: Sampled | Logits) -> Delta:
        """Appends the next token to the sequence. Given logits, it samples the token itself."""
        job, sampling = self._job, self._job.sampling
        sampled = output if isinstance(output, Sampled) else sample_row(output, self.draw())
        token = self._accept(sampled)
        self.sequence.token_ids.append(token)
        self._timings.setdefault("first_token", time.perf_counter() - job.started)
        count = len(self._deltas) + 1

        is_end = token in job.eos_ids and not sampling.ignore_eos
        reason: FinishReason | None = "length" if count >= self._max_tokens else None
        if is_end or (self._binds_whole and not self._grammar):
            reason = "stop"
        text = "" if is_end else self._detokenizer.add(token)
        if self._parser.awaits(marker := self._markers.get(token, "")):
            text += self._detokenizer.flush() + marker
        if reason:
            text += self._detokenizer.flush()
        if count >= sampling.min_tokens:
            text, stop = self._stops.add(text)
            if stop:
                reason = "stop"
            elif reason:
                text += self._stops.held

        was_calling = self._parser.open_call is not None
        was_thinking = self._parser.is_thinking
        parsed = self._parser.add(text, last=reason is not None)
        self.reasoning_tokens += was_thinking or self._parser.is_thinking
        begun = None if was_calling else self._parser.open_call
        if job.grammar and not self._binds_whole and begun is not None:
            self._grammar = job.grammar.after(begun)
        if self._parser.calls and (reason == "stop" or job.tools.single):
            reason = "tool_calls"
        if drafter := self.sequence.drafter:
            drafter.follow(token)
            is_bound = not self._parser.is_thinking and not self._exempt
            self._forced.grammar = self._grammar if is_bound else None
        delta = Delta(
            text=parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls[:1] if job.tools.single else parsed.tool_calls,
            token_ids=[token],
            logprobs=None if sampled.logprobs is None else [sampled.logprobs],
        )
        self._deltas.append(delta)
        self.finished = reason is not None
        return replace(delta, reply=self._reply(reason)) if reason else delta

    def validated(self, delta: Delta) -> Delta:
        """Adds a warning to the last delta if the caller's pydantic class refuses the answer.

        It is called on the caller's side, so that a validator cannot hold up the engine.
        """
        if not delta.reply or self._to_validate is None:
            return delta
        schema = self._job.sampling.schema
        assert isinstance(schema, ModelSchema)
        warnings = delta.reply.warnings + schema.faults(self._to_validate)
        return replace(delta, reply=replace(delta.reply, warnings=warnings))

    async def validated_async(self, delta: Delta) -> Delta:
        is_due = delta.reply and self._to_validate is not None
        return await client.in_thread(self.validated, delta) if is_due else delta

    def _accept(self, sampled: Sampled) -> int:
        """Moves the sampler and the grammar past the token."""
        token, exempt, self._exempt = self._sampler.accept(sampled), self._exempt, []
        if self._grammar and self._parser.is_thinking:
            self._exempt = self._after_thinking
        elif self._grammar and token not in exempt and self._grammar.advance(token):
            self._grammar = None
        return token

    def _reply(self, reason: FinishReason) -> Reply:
        deltas, prompt_tokens = self._deltas, len(self.sequence.prompt.token_ids)
        text = "".join(delta.text for delta in deltas)
        calls = [call for delta in deltas for call in delta.tool_calls]
        warnings, drafter = list(self._job.warnings), self.sequence.drafter
        if grammar := self._job.grammar:
            is_whole = self._binds_whole and reason == "stop"
            warnings += grammar.faults(text if is_whole else None, calls)
            if is_whole and not calls and isinstance(self._job.sampling.schema, ModelSchema):
                self._to_validate = grammar.written + text
        return Reply(
            text=text,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=calls,
            token_ids=self.sequence.token_ids[prompt_tokens:],
            finish_reason=reason,
            prompt_tokens=prompt_tokens,
            cached_tokens=self.sequence.cached_tokens,
            timings=self._timings | {"total": time.perf_counter() - self._job.started},
            logprobs=[entry for delta in deltas for entry in delta.logprobs or ()] or None,
            warnings=warnings,
            drafted=drafter.drafted if drafter else 0,
            accepted=drafter.accepted if drafter else 0,
        )


class Awaited:
    """A request with a single event, its reply, for `client.result` to wait for."""

    def __init__(self, job: Job) -> None:
        self.request = request = Request(job)
        self.sequence, self.report, self.draw = request.sequence, request.report, request.draw
        self.finished = False

    def step(self, output: Sampled | Logits) -> Any:
        reply = self.request.step(output).reply
        self.finished = reply is not None
        return reply


def stream(core: EngineCore, job: Job, last_only: bool = False) -> Generator[Delta]:
    request = Request(job)
    with closing(client.stream(core, request, last_only)) as deltas:
        yield from map(request.validated, deltas)


def reply(core: EngineCore, job: Job) -> Reply:
    (last,) = stream(core, job, last_only=True)
    assert last.reply
    return last.reply


async def deltas_async(core: EngineCore, job: Job) -> AsyncGenerator[Delta]:
    request = Request(job)
    async with aclosing(client.stream_async(core, [request])) as batches:
        async for batch in batches:
            for _, delta in batch:
                yield await request.validated_async(delta)


async def replies_async(core: EngineCore, requests: Sequence[Request]) -> list[Reply]:
    async with aclosing(client.stream_async(core, requests, last_only=True)) as batches:
        ends = {index: delta async for batch in batches for index, delta in batch}
    deltas = [await request.validated_async(ends[i]) for i, request in enumerate(requests)]
    return [delta.reply for delta in deltas if delta.reply]
