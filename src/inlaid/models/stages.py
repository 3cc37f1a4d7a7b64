"""Reads the files in which sentence-transformers lists a model's stages and their settings."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from inlaid.errors import one_line
from inlaid.weights import Checkpoint

MODULES, SETTINGS, POOLING = "modules.json", "config_sentence_transformers.json", "1_Pooling"


def stages_of(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each stage, in order."""
    try:
        listed = json.loads(checkpoint.read_text(MODULES) or "[]")
        return [(stage["type"].rpartition(".")[2], stage.get("path")) for stage in listed]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise checkpoint.unreadable(MODULES, one_line(error)) from None


def require_among(stages: Iterable[str], *supported: str) -> None:
    if others := {*stages} - {*supported}:
        raise ValueError(f"{MODULES} lists {', '.join(sorted(others))}, which is not supported")


def pooling_settings(checkpoint: Checkpoint, folders: Mapping[str, str]) -> dict[str, Any]:
    return checkpoint.read_json(f"{folders.get('Pooling') or POOLING}/config.json")


def pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    """Older files have a flag for each mode, and newer ones name one or several."""
    flagged = [
        key.removeprefix("pooling_mode_")
        for key, value in settings.items()
        if value is True and key.startswith("pooling_mode_")
    ]
    named = settings.get("pooling_mode") or []
    return [named] if isinstance(named, str) else named or flagged
