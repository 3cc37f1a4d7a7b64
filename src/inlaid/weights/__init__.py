"""Checkpoints as published, and the one loader that reads them."""

from importlib import import_module
from typing import TYPE_CHECKING

from inlaid.weights.checkpoint import Checkpoint

__all__ = ["Checkpoint", "Manifest", "Share", "Source", "Weights", "load", "survey"]

# Imported at first use, so that a config and a tokenizer can be read without torch.
_LAZY = {
    "Manifest": "view",
    "Share": "share",
    "Source": "source",
    "Weights": "view",
    "load": "loader",
    "survey": "loader",
}

if TYPE_CHECKING:
    from inlaid.weights.loader import load, survey
    from inlaid.weights.share import Share
    from inlaid.weights.source import Source
    from inlaid.weights.view import Manifest, Weights
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
