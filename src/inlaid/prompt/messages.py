"""Reads every accepted form of a conversation into a list of `Message`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import PIL.Image

from inlaid.errors import InputError
from inlaid.media import Audio, Document, Image, Media, Video
from inlaid.prompt.values import MAX_NESTING, nests_beyond

Part = str | Media
ChatInput = Part | Sequence[Part] | Sequence[Mapping[str, Any]]

ROLES = ("system", "user", "assistant", "tool")
PASSED_TO_TEMPLATE = ("name", "tool_calls", "tool_call_id", "reasoning_content")
SOURCE_FIELDS = ("url", "path", "data", "file_data")
IGNORED_FIELDS = ("format", "filename")  # The content decides.

# The type of a part: its class, and the options that may stand beside its source.
_IMAGE = (Image, ("detail", "max_pixels"))
_AUDIO = (Audio, ("sample_rate", "track"))
_VIDEO = (Video, ("fps", "max_frames", "max_pixels"))
MEDIA_PARTS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "image": _IMAGE,
    "image_url": _IMAGE,
    "audio": _AUDIO,
    "audio_url": _AUDIO,
    "input_audio": _AUDIO,
    "video": _VIDEO,
    "video_url": _VIDEO,
    "input_video": _VIDEO,
    "file": (Document, ("pages", "detail", "max_pixels")),
}


class Verbatim(str):
    """Text that Inlaid wrote itself, so its control tokens are not escaped."""


@dataclass(frozen=True)
class Message:
    role: str
    parts: Sequence[Part]
    plain: bool = False  # Its content was a string, which templates may treat apart from a list.
    fields: Mapping[str, Any] = field(default_factory=dict)

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.fields.get("tool_calls", [])

    def fields_without_calls(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name != "tool_calls"}

    def with_arguments(self, change: Callable[[Any], object]) -> "Message":
        """A copy in which `change` has been applied to the arguments of each call."""
        calls = [
            {**c, "function": {**c["function"], "arguments": change(c["function"]["arguments"])}}
            for c in self.calls
        ]
        return replace(self, fields={**self.fields, "tool_calls": calls}) if calls else self


def read_conversation(conversation: ChatInput) -> list[Message]:
    if isinstance(conversation, str):
        return [Message("user", [conversation], plain=True)]
    if isinstance(conversation, Media):
        return [Message("user", [conversation])]
    if not isinstance(conversation, list | tuple) or not conversation:
        raise InputError(
            "the input must be a string, a list of strings and media, or a list of messages"
        )
    if any(isinstance(entry, Mapping) and "role" in entry for entry in conversation):
        return [_read_message(entry, f"message {i}") for i, entry in enumerate(conversation)]
    return [Message("user", [_read_part(part, f"part {i}") for i, part in enumerate(conversation)])]


def _read_message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dictionary with a role and content")
    role, content = message.get("role"), message.get("content")
    role = "system" if role == "developer" else role
    if role not in ROLES:
        raise InputError(f"{where} has the role {role!r:.40}; use one of {', '.join(ROLES)}")
    fields = {name: message[name] for name in PASSED_TO_TEMPLATE if message.get(name)}
    if reasoning := message.get("reasoning"):
        fields.setdefault("reasoning_content", reasoning)
    if "tool_calls" in fields:
        fields["tool_calls"] = _read_tool_calls(fields["tool_calls"], where)

    if isinstance(content, Media):
        return Message(role, [content], fields=fields)
    if isinstance(content, list | tuple) and content:
        parts = [_read_part(part, f"{where}, part {i}") for i, part in enumerate(content)]
        return Message(role, parts, fields=fields)
    if isinstance(content, str):
        return Message(role, [content], plain=True, fields=fields)
    # A message of calls has no content, and a tool may have nothing to say.
    if role in ("assistant", "tool") and isinstance(content, list | tuple | None):
        return Message(role, [""], plain=True, fields=fields)
    raise InputError(f"{where} needs content: a string or a list of parts")


def _read_tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    try:
        read = [{**call, "function": dict(call["function"])} for call in calls]
        for function in (call["function"] for call in read):
            function["name"] = str(function["name"])
            function["arguments"] = _read_arguments(function.get("arguments"))
    except (TypeError, KeyError, ValueError, RecursionError):
        raise InputError(f"{where}: each tool call needs a function with a name") from None
    return read


def _read_arguments(arguments: object) -> object:
    """Parses a call's arguments, which OpenAI's API has as JSON text and templates as an object.

    Text that cannot be parsed, as when the call was cut off, stays as the model wrote it.
    """
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments
    # The message's fields, its calls, the call and its function lie around the arguments.
    return arguments if nests_beyond(parsed, MAX_NESTING - 4) else parsed


def _read_part(part: object, where: str) -> Part:
    if isinstance(part, str | Media):
        return part
    if isinstance(part, PIL.Image.Image):
        raise InputError(f"{where} is a Pillow image; wrap it in inlaid.Image")
    if not isinstance(part, Mapping):
        raise InputError(
            f"{where} is a {type(part).__name__}; pass a string, Image, Audio, Video or Document"
        )
    kind = part.get("type")
    if kind == "text":
        if isinstance(text := part.get("text"), str):
            return text
        raise InputError(f"{where} needs a string under 'text'")
    if not isinstance(kind, str) or kind not in MEDIA_PARTS:
        raise InputError(
            f"{where} has the type {kind!r:.40}; use text, image_url, input_audio, audio_url, "
            "video_url or file"
        )

    make, option_names = MEDIA_PARTS[kind]
    body: Any = part.get(kind, part)
    body = {**part, **body} if isinstance(body, Mapping) else {**part, "url": body}
    known = "type", kind, *SOURCE_FIELDS, *IGNORED_FIELDS, *option_names
    for name, value in body.items():
        if value is not None and name not in known:
            raise InputError(
                f"{where} has the unknown field {name!r:.40}; its options are "
                f"{', '.join(option_names)}"
            )
    source: object
    if isinstance(data := body.get("data", body.get("file_data")), str):
        source = data if data.startswith("data:") else f"data:;base64,{data}"
    elif (source := body.get("url", body.get("path"))) is None:
        raise InputError(f"{where} needs a 'url' or base64 'data' under {kind!r}")
    item: Media = make(source, **{name: body[name] for name in option_names if name in body})
    return item
