"""Prepares `chat` and `generate` on the caller's thread: from a call's arguments to a `Job`."""

import time
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from inlaid.errors import InputError
from inlaid.media import Media
from inlaid.prompt import ChatInput, Prompt, ToolCallFormat, Tools
from inlaid.prompt.messages import read_conversation
from inlaid.prompt.prefill import Prefill, read_prefill
from inlaid.prompt.values import well_formed
from inlaid.sampling.lookup import GAP, IndexedText
from inlaid.sampling.params import SamplingParams, read_sampling
from inlaid.sampling.parser import AnswerParser
from inlaid.tasks.generation import DraftTexts, Job
from inlaid.tasks.service import Service


def prepare_chat(
    service: Service,
    conversation: ChatInput,
    tools: Tools,
    template_options: Mapping[str, Any] | None,
    keywords: Mapping[str, Any],
    adapter: str | None = None,
    continue_final_message: bool = False,
) -> Job:
    service.config.require("chat")
    service.config.adapters.require(adapter)
    started, sampling = time.perf_counter(), _sampling(service, keywords)
    if not isinstance(template_options, Mapping | None):
        raise InputError("template_options must be a dictionary")
    with service.call() as warnings:
        messages, call_format = read_conversation(conversation), service.template.call_format
        prefill = read_prefill(messages, call_format) if continue_final_message else None
        prompt = service.prompts.from_messages(messages, template_options or {}, tools, prefill)
        prompt = service.config.adapters.marked(prompt, adapter)
        job = _job(service, prompt, sampling, started, call_format, tools)
        if prefill and (prefill.text or prefill.is_thinking):
            job = _resumed(job, prefill)
    return replace(job, warnings=tuple(warnings))


def prepare_completion(
    service: Service,
    prompt: str | Sequence[int] | None,
    media: Media | Sequence[Media],
    embeds: ArrayLike | None,
    keywords: Mapping[str, Any],
    adapter: str | None = None,
) -> Job:
    service.config.require("generate")
    service.config.adapters.require(adapter)
    started, sampling = time.perf_counter(), _sampling(service, keywords)
    items: list[Any] = list(media) if isinstance(media, list | tuple) else [media]
    with service.call() as warnings:
        if isinstance(prompt, str):
            prompt = service.tokenizer.screen(prompt)
        if embeds is None:
            built = service.prompts.from_raw("" if prompt is None else prompt, items)
        elif items or (prompt is not None and (not isinstance(prompt, Sized) or len(prompt))):
            raise InputError("embeds is the whole prompt; give no text, ids or media beside it")
        else:
            built = service.prompts.from_rows(embeds)
        built = service.config.adapters.marked(built, adapter)
        job = _job(service, built, sampling, started, ToolCallFormat(), Tools())
    return replace(job, warnings=tuple(warnings))


def _sampling(service: Service, keywords: Mapping[str, Any]) -> SamplingParams:
    sampling = read_sampling(keywords, service.generation_config, service.config.choices)
    endings = () if sampling.ignore_eos else service.config.family.stop_strings
    return replace(sampling, stop=(*sampling.stop, *endings))


def _job(
    service: Service,
    prompt: Prompt,
    sampling: SamplingParams,
    started: float,
    call_format: ToolCallFormat,
    tools: Tools,
) -> Job:
    grammar = service.vocabulary.grammar(sampling.schema, tools, call_format)
    tokenizer, eos_ids, context = service.tokenizer, service.eos_ids, service.prompts.context
    job = Job(prompt, sampling, tokenizer, eos_ids, context, started, call_format, tools, grammar)
    return replace(job, texts=_draft_texts(service, job)) if service.config.speculates else job


def _draft_texts(service: Service, job: Job) -> DraftTexts:
    def indexed(tokens: list[int]) -> IndexedText:
        choices = service.config.choices
        return IndexedText(token if token < choices else GAP for token in tokens)

    token_ids, written, start = job.prompt.token_ids, [], 0
    for span in job.prompt.spans:
        written += [*token_ids[start : span.start], GAP]
        start = span.end
    prediction = job.sampling.prediction
    predicted = indexed(job.tokenizer.encode(prediction)) if prediction else None
    return DraftTexts(indexed(written + token_ids[start:]), predicted)


def _resumed(job: Job, prefill: Prefill) -> Job:
    """Moves the job's parser and grammar to the end of what the caller wrote of the answer."""
    text = well_formed(prefill.text)
    parser, grammar = AnswerParser(job.call_format, job.tools, prefill.is_thinking), job.grammar
    parser.resume(text)
    if grammar and job.binds_whole and not prefill.is_thinking:
        grammar = grammar.continuing(text, job.call_format, job.tokenizer)
    return replace(job, resumed=parser, grammar=grammar)
