"""Formats an answer as a response, and as the events that build one."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from inlaid.results import Delta, Reply, ToolCall
from inlaid.server.errors import ApiError
from inlaid.server.formatters import Json
from inlaid.server.responses.schemas import ResponseRequest
from inlaid.server.warnings import warnings_field


class _Prose(NamedTuple):
    """A kind of item that holds one part, whose text grows."""

    prefix: str  # Of its id.
    item: Json
    parts: str  # The field that lists its parts.
    part: Json
    part_events: str
    text_events: str
    text_fields: Json


# Thinking is given as a summary, the one form of it that every client shows.
_THINKING = _Prose(
    "rs",
    {"type": "reasoning"},
    "summary",
    {"type": "summary_text"},
    "reasoning_summary_part",
    "reasoning_summary_text",
    {},
)
_MESSAGE = _Prose(
    "msg",
    {"type": "message", "role": "assistant"},
    "content",
    {"type": "output_text", "annotations": [], "logprobs": []},
    "content_part",
    "output_text",
    {"logprobs": []},
)


class ResponseFormatter:
    """A whole response is built by the same steps as a streamed one, without their events."""

    names_events = True

    def __init__(self, model: str, body: ResponseRequest, keep: Callable[[Json], None]) -> None:
        """`keep` is called with the finished response, if it is to be stored."""
        self._keep = keep
        self._head = _head(model, body)
        self._numbers = count()
        self._output: list[Json] = []  # The items that are done.
        self._open: _Prose | None = None
        self._open_id, self._pieces = "", list[str]()
        self._gap = ""  # White space that waits for an item to open.
        self._reply: Reply | None = None

    def response(self, replies: Sequence[Reply], usage: Json) -> Json:
        (reply,) = replies
        text, reasoning, calls = reply.text, reply.reasoning, reply.tool_calls
        self.chunks(0, Delta(text=text, reasoning=reasoning, tool_calls=calls, reply=reply))
        return self.usage_chunk(usage)["response"]

    def first_chunks(self, choices: int) -> list[Json]:
        begun = self._head | {"status": "in_progress", "output": []}
        return [self._event(kind, response=begun) for kind in ("created", "in_progress")]

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        events = [*self._write(_THINKING, delta.reasoning), *self._write(_MESSAGE, delta.text)]
        for call in delta.tool_calls:
            events += [*self._close(), *self._call(call)]
        if reply := delta.reply:
            self._reply, is_cut = reply, reply.finish_reason == "length"
            if not (reply.text.strip() or reply.tool_calls or is_cut):
                events += self._begin(_MESSAGE)  # An empty answer is still an answer.
            events += self._close("incomplete" if is_cut else "completed")
        return events

    def usage_chunk(self, usage: Json) -> Json:
        assert self._reply
        is_cut = self._reply.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        response = self._head | {
            "status": status,
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "usage": _usage(usage),
            **warnings_field(self._reply.warnings),
        }
        if response["store"]:
            self._keep(response)
        return self._event(status, response=response)

    def failure_chunks(self, failure: ApiError) -> list[Json]:
        """Clients are split between an error's fields in the event, and under `error`."""
        error = failure.body["error"] | {"code": "server_error"}
        failed = self._head | {"status": "failed", "output": self._output, "error": error}
        event = error | self._event("error", error=error) | {"type": "error"}
        return [event, self._event("failed", response=failed)]

    def _write(self, kind: _Prose, text: str) -> Iterator[Json]:
        """White space alone, as around a call, opens no item. It waits for what may follow."""
        if kind is not self._open:
            if not text.strip():
                self._gap += text
                return
            yield from self._begin(kind)
            text, self._gap = self._gap + text, ""
        if text:
            self._pieces.append(text)
            yield self._part_event(f"{kind.text_events}.delta", delta=text, **kind.text_fields)

    def _begin(self, kind: _Prose) -> Iterator[Json]:
        yield from self._close()
        self._open, self._open_id, self._pieces = kind, _new_id(kind.prefix), []
        item = kind.item | {"id": self._open_id, "status": "in_progress", kind.parts: []}
        yield self._item_event("output_item.added", item=item)
        yield self._part_event(f"{kind.part_events}.added", part=kind.part | {"text": ""})

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if kind := self._open:
            text = "".join(self._pieces)
            part = kind.part | {"text": text}
            yield self._part_event(f"{kind.text_events}.done", text=text, **kind.text_fields)
            yield self._part_event(f"{kind.part_events}.done", part=part)
            self._open = None
            yield self._done(
                kind.item | {"id": self._open_id, "status": status, kind.parts: [part]}
            )

    def _call(self, call: ToolCall) -> Iterator[Json]:
        key, function = _new_id("fc"), call["function"]
        name, arguments = function["name"], function["arguments"]
        item = {"type": "function_call", "id": key, "call_id": call["id"], "name": name}
        begun = item | {"status": "in_progress", "arguments": ""}
        yield self._item_event("output_item.added", item=begun)
        yield self._item_event("function_call_arguments.delta", item_id=key, delta=arguments)
        yield self._item_event(
            "function_call_arguments.done", item_id=key, name=name, arguments=arguments
        )
        yield self._done(item | {"status": "completed", "arguments": arguments})

    def _done(self, item: Json) -> Json:
        event = self._item_event("output_item.done", item=item)
        self._output.append(item)
        return event

    def _part_event(self, kind: str, **fields: object) -> Json:
        assert self._open
        place = {"item_id": self._open_id, f"{self._open.parts}_index": 0}
        return self._item_event(kind, **place, **fields)

    def _item_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def _head(model: str, body: ResponseRequest) -> Json:
    """What is known of a response from its start. Most of it repeats the request."""
    repeated = {
        *("instructions", "previous_response_id", "store", "metadata", "truncation"),
        *("max_output_tokens", "temperature", "top_p", "text", "reasoning"),
        *("tools", "tool_choice", "parallel_tool_calls"),
    }
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        **dict.fromkeys(("error", "incomplete_details", "usage")),
        **body.model_dump(include=repeated, by_alias=True, serialize_as_any=True),
    }


def _usage(usage: Json) -> Json:
    thinking = usage["completion_tokens_details"]["reasoning_tokens"]
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": thinking},
        "total_tokens": usage["total_tokens"],
    }
