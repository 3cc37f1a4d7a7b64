"""Checkpoints that were published quantized."""

from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.quantized.scheme import Scheme
from inlaid.weights.tensors import TensorFiles

__all__ = ["Scheme", "tensor_files"]


def tensor_files(checkpoint: Checkpoint) -> TensorFiles:
    return TensorFiles(checkpoint)
