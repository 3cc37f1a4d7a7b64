"""Turns a request for a response into a chat request."""

import json
from collections.abc import Iterable

from pydantic import TypeAdapter

from inlaid.server.errors import ApiError
from inlaid.server.formatters import Json
from inlaid.server.responses.schemas import (
    CallItem,
    CallOutputItem,
    Content,
    Contents,
    FileContent,
    ImageContent,
    Item,
    MessageItem,
    ReasoningItem,
    ResponseRequest,
    SchemaFormat,
    TextContent,
)
from inlaid.server.schemas import ChatRequest, SamplingFields

_ITEM: TypeAdapter[Item] = TypeAdapter(Item)


def chat_request(body: ResponseRequest, conversation: Iterable[str]) -> ChatRequest:
    """`conversation` has every item as JSON, and no references."""
    messages = _messages(_ITEM.validate_python(json.loads(item)) for item in conversation)
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    choice, wanted = body.tool_choice, body.text.format
    fields = {
        "model": body.model,
        "messages": messages,
        "stream": body.stream,
        "stream_options": {"include_usage": True},
        "max_completion_tokens": body.max_output_tokens,
        "tools": [_nested(tool.plain()) for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else _nested(choice.plain()),
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": (_nested if isinstance(wanted, SchemaFormat) else dict)(wanted.plain()),
        "reasoning_effort": body.reasoning.effort,
        "chat_template_kwargs": body.chat_template_kwargs,
    }
    sampling = {name: getattr(body, name) for name in SamplingFields.model_fields}
    return ChatRequest.model_validate(fields | sampling)


def _nested(flat: Json) -> Json:
    """Turn `{"type": "x", ...}` into chat's form, `{"type": "x", "x": {...}}`."""
    return {"type": flat["type"], flat["type"]: {k: v for k, v in flat.items() if k != "type"}}


def _messages(items: Iterable[Item]) -> list[Json]:
    """Thinking, text and calls are items of their own, but in chat they make one message."""
    messages: list[Json] = []

    def answer(unless: str | None = None) -> Json:
        """The last message, if it is the assistant's and lacks the key `unless`; else a new one."""
        if not messages or messages[-1]["role"] != "assistant" or unless in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                said = _content(item.content)
                if isinstance(said, list) and all(part["type"] == "text" for part in said):
                    said = "".join(part["text"] for part in said)
                answer(unless="content")["content"] = said
            case MessageItem():
                messages.append({"role": item.role, "content": _content(item.content) or ""})
            case ReasoningItem() if thoughts := item.content or item.summary:
                thinking = "\n\n".join(thought.text for thought in thoughts)
                messages.append({"role": "assistant", "reasoning_content": thinking})
            case CallItem():
                function = {"name": item.name, "arguments": item.arguments}
                calls = answer().setdefault("tool_calls", [])
                calls.append({"id": item.call_id, "function": function})
            case CallOutputItem():
                result = _content(item.output)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
    if not messages:
        raise ApiError(400, "input is empty; give a text or a list of messages", param="input")
    return messages


def _content(content: Contents) -> str | list[Json]:
    return content if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Content) -> Json:
    fields = part.plain()
    match part:
        case TextContent():
            return fields | {"type": "text"}
        case ImageContent():
            detail = "high" if part.detail == "original" else part.detail
            return _nested(fields | {"type": "image_url", "url": part.image_url, "detail": detail})
        case FileContent():
            if not (source := part.file_data or part.file_url):
                raise ApiError(400, "an input_file needs file_data or file_url", param="input")
            return _nested(fields | {"type": "file", "file_data": source})
    return fields
