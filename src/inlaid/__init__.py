"""Inlaid runs language models that see, hear and speak."""

import time
from importlib import import_module
from typing import TYPE_CHECKING

from inlaid import compat
from inlaid.errors import InlaidError

if TYPE_CHECKING:
    from inlaid.engine import AsyncEngine, Engine
    from inlaid.media import Audio, Document, Image, Video
    from inlaid.media.speech import Speech
    from inlaid.results import Block, Delta, Page, Reading, Reply, Segment, Transcript, Word

__all__ = [
    "AsyncEngine",
    "Audio",
    "Block",
    "Delta",
    "Document",
    "Engine",
    "Image",
    "InlaidError",
    "Page",
    "Reading",
    "Reply",
    "Segment",
    "Speech",
    "Transcript",
    "Video",
    "Word",
]
__version__ = "0.1.0"
_IMPORTED_NS = time.time_ns()  # A source file that changes later may not be the code that runs.

compat.install()

# Imported at first use, so that the command line starts at once.
_LAZY = {
    "AsyncEngine": "engine",
    "Engine": "engine",
    "Audio": "media",
    "Document": "media",
    "Image": "media",
    "Speech": "media.speech",
    "Video": "media",
    **dict.fromkeys(
        ("Block", "Delta", "Page", "Reading", "Reply", "Segment", "Transcript", "Word"), "results"
    ),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'inlaid' has no attribute {name!r}")
    return getattr(import_module(f"inlaid.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
