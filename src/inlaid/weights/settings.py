"""Reads the values of a JSON config, and names the one that is of the wrong kind."""

import json
import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any


def misfit(key: str, value: object, expected: str) -> str:
    return f"{key} is {json.dumps(value, default=repr):.40}, not {expected}"


def section(config: Mapping[str, Any], key: str, *, required: bool = False) -> dict[str, Any]:
    """A nested object. Unless it is required, one that is missing or null is empty."""
    value = config[key] if required else config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(misfit(key, value, "an object"))
    return dict(value)


def without_nulls(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops nulls at any depth, for configs in which null stands for the default."""
    return {
        key: without_nulls(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if value is not None
    }


def with_defaults(
    config: Mapping[str, Any], defaults: Mapping[str, Any], nullable: Collection[str] = ()
) -> dict[str, Any]:
    """`config` over `defaults`. A value must be of its default's kind: a flag, a whole number, a
    number, a string, a list or an object. Null is for flags, and for the keys in `nullable`."""
    merged = {**defaults, **config}
    for key, default in defaults.items():
        if merged[key] is not None or key not in nullable:
            merged[key] = _like(default, key, merged[key])
    return merged


def setting(config: Mapping[str, Any], key: str, default: Any) -> Any:
    """One value, checked as in `with_defaults`."""
    return _like(default, key, config.get(key, default))


def _like(default: object, key: str, value: Any) -> Any:
    match default:
        case bool():
            if value in (True, False, None):
                return bool(value)
            expected = "true or false"
        case int():
            if type(value) in (int, float) and value % 1 == 0:
                return int(value)
            expected = "a whole number"
        case float():
            # YAML reads 1e-6 as text, and some training tools pass that on.
            with suppress(TypeError, ValueError, OverflowError):
                if not isinstance(value, bool) and math.isfinite(number := float(value)):
                    return number
            expected = "a number"
        case str():
            if isinstance(value, str):
                return value
            expected = "a string"
        case list() | tuple():
            if isinstance(value, list | tuple):
                return value
            expected = "a list"
        case dict():
            if isinstance(value, Mapping):
                return value
            expected = "an object"
        case _:
            return value
    raise ValueError(misfit(key, value, expected))
