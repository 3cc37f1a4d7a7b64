"""Rewrites a conversation for a template that cannot take it as it is.

Each rewrite keeps every text, call and media item, and the order of the media.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from inlaid.prompt.call_format import ToolCallFormat
from inlaid.prompt.messages import Message, Part
from inlaid.prompt.tools import with_calls_spelled

Reshaping = Callable[[list[Message]], list[Message]]


def reshapings(call_format: ToolCallFormat) -> list[Reshaping]:
    """Every rewrite, in the order in which they apply. The earlier ones change the least."""
    return [
        arguments_as_objects,
        text_before_calls,
        one_call_a_turn,
        opening_systems_joined,
        later_systems_as_user,
        results_as_user,
        partial(calls_as_text, call_format=call_format),
        texts_joined,
        systems_as_user,
        roles_alternating,
    ]


def arguments_as_objects(messages: list[Message]) -> list[Message]:
    """Arguments that were cut off, or are no object, become the one value of an object."""

    def as_object(arguments: object) -> object:
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}

    return [message.with_arguments(as_object) for message in messages]


def text_before_calls(messages: list[Message]) -> list[Message]:
    """What the assistant said beside its calls gets a turn of its own."""
    shaped = []
    for message in messages:
        if message.calls and any(message.parts):
            calls = Message(message.role, [""], plain=True, fields={"tool_calls": message.calls})
            shaped += [replace(message, fields=message.fields_without_calls()), calls]
        else:
            shaped.append(message)
    return shaped


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each call gets a turn of its own, followed by its result."""
    shaped: list[Message] = []
    waiting: list[Message] = []  # Turns of one call, whose results have not come yet.
    for message in messages:
        if message.role == "tool" and waiting:
            ids = [turn.calls[0].get("id") for turn in waiting]
            answered = message.fields.get("tool_call_id")
            shaped += [waiting.pop(ids.index(answered) if answered in ids else 0), message]
            continue
        shaped += waiting
        waiting = [
            Message(message.role, [""], plain=True, fields={"tool_calls": [call]})
            for call in message.calls
        ]
        if len(waiting) < 2:
            shaped.append(message)
            waiting = []
        elif any(message.parts):
            shaped.append(replace(message, fields=message.fields_without_calls()))
        else:
            waiting[0] = replace(waiting[0], fields={**message.fields, **waiting[0].fields})
    return shaped + waiting


def opening_systems_joined(messages: list[Message]) -> list[Message]:
    count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    return [_joined(messages[:count]), *messages[count:]] if count else messages


def later_systems_as_user(messages: list[Message]) -> list[Message]:
    """Later system messages become the user's, in place: they may hold only from there on."""
    return [messages[0], *systems_as_user(messages[1:])]


def results_as_user(messages: list[Message]) -> list[Message]:
    """Tools' results become a user's turn, each in `<tool_response>` tags."""
    shaped: list[Message] = []
    for role, run in groupby(messages, lambda message: message.role):
        if role != "tool":
            shaped += run
            continue
        results = [
            Message("user", _fused(["<tool_response>\n"], m.parts, ["\n</tool_response>"]), m.plain)
            for m in run
        ]
        shaped.append(_joined(results, "\n"))
    return shaped


def calls_as_text(messages: list[Message], call_format: ToolCallFormat) -> list[Message]:
    return [with_calls_spelled(message, call_format) for message in messages]


def texts_joined(messages: list[Message]) -> list[Message]:
    """Joins neighbouring texts, for a template that reads only one text in a message."""
    return [_texts_joined(message) for message in messages]


def systems_as_user(messages: list[Message]) -> list[Message]:
    return [replace(m, role="user") if m.role == "system" else m for m in messages]


def roles_alternating(messages: list[Message]) -> list[Message]:
    """Neighbours of one role are joined, and a user's turn comes before the assistant's first."""
    shaped: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role == "assistant" and all(message.role == "system" for message in shaped):
            shaped.append(Message("user", [""], plain=True))
        shaped += run if role == "tool" or any(m.calls for m in run) else [_joined(run)]
    return shaped


def _texts_joined(message: Message) -> Message:
    parts: list[Part] = []
    for is_text, group in groupby(message.parts, lambda part: isinstance(part, str)):
        run = list(group)
        parts += [("" if message.plain else "\n").join(map(str, run))] if is_text else run
    return replace(message, parts=parts)


def _joined(messages: list[Message], gap: str = "\n\n") -> Message:
    runs = [run for message in messages for run in ([gap], message.parts)][1:]
    return replace(messages[-1], parts=_fused(*runs), plain=all(m.plain for m in messages))


def _fused(*runs: Sequence[Part]) -> list[Part]:
    """Concatenates lists of parts, and joins two texts that meet where the lists do."""
    fused: list[list[Part]] = []
    for run in runs:
        for index, part in enumerate(run):
            if not index and fused and isinstance(part, str) and isinstance(fused[-1][0], str):
                fused[-1].append(part)
            else:
                fused.append([part])
    return ["".join(map(str, same)) if len(same) > 1 else same[0] for same in fused]
