"""Replies and deltas in the shapes of OpenAI's two generating routes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from inlaid.results import Delta, Reply
from inlaid.sampling.grammar import Vocabulary
from inlaid.server.warnings import warnings_field

Json = dict[str, Any]
Scored = tuple[bytes, float]

NEVER = -9999.0  # JSON has no minus infinity.


class Shape(ABC):
    """Made for one request: it remembers what each choice has been sent."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, vocabulary: Vocabulary, alternatives: int | None) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._vocabulary = vocabulary
        self._alternatives = alternatives

    def whole(self, replies: Sequence[Reply], usage: Json) -> Json:
        choices = [
            {"index": i, **self._choice(i, reply), "finish_reason": reply.finish_reason}
            for i, reply in enumerate(replies)
        ]
        body = {"object": self.whole_object, "choices": choices, "usage": usage}
        return self._head | body | warnings_field(w for reply in replies for w in reply.warnings)

    def opening(self, choices: int) -> list[Json]:
        """The chunks before any token."""
        return []

    def chunk(self, index: int, delta: Delta) -> Json:
        reason = delta.reply.finish_reason if delta.reply else None
        choice = {"index": index, **self._choice(index, delta), "finish_reason": reason}
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        return chunk | warnings_field(delta.reply.warnings) if delta.reply else chunk

    def usage_chunk(self, usage: Json) -> Json:
        return self._head | {"object": self.chunk_object, "choices": [], "usage": usage}

    @abstractmethod
    def _choice(self, index: int, said: Reply | Delta) -> Json: ...

    def _scored(self, said: Reply | Delta) -> Iterator[tuple[Scored, list[Scored]]]:
        """Each token, and the likeliest in its place."""
        for token_id, step in zip(said.token_ids, said.logprobs or (), strict=True):
            scored = {i: (self._vocabulary.bytes_of(i), max(p, NEVER)) for i, p in step.items()}
            yield scored[token_id], list(scored.values())[: self._alternatives]


class ChatShape(Shape):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, vocabulary: Vocabulary, alternatives: int | None) -> None:
        super().__init__(model, vocabulary, alternatives)
        self._calls_sent: dict[int, int] = {}  # By choice, from its first chunk on.

    def opening(self, choices: int) -> list[Json]:
        """The official client needs choices in order, and counts a first chunk's logprobs twice."""
        return [self.chunk(index, Delta()) for index in range(choices)]

    def _choice(self, index: int, said: Reply | Delta) -> Json:
        first, whole = index not in self._calls_sent, isinstance(said, Reply)
        sent = self._calls_sent.get(index, 0)
        self._calls_sent[index] = sent + len(said.tool_calls)

        message: Json = {"role": "assistant", "content": ""} if first else {}
        if said.text:
            message["content"] = said.text
        if said.reasoning:  # Clients are split between the two names.
            message["reasoning"] = message["reasoning_content"] = said.reasoning
        if said.tool_calls and whole:
            message |= {"content": said.text or None, "tool_calls": said.tool_calls}
        elif said.tool_calls:
            message["tool_calls"] = [{"index": i, **c} for i, c in enumerate(said.tool_calls, sent)]
        logprobs = said.logprobs and {
            "content": [
                _token(*chosen) | {"top_logprobs": [_token(*other) for other in likeliest]}
                for chosen, likeliest in self._scored(said)
            ]
        }
        return {"message" if whole else "delta": message, "logprobs": logprobs}


class CompletionShape(Shape):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, vocabulary: Vocabulary, alternatives: int | None, echoes: Sequence[str]
    ) -> None:
        super().__init__(model, vocabulary, alternatives)
        self._echoes = dict(enumerate(echoes))
        self._offsets: Counter[int] = Counter()

    def _choice(self, index: int, said: Reply | Delta) -> Json:
        text = self._echoes.pop(index, "") + said.text
        if not said.logprobs:
            return {"text": text, "logprobs": None}
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for (token, logprob), likeliest in self._scored(said):
            columns["tokens"].append(_text(token))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append({_text(t): p for t, p in [*likeliest, (token, logprob)]})
            columns["text_offset"].append(self._offsets[index])
            self._offsets[index] += len(_text(token))
        return {"text": text, "logprobs": columns}


def _text(token: bytes) -> str:
    return token.decode(errors="replace")


def _token(token: bytes, logprob: float) -> Json:
    return {"token": _text(token), "logprob": logprob, "bytes": list(token)}
