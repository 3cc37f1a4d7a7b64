"""Checkpoints as published, and the one loader that reads them."""

from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.loader import Manifest, Weights, load, survey
from inlaid.weights.source import Source

__all__ = ["Checkpoint", "Manifest", "Source", "Weights", "load", "survey"]
