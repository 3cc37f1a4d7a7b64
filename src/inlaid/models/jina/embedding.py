"""Jina's prompts. Text follows a prefix for its role; input with media is a user's chat turn."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from inlaid.errors import InputError
from inlaid.media import Audio, Video
from inlaid.media.source import is_encoded, opened
from inlaid.models.family import Embedding, Role
from inlaid.models.jina.processor import JinaProcessor
from inlaid.npu.layout import task_name
from inlaid.prompt import Part, Prompt, PromptBuilder, Span, Tools
from inlaid.prompt.messages import Message, Verbatim

PREFIXES = {"query": "Query: ", "document": "Document: ", None: ""}


@dataclass(frozen=True)
class ForTask:
    """A span's payload, with the task whose merger or projector makes its rows."""

    task: str
    payload: Any


class JinaEmbedding(Embedding):
    def __init__(
        self, config: Mapping[str, Any], processor: JinaProcessor, tasks: Sequence[str]
    ) -> None:
        """The first of `tasks` is the default."""
        self._processor = processor
        self._tasks = tasks
        self._sound_marks = {
            f"<|audio_{side}|>": config.get(f"audio_{side}_token_id") for side in ("start", "end")
        }

    def check_task(self, task: str | None) -> None:
        if not self._tasks:
            super().check_task(task)
        elif task is not None and not (isinstance(task, str) and task_name(task) in self._tasks):
            known = ", ".join(name.replace("_", "-") for name in self._tasks)
            raise InputError(f"this model has no task {task!r:.40}; it has: {known}")

    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt:
        prompt = self.for_any_task(prompts, parts, role)
        if not self._tasks:
            return prompt
        key = task_name(task) if task else self._tasks[0]
        return replace(prompt, spans=[_for_task(span, key) for span in prompt.spans], adapter=key)

    def for_any_task(
        self, prompts: PromptBuilder, parts: Sequence[Part], role: Role | None
    ) -> Prompt:
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts):
            text = PREFIXES[role or "document"] + "".join(texts)
            return prompts.from_raw(prompts.tokenizer.escape(text), [])
        with ExitStack() as files:
            parts = [PREFIXES[role], *self._with_sound_tracks(parts, files)]
            spelled = [self._spelled(prompts, part) for part in parts]
            if prompts.template.source:
                turn = Message("user", spelled, plain=True)
                text = prompts.template.render([turn], {"add_generation_prompt": False}, Tools())
            else:
                escape = prompts.tokenizer.escape
                text = "".join(p if isinstance(p, Verbatim) else escape(p) for p in spelled)
            return prompts.from_raw(text, [part for part in parts if not isinstance(part, str)])

    def _with_sound_tracks(self, parts: Sequence[Part], files: ExitStack) -> Iterator[Part]:
        """Puts each video's sound before it. Both share one open file, so a URL is fetched once."""
        for part in parts:
            if isinstance(part, Video) and is_encoded(part.source):
                content = files.enter_context(opened(part.source, part.modality))
                if sound := self._processor.sound_track(content):
                    yield sound
                yield replace(part, source=content)
            else:
                yield part

    def _spelled(self, prompts: PromptBuilder, part: Part) -> str:
        if isinstance(part, str):
            return part
        placeholder = self._processor.placeholders[part.modality].text
        if not isinstance(part, Audio):
            return Verbatim(placeholder)
        start, end = (
            (token_id and prompts.tokenizer.token_of(token_id)) or usual
            for usual, token_id in self._sound_marks.items()
        )
        return Verbatim(start + placeholder + end)


def _for_task(span: Span, task: str) -> Span:
    digest = hashlib.sha256(span.digest + task.encode()).digest()
    return replace(span, digest=digest, payload=ForTask(task, span.payload))
