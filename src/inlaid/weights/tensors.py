"""Reads the tensors of a checkpoint a block at a time."""

from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from inlaid.errors import one_line
from inlaid.weights.checkpoint import Checkpoint

BLOCK_VALUES = 2 << 20
# Mapped pages count as the process's memory, so a file is mapped anew after this many values.
MAPPED_VALUES = 8 << 20


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path


class TensorFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.tensors: list[Stored] = []
        for path in checkpoint.weight_files():
            self._map(path)
            for name in self._handle.offset_keys():
                view = self._handle.get_slice(name)
                self.tensors.append(Stored(name, tuple(view.get_shape()), view.get_dtype(), path))

    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Tensor]:
        """Consecutive slices of `[first:end]`. They may be views of the file: copy to keep."""
        row_values = prod(tensor.shape[1:])
        rows = max(1, BLOCK_VALUES // row_values)
        for start in range(first, end, rows):
            if tensor.file != self._path or self._values_read > MAPPED_VALUES:
                self._map(tensor.file)
            block = self._handle.get_slice(tensor.name)[start : min(start + rows, end)]
            self._values_read += block.numel()
            yield block

    def _map(self, path: Path) -> None:
        try:
            self._handle: Any = safe_open(path, framework="pt")
        except (SafetensorError, OSError, RuntimeError) as error:
            raise self._checkpoint.unreadable(path.name, one_line(error)) from None
        self._path, self._values_read = path, 0
