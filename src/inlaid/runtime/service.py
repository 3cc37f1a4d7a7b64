"""A loaded model: prepares jobs on the caller's thread, for its worker to run."""

import re
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from inlaid import cancellation, notices
from inlaid.errors import CheckpointError, InputError
from inlaid.media import Media
from inlaid.prompt import (
    ChatInput,
    ChatTemplate,
    Dialect,
    ExpansionCache,
    Prompt,
    PromptBuilder,
    Tokenizer,
    Tools,
)
from inlaid.prompt.messages import read_conversation
from inlaid.prompt.prefill import Prefill, read_prefill
from inlaid.prompt.values import well_formed
from inlaid.runtime.answer import AnswerParser
from inlaid.runtime.blueprint import Blueprint
from inlaid.runtime.grammar import Vocabulary
from inlaid.runtime.parallel.crew import Crew
from inlaid.runtime.request import Job
from inlaid.runtime.sampling import Sampling, read_sampling
from inlaid.runtime.worker import Worker


class Service:
    def __init__(self, blueprint: Blueprint) -> None:
        blueprint.require_fit()
        self.blueprint = blueprint
        checkpoint, config, plan = blueprint.checkpoint, blueprint.config, blueprint.plan
        processor = blueprint.family.processor
        self.tokenizer = Tokenizer(checkpoint, [p.text for p in processor.placeholders.values()])
        self.template = ChatTemplate(checkpoint, self.tokenizer, processor.placeholders)
        self.expansions = ExpansionCache(processor, plan.media_cache)
        self.prompts = PromptBuilder(
            self.tokenizer,
            self.template,
            processor,
            self.expansions,
            plan.context,
            config.vocab_size,
            config.width,
            answers=bool(blueprint.choices),
        )
        self._generation_config = checkpoint.read_json("generation_config.json")
        self._eos_ids = self._find_eos_ids()
        self.vocabulary = Vocabulary(self.tokenizer, blueprint.choices, self._eos_ids)
        self.crew = crew = Crew(blueprint) if blueprint.is_divided else None
        try:
            model = blueprint.load(crew.share if crew else None)
            self.worker = Worker(model, plan, blueprint.threads, crew)
        except BaseException:
            if crew:
                crew.close()
            raise

    @contextmanager
    def call(self) -> Iterator[list[str]]:
        """A call's work on its own thread. Gathers its warnings; closing the engine cancels it."""
        self.worker.require_open()
        closing = cancellation.stopped_by(self.worker.closed, "the engine is closed")
        with closing, notices.collected() as warnings:
            yield warnings

    def chat(
        self,
        conversation: ChatInput,
        tools: Tools,
        template_options: Mapping[str, Any] | None,
        keywords: Mapping[str, Any],
        adapter: str | None = None,
        continue_final_message: bool = False,
    ) -> Job:
        self.blueprint.require("chat")
        self.blueprint.adapters.require(adapter)
        started, sampling = time.perf_counter(), self._sampling(keywords)
        if not isinstance(template_options, Mapping | None):
            raise InputError("template_options must be a dictionary")
        with self.call() as warnings:
            messages, dialect = read_conversation(conversation), self.template.dialect
            prefill = read_prefill(messages, dialect) if continue_final_message else None
            prompt = self.prompts.from_messages(messages, template_options or {}, tools, prefill)
            prompt = self.blueprint.adapters.marked(prompt, adapter)
            job = self._job(prompt, sampling, started, dialect, tools)
            if prefill and (prefill.text or prefill.is_thinking):
                job = self._resumed(job, prefill)
        return replace(job, warnings=tuple(warnings))

    def generate(
        self,
        prompt: str | Sequence[int] | None,
        media: Media | Sequence[Media],
        embeds: ArrayLike | None,
        keywords: Mapping[str, Any],
        adapter: str | None = None,
    ) -> Job:
        self.blueprint.require("generate")
        self.blueprint.adapters.require(adapter)
        started, sampling = time.perf_counter(), self._sampling(keywords)
        items: list[Any] = list(media) if isinstance(media, list | tuple) else [media]
        with self.call() as warnings:
            if isinstance(prompt, str):
                prompt = self.tokenizer.screen(prompt)
            if embeds is None:
                built = self.prompts.from_raw("" if prompt is None else prompt, items)
            elif items or (prompt is not None and (not isinstance(prompt, Sized) or len(prompt))):
                raise InputError("embeds is the whole prompt; give no text, ids or media beside it")
            else:
                built = self.prompts.from_rows(embeds)
            built = self.blueprint.adapters.marked(built, adapter)
            job = self._job(built, sampling, started, Dialect(), Tools())
        return replace(job, warnings=tuple(warnings))

    def _sampling(self, keywords: Mapping[str, Any]) -> Sampling:
        sampling = read_sampling(keywords, self._generation_config, self.blueprint.choices)
        endings = () if sampling.ignore_eos else self.blueprint.family.stop_strings
        return replace(sampling, stop=(*sampling.stop, *endings))

    def _job(
        self, prompt: Prompt, sampling: Sampling, started: float, dialect: Dialect, tools: Tools
    ) -> Job:
        grammar = self.vocabulary.grammar(sampling.schema, tools, dialect)
        context = self.prompts.context
        return Job(
            prompt,
            sampling,
            self.tokenizer,
            self._eos_ids,
            context,
            started,
            dialect,
            tools,
            grammar,
        )

    def _resumed(self, job: Job, prefill: Prefill) -> Job:
        """The job, with its parser and its grammar at the end of what the caller wrote."""
        text = well_formed(prefill.text)
        parser, grammar = AnswerParser(job.dialect, job.tools, prefill.is_thinking), job.grammar
        parser.resume(text)
        if grammar and job.binds_whole and not prefill.is_thinking:
            grammar = grammar.continuing(text, job.dialect, self.tokenizer)
        return replace(job, resumed=parser, grammar=grammar)

    def _find_eos_ids(self) -> frozenset[int]:
        config = self.blueprint.checkpoint.config
        sources = [self._generation_config, config, config.get("text_config")]
        named = self.tokenizer.id_of(self.tokenizer.named_tokens.get("eos_token", ""))
        given = [source.get("eos_token_id") for source in sources if isinstance(source, dict)]
        # `{}` and "" state nothing, as null does. An empty list states that there is no end.
        found: object = next((ids for ids in [*given, named] if ids not in (None, {}, "")), [])
        ids = [self._token_id(entry) for entry in (found if isinstance(found, list) else [found])]
        # A turn's end that is a control token leaves no text to stop at.
        endings = [*self.blueprint.family.stop_strings, self.template.dialect.end_after_call]
        ids += map(self.tokenizer.id_of, endings)
        return frozenset(i for i in ids if i is not None and 0 <= i < self.blueprint.choices)

    def _token_id(self, given: object) -> int | None:
        """An `eos_token_id`, which may be written as 2, 2.0, "2" or the token itself."""
        if given is None or type(given) is int:
            return given
        if number := re.fullmatch(r"([0-9]{1,9})(\.0)?", str(given)):
            return int(number[1])
        if isinstance(given, str) and (token_id := self.tokenizer.id_of(given)) is not None:
            return token_id
        raise CheckpointError(
            f"model {self.blueprint.checkpoint.name!r}: eos_token_id must be a token id or a list "
            f"of them, not {given!r:.40}; mend it in generation_config.json or config.json"
        )
