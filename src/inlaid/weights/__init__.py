"""Checkpoints as published, and the one loader that reads them."""

from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.loader import load, survey
from inlaid.weights.manifest import Manifest
from inlaid.weights.share import Share
from inlaid.weights.source import Source
from inlaid.weights.view import Weights

__all__ = ["Checkpoint", "Manifest", "Share", "Source", "Weights", "load", "survey"]
