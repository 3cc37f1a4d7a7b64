"""The sampling keywords: their defaults and their legal values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from inlaid.errors import InputError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1000
MAX_PREDICTION_LENGTH = 1_000_000
# A JSON schema without any of these allows everything, which its writer cannot have meant.
SCHEMA_KEYWORDS = {
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"),
    *("properties", "required", "additionalProperties", "patternProperties", "items"),
    *("prefixItems", "pattern", "format", "minimum", "maximum", "minLength", "maxLength"),
    *("propertyNames", "uniqueItems", "minItems", "maxItems", "contains", "multipleOf"),
}

# name: (kind of number, test, what the test asks for)
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "max_tokens": (Integral, lambda v: v >= 1, "a whole number, 1 or more"),
    "min_tokens": (Integral, lambda v: v >= 0, "a whole number, 0 or more"),
    "temperature": (Real, lambda v: 0 <= v <= 1e6, "a number, 0 or more"),
    "top_p": (Real, lambda v: 0 <= v <= 1, "a number from 0 to 1"),
    "top_k": (Integral, lambda v: v >= -1, "a whole number; 0 turns it off"),
    "min_p": (Real, lambda v: 0 <= v <= 1, "a number from 0 to 1"),
    "seed": (Integral, lambda v: True, "a whole number"),
    "repetition_penalty": (Real, lambda v: 1e-6 <= v <= 1e6, "a number above 0"),
    "presence_penalty": (Real, lambda v: abs(v) <= 1e6, "a number"),
    "frequency_penalty": (Real, lambda v: abs(v) <= 1e6, "a number"),
    "top_logprobs": (Integral, lambda v: v >= 0, "a whole number, 0 or more"),
}


class ModelSchema(dict[str, Any]):
    """The JSON schema of a pydantic class, which can also validate the finished answer."""

    def __init__(self, schema: Mapping[str, Any], model: Any) -> None:
        super().__init__(schema)
        self._model = model

    def faults(self, text: str) -> list[str]:
        """A warning if the class refuses `text`. It runs the caller's validators, which may block
        or raise anything, so it must not be called on the engine's thread."""
        try:
            self._model.model_validate_json(text)
        except Exception as error:
            cause = " ".join(str(error).partition(" [type=")[0].split()) or type(error).__name__
            return [f"the answer is refused by its class: {cause:.300}"]
        return []


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    ignore_eos: bool = False
    top_logprobs: int | None = None
    schema: Mapping[str, Any] | None = None
    prediction: str = ""
    skip_special_tokens: bool = True


def read_sampling(
    keywords: Mapping[str, Any], generation_config: Mapping[str, Any], vocab_size: int
) -> SamplingParams:
    """Checks the sampling keywords. One that is absent or None comes from the generation config."""
    names = [entry.name for entry in fields(SamplingParams)]
    for name in keywords:
        if name not in names:
            raise InputError(f"{name!r} is not a sampling keyword; these are: {', '.join(names)}")
    inherited = {
        name: generation_config.get(name)
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    }
    samples = generation_config.get("do_sample")
    if not samples or str(samples).lower() in ("false", "0"):  # Some are written in quotes.
        inherited["temperature"] = 0.0
    elif inherited["temperature"] is None:
        inherited["temperature"] = 1.0
    values = {
        name: value
        for source in (inherited, keywords)
        for name, value in source.items()
        if value is not None
    }

    for name in values.keys() & _NUMBERS.keys():
        value, (kind, test, expected) = values[name], _NUMBERS[name]
        if isinstance(value, bool) or not isinstance(value, kind) or not test(value):
            is_given = keywords.get(name) is not None
            origin = "" if is_given else ", as the model's generation_config.json has it; set it"
            raise InputError(f"{name} must be {expected}, not {value!r:.40}{origin}")
        values[name] = (int if kind is Integral else float)(values[name])  # NumPy's can overflow.
    if values.get("min_tokens", 0) > values.get("max_tokens", math.inf):
        raise InputError("min_tokens is more than max_tokens")
    prediction = values.get("prediction", "")
    if not isinstance(prediction, str) or len(prediction) > MAX_PREDICTION_LENGTH:
        raise InputError(f"prediction must be text of up to {MAX_PREDICTION_LENGTH:,} characters")
    if not isinstance(values.get("skip_special_tokens", True), bool):
        raise InputError("skip_special_tokens must be True or False")
    values["stop"] = _read_stop(values.get("stop", ()))
    values["logit_bias"] = _read_bias(values.get("logit_bias", {}), vocab_size)
    if "schema" in values:
        values["schema"] = _read_schema(values["schema"])
    return SamplingParams(**values)


def _read_stop(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else stop
    if (
        not isinstance(strings, list | tuple)
        or len(strings) > MAX_STOP_STRINGS
        or not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in strings)
    ):
        raise InputError(
            f"stop must be a string or up to {MAX_STOP_STRINGS} of them, each of 1 to "
            f"{MAX_STOP_LENGTH:,} characters"
        )
    return tuple(strings)


def _read_schema(schema: Any) -> Mapping[str, Any]:
    if hasattr(schema, "model_json_schema"):
        from inlaid.sampling.schema.typed import schema_of  # Only this needs pydantic.

        written = schema_of(schema)
        return ModelSchema(written, schema) if hasattr(schema, "model_validate_json") else written
    if not isinstance(schema, Mapping):
        raise InputError("schema must be a JSON schema as a dictionary, or a pydantic model")
    if schema and not SCHEMA_KEYWORDS & schema.keys():
        raise InputError(
            "schema constrains nothing: it has no keyword such as 'type' or 'properties'; "
            "give a JSON schema, without a wrapper around it"
        )
    return schema


def _read_bias(bias: Any, vocab_size: int) -> dict[int, float]:
    try:
        read = {int(token_id): float(value) for token_id, value in bias.items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputError("logit_bias must map token ids to numbers") from None
    for token_id, value in read.items():
        if not 0 <= token_id < vocab_size:
            raise InputError(f"logit_bias names token {token_id}; ids are 0 to {vocab_size - 1}")
        if not (abs(value) <= 1e30 or value == -math.inf):
            raise InputError(f"logit_bias for token {token_id} must be finite, not {value}")
    return read
