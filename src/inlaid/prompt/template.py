"""Renders a conversation with the checkpoint's own Jinja template, in a sandbox."""

import json
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Literal, NoReturn, TypeGuard

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inlaid import cancellation, notices
from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.prompt.call_format import ToolCallFormat, choose_format
from inlaid.prompt.messages import Message, Part, Verbatim
from inlaid.prompt.prefill import Prefill
from inlaid.prompt.processor import Placeholder
from inlaid.prompt.reshaping import (
    Reshaping,
    calls_as_text,
    later_systems_as_user,
    reshapings,
    systems_as_user,
    text_before_calls,
)
from inlaid.prompt.tokenizer import Tokenizer
from inlaid.prompt.tools import Tools, with_tools_described
from inlaid.prompt.values import MAX_NESTING
from inlaid.weights import Checkpoint

# The ways of handing content to a template, in order of preference: as it came; always as a list;
# with media written out as text, for a template that has no branch for them; as one string,
# except where a message holds media that it does have a branch for; as a list in which media
# have OpenAI's types, such as `image_url`.
Form = Literal["given", "list", "placeholders", "string", "urls"]
FORMS: tuple[Form, ...] = ("given", "list", "placeholders", "string", "urls")


class _Probe:
    """A copy of a conversation with unique marks for its texts, to find what a template drops."""

    def __init__(self, messages: Sequence[Message]) -> None:
        # Digits, which no filter changes. They are random, so that no caller can write them.
        self.stem = f"{secrets.randbelow(10**18):018}"
        self._described: dict[str, str] = {}
        self.messages = [self._marked(m, f"message {i} ({m.role})") for i, m in enumerate(messages)]

    def missing(self, rendered: str) -> Iterator[str]:
        found = set(re.findall(f"{self.stem}[0-9]{{9}}", rendered))
        return (what for mark, what in self._described.items() if mark not in found)

    def _marked(self, message: Message, where: str) -> Message:
        def mark(what: str) -> str:
            self._described[made := f"{self.stem}{len(self._described):09}"] = what
            return made

        def arguments_like(given: object) -> object:
            made = mark(f"a tool call of {where}")
            if isinstance(given, Mapping):
                return {**given, "mark": made}
            return made if isinstance(given, str) else [made]

        marked = _with_texts(message, lambda _: mark(f"the text of {where}"))
        return marked.with_arguments(arguments_like)


class ChatTemplate:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        placeholders: Mapping[str, Placeholder],
        call_formats: Sequence[ToolCallFormat] | None = None,
    ) -> None:
        """`call_formats` are those that the template may use, in the order in which to try them."""
        if call_formats is None:  # Released callers give none, and expect all that are known.
            call_formats = resolve_name("inlaid.compat.prompt:KNOWN")
        self._model = checkpoint.name
        self._tokenizer = tokenizer
        self._placeholders = placeholders
        self.source = template_source(checkpoint)
        self.call_format = choose_format(self.source, call_formats)

    def render(
        self,
        messages: list[Message],
        options: Mapping[str, Any],
        tools: Tools,
        prefill: Prefill | None = None,
    ) -> str:
        """The text of the prompt, in which each media item stands once, as its placeholder.

        With `prefill`, the text ends inside the last message, for the model to continue.
        """
        if "messages" in options or "tools" in options:
            raise InputError("template options cannot replace the messages or the tools")
        if prefill and options.get("add_generation_prompt"):
            raise InputError("continue_final_message and add_generation_prompt cannot both be true")
        if prefill and prefill.is_thinking:
            return self._render_thinking(messages[:-1], options, tools, prefill.text)
        knows_tools = self.call_format.template_knows_tools
        variables = {
            "add_generation_prompt": not prefill,
            **self._tokenizer.named_tokens,
            **self._escape(options),
            "tools": self._escape(tools.offered) if tools.offered and knows_tools else None,
        }
        if tools.offered and not knows_tools:
            messages = with_tools_described(messages, tools, self.call_format)
        safe = [
            replace(_with_texts(m, self._tokenizer.escape), fields=self._escape(m.fields))
            for m in messages
        ]
        if not knows_tools or "tool_calls" not in self.source:
            safe = calls_as_text(safe, self.call_format)
        elif self.call_format.text_precedes_calls:
            safe = text_before_calls(safe)
        if not prefill:
            return self._render_whole(safe, variables)
        # The template closes the last turn, and may trim it. A mark shows where its text ends.
        end, (*earlier, last) = secrets.token_hex(16), safe
        last = replace(last, parts=[*last.parts[:-1], f"{last.parts[-1]}{end}"])
        text, found, _ = self._render_whole([*earlier, last], variables).rpartition(end)
        if not found:
            raise self._refusal("it changes the last message, which therefore cannot be continued")
        return text

    def _render_thinking(
        self, messages: list[Message], options: Mapping[str, Any], tools: Tools, thought: str
    ) -> str:
        """Renders unfinished thinking. A template would close it, so it follows a new turn."""
        assert self.call_format.thinking
        opening = self.call_format.thinking[0] + self.call_format.thinking_label
        if not messages:
            raise InputError("continue_final_message needs a message before open thinking")
        text = self.render(messages, {**options, "add_generation_prompt": True}, tools)
        if not text.rstrip().endswith(opening.rstrip()):
            text += opening
        return (text.rstrip() if thought[:1].isspace() else text) + self._tokenizer.escape(thought)

    def _render_whole(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """Renders `messages` as they are or, failing that, with the fewest reshapings that work.

        Templates skip what they do not know without a word. So each shape is first tried with
        marks for texts, and used only if every mark and every item comes out.
        """
        template, probe, faults = self._template, _Probe(messages), []

        def attempt(steps: Sequence[Reshaping]) -> str | None:
            marked = _reshaped(probe.messages, steps)
            for form in FORMS:
                cancellation.check()
                try:
                    trial = template.render(variables, messages=self._present(marked, form))
                    if lost := next(self._lost_parts(probe, trial), None):
                        faults.append(f"it would leave out {lost}")
                        continue
                    shaped = self._present(_reshaped(messages, steps), form)
                    return template.render(variables, messages=shaped)
                except Exception as error:  # A template is a program, and can fail in any way.
                    faults.append(one_line(error))
            return None

        steps: list[Reshaping] = []
        remaining = iter(reshapings(self.call_format))
        while (text := attempt(steps)) is None:
            shape = _reshaped(probe.messages, steps)
            if not (step := next((step for step in remaining if step(shape) != shape), None)):
                raise self._refusal(faults[FORMS.index("string")])  # Before any reshaping.
            steps.append(step)
        for step in steps[-2::-1]:  # The last was needed; those before it may not be.
            fewer = [other for other in steps if other is not step]
            if (plainer := attempt(fewer)) is not None:
                steps, text = fewer, plainer
        if later_systems_as_user in steps or systems_as_user in steps:
            notices.warn(
                f"the chat template of {self._model!r} has no place for one of the system "
                "messages, so it was given as the user's"
            )
        return text

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"the chat template of {self._model!r} cannot take this conversation: {cause}"
        )

    @cached_property
    def _template(self) -> jinja2.Template:
        if not self.source:
            raise InputError(
                f"model {self._model!r} has no chat template; use an instruct model, or generate()"
            )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            return environment.from_string(self.source)
        except jinja2.TemplateError as error:
            raise CheckpointError(
                f"the chat template of {self._model!r} is broken: {one_line(error)}"
            ) from None

    def _present(self, messages: Sequence[Message], form: Form) -> list[dict[str, Any]]:
        """The messages as the template receives them, with their content in that form."""
        spells_media = form in ("placeholders", "string")

        def text_of(part: Part) -> str:
            return part if isinstance(part, str) else self._placeholders[part.modality].text

        def content_of(message: Message) -> object:
            if self.call_format.parts_are_messages and message.calls and not any(message.parts):
                return []  # "" would become an empty message.
            # In a string, media would go without the markers that its branch puts around it.
            has_branch = not all(
                isinstance(p, str) or self._lacks(p.modality) for p in message.parts
            )
            if (form == "string" and not has_branch) or (form == "given" and message.plain):
                return ("" if message.plain else "\n").join(map(text_of, message.parts))
            return [
                {"type": "text", "text": text_of(part)}
                if isinstance(part, str) or (spells_media and self._lacks(part.modality))
                else {"type": f"{part.modality}_url" if form == "urls" else part.modality}
                for part in message.parts
            ]

        return [
            {"role": message.role, "content": content_of(message), **message.fields}
            for message in messages
        ]

    def _lacks(self, modality: str) -> bool:
        return self._placeholders[modality].text not in self.source

    def _lost_parts(self, probe: _Probe, rendered: str) -> Iterator[str]:
        if "'type': 'text'" in rendered:
            yield "the parts, printing their list instead"
        yield from probe.missing(rendered)
        modalities = [p.modality for m in probe.messages for p in m.parts if not isinstance(p, str)]
        for modality in dict.fromkeys(modalities):
            if rendered.count(self._placeholders[modality].text) != modalities.count(modality):
                yield f"the {modality} in one of the messages"

    def _escape(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise InputError(
                f"tools, calls and template options may nest {MAX_NESTING} levels at most"
            )
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {
                self._escape(key): self._escape(entry, depth + 1) for key, entry in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._escape(entry, depth + 1) for entry in value]
        return value


def template_source(checkpoint: Checkpoint) -> str:
    """The text of the checkpoint's chat template, or "" if it has none."""
    source = (
        checkpoint.read_text("chat_template.jinja")
        or checkpoint.read_json("chat_template.json").get("chat_template")
        or checkpoint.read_json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = {str(entry.get("name")): entry.get("template") for entry in source}
    if isinstance(source, dict):  # Several, by name.
        source = next(iter(source.values())) if len(source) == 1 else source.get("default")
    if source and not isinstance(source, str):
        raise CheckpointError(
            f"model {checkpoint.name!r}: its chat_template must be text, or a list of named "
            f"templates, not {source!r:.40}"
        )
    return source or ""


def _reshaped(messages: list[Message], steps: Sequence[Reshaping]) -> list[Message]:
    for step in steps:
        messages = step(messages)
    return messages


def _is_user_text(part: Part) -> TypeGuard[str]:
    return isinstance(part, str) and not isinstance(part, Verbatim) and part != ""


def _with_texts(message: Message, change: Callable[[str], str]) -> Message:
    parts = [change(part) if _is_user_text(part) else part for part in message.parts]
    return replace(message, parts=parts)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson`, whose HTML escapes models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
