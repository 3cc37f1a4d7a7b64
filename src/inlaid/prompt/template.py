"""Renders a conversation with the checkpoint's own Jinja template, in a sandbox."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import count
from typing import Any, Literal, NoReturn, TypeGuard

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.prompt.dialect import Dialect
from inlaid.prompt.messages import Message, Part, Verbatim
from inlaid.prompt.processor import Placeholder
from inlaid.prompt.tokenizer import Tokenizer
from inlaid.prompt.tools import Tools, with_calls_spelled, with_tools_described
from inlaid.weights import Checkpoint

# The ways of handing content to a template, in order of preference: as it came; always as a list;
# with media written out as text, for a template that has no branch for them; as one string,
# except where a message holds media that it does have a branch for.
Form = Literal["given", "list", "placeholders", "string"]
FORMS: tuple[Form, ...] = ("given", "list", "placeholders", "string")

MAX_NESTING = 100


class ChatTemplate:
    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, placeholders: Mapping[str, Placeholder]
    ) -> None:
        self._model = checkpoint.name
        self._tokenizer = tokenizer
        self._placeholders = placeholders
        self.source = template_source(checkpoint)
        self.dialect = Dialect.of_template(self.source)

    def render(self, messages: list[Message], options: Mapping[str, Any], tools: Tools) -> str:
        """The text of the prompt, in which each media item stands once, as its placeholder.

        Templates skip what they do not know without a word. So each form is first tried with
        marks for texts, and used only if every mark and every item comes out.
        """
        if "messages" in options or "tools" in options:
            raise InputError("template options cannot replace the messages or the tools")
        knows_tools = self.dialect.template_knows_tools
        if tools.offered and not knows_tools:
            messages = with_tools_described(messages, tools, self.dialect)
        if not knows_tools or "tool_calls" not in self.source:
            messages = [with_calls_spelled(message, self.dialect) for message in messages]
        variables = {
            "add_generation_prompt": True,
            **self._tokenizer.named_tokens,
            **self._escape(options),
            "tools": self._escape(tools.offered) if tools.offered and knows_tools else None,
        }
        marks = (f"\ufdd1{number}\ufdd1" for number in count())
        marked = [_with_texts(message, lambda _: next(marks)) for message in messages]
        template, faults = self._template, []
        for form in FORMS:
            try:
                trial = template.render(variables, messages=self._present(marked, form))
                if lost := next(self._lost_parts(marked, trial), None):
                    faults.append(f"it would leave out {lost}")
                    continue
                safe = [_with_texts(message, self._tokenizer.escape) for message in messages]
                return template.render(variables, messages=self._present(safe, form))
            except Exception as error:  # A template is a program, and can fail in any way.
                faults.append(one_line(error))
        raise InputError(
            f"the chat template of {self._model!r} cannot take this conversation: {faults[-1]}"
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
        spells_media = form in ("placeholders", "string")

        def text_of(part: Part) -> str:
            return part if isinstance(part, str) else self._placeholders[part.modality].text

        def content_of(message: Message) -> object:
            # In a string, media would go without the markers that its branch puts around it.
            has_branch = not all(
                isinstance(p, str) or self._lacks(p.modality) for p in message.parts
            )
            if (form == "string" and not has_branch) or (form == "given" and message.plain):
                return ("" if message.plain else "\n").join(map(text_of, message.parts))
            return [
                {"type": "text", "text": text_of(part)}
                if isinstance(part, str) or (spells_media and self._lacks(part.modality))
                else {"type": part.modality}
                for part in message.parts
            ]

        return [
            {"role": message.role, "content": content_of(message), **self._escape(message.fields)}
            for message in messages
        ]

    def _lacks(self, modality: str) -> bool:
        return self._placeholders[modality].text not in self.source

    def _lost_parts(self, marked: Sequence[Message], rendered: str) -> Iterator[str]:
        if "'type': 'text'" in rendered:
            yield "the parts, printing their list instead"
        found = set(rendered.split("\ufdd1"))
        for index, message in enumerate(marked):
            if any(_is_typed(p) and p[1:-1] not in found for p in message.parts):
                yield f"the text of message {index} ({message.role})"
        modalities = [p.modality for m in marked for p in m.parts if not isinstance(p, str)]
        for modality in dict.fromkeys(modalities):
            if rendered.count(self._placeholders[modality].text) != modalities.count(modality):
                yield f"the {modality} in one of the messages"

    def _escape(self, value: Any, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise InputError(f"tools and template options may nest {MAX_NESTING} levels at most")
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
    """Empty if the checkpoint has no chat template."""
    source = (
        checkpoint.read_text("chat_template.jinja")
        or checkpoint.read_json("chat_template.json").get("chat_template")
        or checkpoint.read_json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source or ""


def _is_typed(part: Part) -> TypeGuard[str]:
    return isinstance(part, str) and not isinstance(part, Verbatim) and part != ""


def _with_texts(message: Message, change: Callable[[str], str]) -> Message:
    parts = [change(part) if _is_typed(part) else part for part in message.parts]
    return replace(message, parts=parts)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
