"""Checks a finished answer for what its grammar could not enforce."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from inlaid.errors import one_line
from inlaid.sampling.schema.formats import PATTERNS
from inlaid.sampling.schema.normalizing import Node, Schema
from inlaid.sampling.schema.patterns import may_spell_out
from inlaid.sampling.schema.pitfalls import Pitfall, falls_into, key_of

# The check runs on the engine's thread, so it gives up after this much processor time.
MAX_SECONDS = 0.2

Errors = Iterator[ValidationError]


class Checker:
    """Validates the answers of one job, on the engine's thread."""

    def __init__(self, schema: Schema, pitfalls: Mapping[str, Pitfall]) -> None:
        own: dict[str, Callable[..., Errors]] = {
            "format": self._format,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "propertyNames": self._property_names,
            "contentMediaType": self._content,
            "multipleOf": self._multiple_of,
        }
        if '"patternProperties"' in json.dumps(schema.document()):
            own["unevaluatedProperties"] = _give_up  # jsonschema would match the keys with `re`.
        keywords = {**Draft202012Validator.VALIDATORS, **own}
        timed = {name: self._timed(check) for name, check in keywords.items()}
        kind = validators.extend(Draft202012Validator, timed)  # type: ignore[no-untyped-call]
        self._validator = kind(schema.document(), registry=Registry())
        self._pitfalls = pitfalls
        self._doubts: list[str] | None = None  # A list during the pass that looks for pitfalls.
        self._deadline = 0.0
        self._is_too_slow = False

    def fault(self, text: str) -> str | None:
        """What is wrong with the JSON `text`, as the rest of a sentence about it."""
        self._deadline = time.thread_time() + (0 if self._is_too_slow else MAX_SECONDS)
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats)
            error = best_match(self._validator.iter_errors(value))
            if not error and (doubt := self._doubt(value)):
                return f"fits its schema, but your own type may refuse it: {doubt}"
        except ValidationError as repeat:
            error = repeat
        except (TimeoutError, RecursionError):
            self._is_too_slow = True
            return "could not be checked against all of its schema in time; validate it yourself"
        except Exception as failure:  # A keyword that no grammar has read may hold anything.
            return f"could not be checked against all of its schema: {one_line(failure)}"
        return error and f"breaks its schema at {error.json_path:.100}: {error.message:.300}"

    def misfits(
        self, value: object, format_name: str, fits: Callable[[str], bool]
    ) -> list[tuple[str | int, ...]] | None:
        """The path of each string in `value` that should have that format, but that `fits` refuses.
        None if the check cannot be finished."""

        def check(validator: Any, name: str, text: Any, node: Node) -> Errors:
            if name == format_name and isinstance(text, str) and not fits(text):
                yield ValidationError(f"{text!r:.100} is no {name}")

        kind = validators.extend(type(self._validator), {"format": check})  # type: ignore[no-untyped-call]
        self._deadline = time.thread_time() + MAX_SECONDS
        try:
            errors = list(kind(self._validator.schema, registry=Registry()).iter_errors(value))
        except Exception:  # As in `fault`.
            return None
        for error in errors:
            errors += error.context  # Those of a union's branches.
        return list(
            dict.fromkeys(tuple(e.absolute_path) for e in errors if e.validator == "format")
        )

    def _doubt(self, value: object) -> str | None:
        """Validates again with pitfalls as errors, so that another branch of a union can pass."""
        doubts: list[str] = []
        self._doubts = doubts
        try:
            is_safe = not self._pitfalls or self._validator.is_valid(value)
        finally:
            self._doubts = None
        return None if is_safe or not doubts else doubts[-1]

    def _format(self, validator: Any, name: str, value: Any, node: Node) -> Errors:
        if self._doubts is None:
            return
        key = key_of(node) or ""
        form = PATTERNS.get(key, "^P" if key == "duration" else "")
        if isinstance(value, str) and not regex.match(form, value, timeout=self._seconds_left()):
            yield ValidationError("the value belongs to another branch of a union")
        elif (pitfall := self._pitfalls.get(key)) and falls_into(pitfall, value):
            self._doubts.append(f"{value!r:.100} {pitfall.reason}")
            yield ValidationError(pitfall.reason)

    def _timed(self, check: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self._seconds_left()
            return check(*arguments)

        return timed

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        """Uses `regex`, because jsonschema's `re` cannot be stopped and lacks `\\p{...}`."""
        if may_spell_out(pattern):  # `regex` would write it out while compiling.
            raise TimeoutError
        return bool(regex.search(pattern, text, timeout=self._seconds_left()))

    def _pattern(self, validator: Any, pattern: str, value: Any, node: Node) -> Errors:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r:.100} does not match {pattern!r}")
        yield from self._format(validator, pattern, value, node)

    def _pattern_properties(self, validator: Any, rules: Node, value: Any, node: Node) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern, rule in rules.items():
                if self._matches(pattern, key):
                    yield from validator.descend(value[key], rule, path=key)

    def _additional_properties(self, validator: Any, rule: Node, value: Any, node: Node) -> Errors:
        for key in value if isinstance(value, dict) else ():
            patterns = node.get("patternProperties", ())
            is_named = key in node.get("properties", ())
            if not is_named and not any(self._matches(pattern, key) for pattern in patterns):
                yield from validator.descend(value[key], rule, path=key)

    def _property_names(self, validator: Any, rule: Node, value: Any, node: Node) -> Errors:
        """A key may also pass as JSON: pydantic describes the key "1" by the number 1."""
        for key in value if isinstance(value, dict) else ():
            errors = list(validator.descend(key, rule))
            with suppress(ValueError):
                errors = errors if list(validator.descend(json.loads(key), rule)) else []
            yield from errors

    def _content(self, validator: Any, kind: str, value: Any, node: Node) -> Errors:
        if kind == "application/json" and isinstance(value, str):
            try:
                content = json.loads(value)
            except ValueError:
                yield ValidationError(f"{value!r:.100} is not JSON")
            else:
                yield from validator.descend(content, node.get("contentSchema", True))

    def _multiple_of(self, validator: Any, step: float, value: Any, node: Node) -> Errors:
        """Compares the numbers as written. In binary, 0.07 is no multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield ValidationError(f"{value} is not a multiple of {step}")


def _give_up(*arguments: Any) -> Errors:
    raise ValueError("it has unevaluatedProperties beside patternProperties")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, entry in pairs:
        if key in value:
            raise ValidationError(f"an object has the key {key!r:.100} twice")
        value[key] = entry
    return value
