"""Inlaid runs language models that see, hear and speak."""

from importlib import import_module
from typing import TYPE_CHECKING

from inlaid.errors import InlaidError
from inlaid.results import Delta, Reply, Segment, Transcript

if TYPE_CHECKING:
    from inlaid.engine import AsyncEngine, Engine
    from inlaid.media import Audio, Image, Video
    from inlaid.media.speech import Speech

__all__ = [
    "AsyncEngine",
    "Audio",
    "Delta",
    "Engine",
    "Image",
    "InlaidError",
    "Reply",
    "Segment",
    "Speech",
    "Transcript",
    "Video",
]

# Imported at first use, so that the command line starts without torch.
_LAZY = {
    "AsyncEngine": "engine",
    "Engine": "engine",
    "Audio": "media",
    "Image": "media",
    "Speech": "media.speech",
    "Video": "media",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'inlaid' has no attribute {name!r}")
    return getattr(import_module(f"inlaid.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
