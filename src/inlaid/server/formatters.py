"""Formats replies and deltas as the JSON of OpenAI's chat and completion routes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

from inlaid.results import Delta, Reply
from inlaid.sampling.grammar import Vocabulary
from inlaid.server.errors import ApiError
from inlaid.server.warnings import warnings_field

Json = dict[str, Any]
Scored = tuple[bytes, float]

MIN_LOGPROB = -9999.0  # JSON has no minus infinity.


class Format(Protocol):
    """How the answers to one request are written, whole or as chunks. `usage` is in chat's form."""

    names_events: bool  # If not, a stream ends with [DONE].

    def response(self, replies: Sequence[Reply], usage: Json) -> Json: ...

    def first_chunks(self, choices: int) -> list[Json]: ...

    def chunks(self, index: int, delta: Delta) -> list[Json]: ...

    def usage_chunk(self, usage: Json) -> Json: ...

    def failure_chunks(self, failure: ApiError) -> list[Json]: ...


class Formatter(ABC):
    """The format of the routes that list choices. It remembers what each choice has sent."""

    names_events = False
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, vocabulary: Vocabulary, alternatives: int | None) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._vocabulary = vocabulary
        self._alternatives = alternatives

    def response(self, replies: Sequence[Reply], usage: Json) -> Json:
        choices = [
            {"index": i, **self._choice(i, reply), "finish_reason": reply.finish_reason}
            for i, reply in enumerate(replies)
        ]
        body = {"object": self.response_object, "choices": choices, "usage": usage}
        return self._head | body | warnings_field(w for reply in replies for w in reply.warnings)

    def first_chunks(self, choices: int) -> list[Json]:
        """The chunks that a stream sends before any token."""
        return []

    def chunk(self, index: int, delta: Delta) -> Json:
        reason = delta.reply.finish_reason if delta.reply else None
        choice = {"index": index, **self._choice(index, delta), "finish_reason": reason}
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        return chunk | warnings_field(delta.reply.warnings) if delta.reply else chunk

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        return [self.chunk(index, delta)]

    def usage_chunk(self, usage: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": usage}

    def failure_chunks(self, failure: ApiError) -> list[Json]:
        return [failure.body]

    @abstractmethod
    def _choice(self, index: int, output: Reply | Delta) -> Json: ...

    def _scored(self, output: Reply | Delta) -> Iterator[tuple[Scored, list[Scored]]]:
        """Each token with its log probability, and the likeliest alternatives to it."""
        for token_id, step in zip(output.token_ids, output.logprobs or (), strict=True):
            scored = {
                i: (self._vocabulary.bytes_of(i), max(p, MIN_LOGPROB)) for i, p in step.items()
            }
            yield scored[token_id], list(scored.values())[: self._alternatives]


class ChatFormatter(Formatter):
    id_prefix = "chatcmpl"
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, vocabulary: Vocabulary, alternatives: int | None) -> None:
        super().__init__(model, vocabulary, alternatives)
        self._calls_sent: dict[int, int] = {}  # By choice, from its first chunk on.

    def first_chunks(self, choices: int) -> list[Json]:
        """An empty chunk for each choice.

        OpenAI's client needs the choices in order, and counts a first chunk's logprobs twice.
        """
        return [self.chunk(index, Delta()) for index in range(choices)]

    def _choice(self, index: int, output: Reply | Delta) -> Json:
        first, whole = index not in self._calls_sent, isinstance(output, Reply)
        sent = self._calls_sent.get(index, 0)
        self._calls_sent[index] = sent + len(output.tool_calls)

        message: Json = {"role": "assistant", "content": ""} if first else {}
        if output.text:
            message["content"] = output.text
        if output.reasoning:  # Clients are split between the two names.
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if output.tool_calls and whole:
            message |= {"content": output.text or None, "tool_calls": output.tool_calls}
        elif output.tool_calls:
            message["tool_calls"] = [
                {"index": i, **c} for i, c in enumerate(output.tool_calls, sent)
            ]
        logprobs = output.logprobs and {
            "content": [
                _token(*chosen) | {"top_logprobs": [_token(*other) for other in top]}
                for chosen, top in self._scored(output)
            ]
        }
        return {"message" if whole else "delta": message, "logprobs": logprobs}


class CompletionFormatter(Formatter):
    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, vocabulary: Vocabulary, alternatives: int | None, echoes: Sequence[str]
    ) -> None:
        super().__init__(model, vocabulary, alternatives)
        self._echoes = dict(enumerate(echoes))
        self._offsets: Counter[int] = Counter()

    def _choice(self, index: int, output: Reply | Delta) -> Json:
        text = self._echoes.pop(index, "") + output.text
        if not output.logprobs:
            return {"text": text, "logprobs": None}
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for (token, logprob), top in self._scored(output):
            columns["tokens"].append(_text(token))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append({_text(t): p for t, p in [*top, (token, logprob)]})
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(_text(token))
        return {"text": text, "logprobs": columns}


def _text(token: bytes) -> str:
    return token.decode(errors="replace")


def _token(token: bytes, logprob: float) -> Json:
    return {"token": _text(token), "logprob": logprob, "bytes": list(token)}
