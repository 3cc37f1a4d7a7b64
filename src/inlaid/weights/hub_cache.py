"""Reads the Hugging Face cache without its client, which takes a third of a second to import.

`refs/` and `snapshots/` are documented. The list of files in `trees/` is the client's own format,
so a test compares it with the client's answer, and `hub.py` asks the client if this gives None.
"""

import json
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants


def cached_snapshot(name: str) -> Path | None:
    """The folder of the commit that a model's `refs/main` names. It may be incomplete."""
    if "--" in name:  # No id has this, and it would find the folder of another.
        return None
    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    with suppress(OSError, ValueError):
        return repository / "snapshots" / (repository / "refs/main").read_text(encoding="ascii")
    return None


def cached_listing(snapshot: Path) -> set[str] | None:
    """The names of all files at a snapshot's commit, whether they are cached or not."""
    with suppress(OSError, ValueError):
        match json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes()):
            case {"format_version": 1, "files": dict(files)}:
                return set(files)
    return None
