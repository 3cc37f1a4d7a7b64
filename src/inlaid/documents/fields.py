"""The values that are wanted of each file: how to ask for one, and how to read it in an answer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inlaid.documents import values
from inlaid.documents.values import DateOrder, Unclear
from inlaid.errors import InputError

KINDS = ("text", "number", "integer", "boolean", "date")
MAX_FIELDS = 100

_ABSENT = re.compile(
    r"\W*(?:(?:none|n/a|null|unknown|missing|absent)\W*$|not (?:\w+ly )?"
    r"(?:shown|visible|given|listed|stated|specified|provided|mentioned|present|available|printed))",
    re.IGNORECASE,
)
# A text value is what the answer begins with in bold or in quotes, or else all of the answer,
# without a leading "called" or "named" and a final full stop.
_TEXT = re.compile(
    r'[:\s]*(?:called |named )?(?:\*\*(.+?)\*\*|["\u201c](.+?)[.,]?["\u201d]|(.*?)\.?\s*$)'
)


@dataclass(frozen=True)
class Field:
    name: str
    kind: str = "text"  # One of `KINDS`, or "choice".
    choices: tuple[str, ...] = ()
    description: str = ""

    def wordings(self) -> list[tuple[str, str]]:
        """Two questions for it, each with the words that its answer is begun with."""
        label = re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", self.name).strip().lower()
        hint = f" ({self.description})" * bool(self.description)
        if self.kind == "boolean":
            return [
                (f"{label.capitalize()}{hint}? Answer yes or no.", ""),
                (f"Is this true or false: {label}{hint}?", ""),
            ]
        question, opening = f"What is the {label}{hint}", f"The {label} is"
        if self.choices:
            return [
                (f"{question}?", opening),
                (f"{question}: {' or '.join(self.choices)}?", opening),
            ]
        return [(f"{question}?", opening), (f"{question}? Give a very brief answer.", "")]

    def is_denied_by(self, answer: str) -> bool:
        """Whether an answer says that the file has no such value."""
        return bool(_ABSENT.match(answer)) and not self._named_choices(answer)

    def value_in(self, answer: str, order: DateOrder | None = None) -> object:
        """Text, a `Decimal`, an integer, a boolean or an ISO date. Raises `Unclear`."""
        match self.kind:
            case "number":
                return values.number_in(answer)
            case "integer":
                return int(values.number_in(answer, whole=True))
            case "date":
                return values.date_in(answer, order).isoformat()
            case "boolean":
                if not (word := re.search(r"\b(?:(yes|true)|no|false)\b", answer, re.IGNORECASE)):
                    raise Unclear("is neither yes nor no")
                return bool(word[1])
            case "choice":
                if len(named := self._named_choices(answer)) != 1:
                    raise Unclear(f"is not just one of {', '.join(self.choices)}")
                return named.pop()
        found = _TEXT.match(answer)
        if not (text := found and "".join(found.groups("")).strip()):
            raise Unclear("is empty")
        return text

    def _named_choices(self, answer: str) -> set[str]:
        """The choices in an answer. The longest match first, so "not paid" is not also "paid"."""
        known = {choice.casefold(): choice for choice in self.choices}
        any_of = "|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)"
        return {
            known[word] for word in re.findall(rf"(?<!\w)(?:{any_of})(?!\w)", answer.casefold())
        }


def read_fields(text: str) -> list[Field]:
    """Parse the value of --fields, such as `shop,date:date,paid:cash|card`."""
    fields = []
    for entry in filter(str.strip, text.split(",")):
        name, _, kind = (part.strip() for part in entry.partition(":"))
        choices = tuple(choice.strip() for choice in kind.split("|")) if "|" in kind else ()
        if not name or not all(choices) or not (choices or kind.lower() in ("", *KINDS)):
            raise InputError(
                f"--fields cannot have {entry.strip()!r:.60}; write NAME or NAME:TYPE, where the "
                f"type is {', '.join(KINDS)} or a choice such as cash|card"
            )
        fields.append(Field(name, "choice" if choices else kind.lower() or "text", choices))
    if not 0 < len({field.name for field in fields}) == len(fields) <= MAX_FIELDS:
        raise InputError(
            f"--fields takes 1 to {MAX_FIELDS} different names, as in shop,total:number"
        )
    return fields


def fields_of(schema: Mapping[str, Any]) -> list[Field] | None:
    """The fields that a JSON schema asks for. None if it asks for more than fields can express."""
    plain = {"type", "title", "description"}
    properties = schema.get("properties")
    if not isinstance(properties, Mapping) or not 0 < len(properties) <= MAX_FIELDS:
        return None
    if schema.keys() - plain - {"properties", "required", "additionalProperties", "$schema"}:
        return None
    fields = []
    for name, own in properties.items():
        if not isinstance(own, Mapping):
            return None
        description = str(own.get("description", ""))
        match {key: value for key, value in own.items() if key not in ("title", "description")}:
            case {"type": "string", "format": "date", **rest} if not rest:
                fields.append(Field(name, "date", (), description))
            case {"type": "string" | "number" | "integer" | "boolean" as kind, **rest} if not rest:
                fields.append(Field(name, "text" if kind == "string" else kind, (), description))
            case {"enum": [_, *_] as choices, **rest} if rest.keys() <= plain and all(
                isinstance(choice, str) and choice for choice in choices
            ):
                fields.append(Field(name, "choice", tuple(choices), description))
            case _:
                return None
    return fields
