"""Checkpoints as published, and the one loader that reads them."""

from importlib import import_module
from typing import TYPE_CHECKING

from inlaid.weights.checkpoint import Checkpoint

__all__ = ["Checkpoint", "Manifest", "Source", "Weights", "load", "survey"]

# Imported at first use, so that a config and a tokenizer can be read without torch.
_LAZY = {
    "Manifest": "loader",
    "Source": "source",
    "Weights": "loader",
    "load": "loader",
    "survey": "loader",
}

if TYPE_CHECKING:
    from inlaid.weights.loader import Manifest, Weights, load, survey
    from inlaid.weights.source import Source
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
