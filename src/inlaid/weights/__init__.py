"""Checkpoints as published, and the one loader that reads them."""

from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.loader import Manifest, Weights, load, survey

__all__ = ["Checkpoint", "Manifest", "Weights", "load", "survey"]
