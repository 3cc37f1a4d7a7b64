"""Turns a request's fields into the engine's jobs, on threads beside the event loop."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from inlaid.core.client import in_thread
from inlaid.media.errors import shorten
from inlaid.media.source import Content, fetch
from inlaid.prompt import read_tools
from inlaid.server.errors import ApiError
from inlaid.server.prompt_embeds import read_prompt_embeds
from inlaid.server.schemas import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    SamplingFields,
)
from inlaid.server.settings import Settings
from inlaid.server.sources import Sources
from inlaid.tasks.chat import prepare_chat, prepare_completion
from inlaid.tasks.generation import Job
from inlaid.tasks.service import Service

# Few, since preparing text holds the GIL, which the engine needs between its steps.
TEXT_THREADS = 4


class Preparer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sources = Sources(settings)
        # Work on media or on a schema may have to wait, so it gets a thread of its own instead.
        self._text = ThreadPoolExecutor(TEXT_THREADS, "inlaid-text")

    async def chat(self, service: Service, body: ChatRequest) -> list[Job]:
        keywords = _keywords(body)
        if body.max_completion_tokens is not None:
            keywords["max_tokens"] = body.max_completion_tokens
        if body.logprobs:
            keywords["top_logprobs"] = body.top_logprobs or 0
        elif body.top_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        options = body.chat_template_kwargs | _effort_options(service, body.reasoning_effort)
        if body.add_generation_prompt is not None:
            options["add_generation_prompt"] = body.add_generation_prompt
        choice = body.tool_choice
        tools = read_tools(
            [tool.plain() for tool in body.tools or ()],
            choice if isinstance(choice, str | None) else choice.plain(),
            single=not body.parallel_tool_calls,
        )
        messages = [message.plain() for message in body.messages]
        has_media = await self.resolve_media(messages)

        def prepare() -> list[Job]:
            if body.logprobs:
                service.vocabulary.load()
            adapter, continues = _adapter(service, body), body.continue_final_message
            return [prepare_chat(service, messages, tools, options, keywords, adapter, continues)]

        is_slow = has_media or "schema" in keywords or tools.required or tools.strict
        return await in_thread(prepare, pool=None if is_slow else self._text)

    async def completion(self, service: Service, body: CompletionRequest) -> list[Job]:
        prompts, embeds = body.prompts, body.embeds
        if embeds and (body.prompt or body.echo):
            message = (
                "prompt_embeds is the whole prompt, and has no text; leave out prompt and echo"
            )
            raise ApiError(400, message, param="prompt_embeds")
        if not embeds and "prompt" not in body.model_fields_set:
            raise ApiError(400, "prompt is required, or else prompt_embeds", param="prompt")
        if len(embeds or prompts) * body.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts may be {MAX_CHOICES}", param="n")
        if body.prediction and len(embeds or prompts) > 1:
            raise ApiError(400, "a prediction is of one prompt's answer", param="prediction")
        if body.echo and body.logprobs is not None:
            raise ApiError(400, "echo with logprobs is not supported", param="echo")
        keywords = _keywords(body) | {"top_logprobs": body.logprobs}

        def prepare() -> list[Job]:
            if body.logprobs is not None:
                service.vocabulary.load()
            generate = partial(
                prepare_completion, service, keywords=keywords, adapter=_adapter(service, body)
            )
            if embeds:
                return [generate(None, (), read_prompt_embeds(given)) for given in embeds]
            return [generate(prompt, (), None) for prompt in prompts]

        is_slow = embeds or "schema" in keywords
        return await in_thread(prepare, pool=None if is_slow else self._text)

    def close(self) -> None:
        self._text.shutdown(wait=False, cancel_futures=True)

    async def resolve_media(self, messages: list[dict[str, Any]]) -> bool:
        """Replace each media URL by a checked source, and return whether there is any media.

        The downloads of one request share one limit on bytes and one on time.
        """
        contents = [m["content"] for m in messages if isinstance(m.get("content"), list)]
        parts = [part for content in contents for part in content if part["type"] != "text"]
        room, deadline = self._settings.max_body, time.monotonic() + self._settings.download_seconds
        for part in parts:
            kind = part["type"]
            if isinstance(part[kind], str):
                part[kind] = {"url": part[kind]}
            if (url := part[kind].pop("file_data", part[kind].get("url"))) is not None:
                seconds = round(max(deadline - time.monotonic(), 0.1), 1)
                source = await in_thread(self._sources.resolve, url, room, seconds)
                room -= getattr(source, "size", 0)
                if name := part[kind].get("filename"):
                    source = await in_thread(_named, source, name)
                part[kind]["url"] = source
        return bool(parts)


def _named(source: object, name: str) -> Content:
    """Opens a source, which messages then call by the client's name for it."""
    content = source if isinstance(source, Content) else fetch(source, shorten(name))
    content.name = shorten(name)
    return content


def _effort_options(service: Service, effort: str | float | None) -> dict[str, Any]:
    """A template may have degrees of thinking, or only a switch for it."""
    if effort is not None and "reasoning_effort" in service.template.source:
        return {"reasoning_effort": effort}
    if effort is not None and "enable_thinking" in service.template.source:
        return {"enable_thinking": effort not in ("none", 0)}
    if effort not in (None, "none"):
        message = "this model has no reasoning_effort; leave it out"
        raise ApiError(400, message, param="reasoning_effort")
    return {}


def _adapter(service: Service, body: GenerationRequest) -> str | None:
    return body.model if body.model in service.config.adapters.named else None


def _keywords(body: GenerationRequest) -> dict[str, Any]:
    keywords = {name: getattr(body, name) for name in SamplingFields.model_fields}
    keywords["prediction"] = body.prediction and body.prediction.text
    wanted = body.response_format
    if wanted and (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = "response_format takes a json_schema if, and only if, that is its type"
        raise ApiError(400, message, param="response_format")
    if wanted and wanted.type != "text":
        given = wanted.json_schema
        keywords["schema"] = given.definition if given else {"type": "object"}
    return keywords
