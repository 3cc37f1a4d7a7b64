"""Reads the tensors of a checkpoint a block at a time."""

import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inlaid.errors import one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Coded

BLOCK_VALUES = 2 << 20
# Mapped pages count as the process's memory, so a file is mapped anew after this many values.
MAPPED_VALUES = 8 << 20
FLOAT_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.half: "F16",
    torch.bfloat16: "BF16",
}


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path = Path()


class Tensors(ABC):
    tensors: list[Stored]

    @abstractmethod
    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Tensor]:
        """Consecutive slices of `[first:end]`. They may be views of the file: copy to keep."""

    def coded(self, tensor: Stored) -> Coded | None:
        return None

    def is_filler(self, tensor: Stored) -> bool:
        """Whether a model that has no place for it loses nothing."""
        return False


class TensorFiles(Tensors):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.tensors = []
        for path in checkpoint.weight_files():
            self._map(path)
            for name in self._handle.offset_keys():
                view = self._handle.get_slice(name)
                self.tensors.append(Stored(name, tuple(view.get_shape()), view.get_dtype(), path))

    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Tensor]:
        return (self.read(tensor, rows) for rows in in_blocks(first, end, prod(tensor.shape[1:])))

    def read(self, tensor: Stored, *index: slice) -> Tensor:
        if tensor.file != self._path or self._values_read > MAPPED_VALUES:
            self._map(tensor.file)
        handle, name = self._handle, tensor.name
        block: Tensor = handle.get_slice(name)[index] if index else handle.get_tensor(name)
        self._values_read += block.numel()
        return block

    def _map(self, path: Path) -> None:
        try:
            self._handle: Any = safe_open(path, framework="pt")
        except (SafetensorError, OSError, RuntimeError) as error:
            raise self._checkpoint.unreadable(path.name, one_line(error)) from None
        self._path, self._values_read = path, 0


class StateDict(Tensors):
    """The tensors of a `.pt` file: those under `key`, if it has that key."""

    def __init__(self, checkpoint: Checkpoint, name: str, key: str | None = None) -> None:
        path = checkpoint.require(name)
        try:
            saved = read_pickled(path)
        except ValueError as error:
            raise checkpoint.unreadable(name, str(error)) from None
        self._values = saved.get(key, saved)
        if not isinstance(self._values, Mapping):
            raise checkpoint.unreadable(name, f"its {key!r} is no dictionary of tensors")
        self.tensors = [
            Stored(str(entry), tuple(x.shape), FLOAT_TYPES.get(x.dtype, str(x.dtype)), path)
            for entry, x in self._values.items()
            if isinstance(x, Tensor)
        ]

    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Tensor]:
        yield self._values[tensor.name].detach()[first:end]


def in_blocks(first: int, end: int, row_values: int) -> Iterator[slice]:
    rows = max(1, BLOCK_VALUES // row_values)
    return (slice(start, min(start + rows, end)) for start in range(first, end, rows))


def read_pickled(path: Path) -> Mapping[Any, Any]:
    """A dictionary that `torch.save` wrote on any device. No code in the file is run."""
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise ValueError(error.strerror or one_line(error)) from None
    except Exception as error:  # A damaged pickle can raise anything.
        refused = isinstance(error, pickle.UnpicklingError)
        if refused and (found := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise ValueError(f"it holds a {found[1]}, and only plain data is loaded") from None
        raise ValueError("it is damaged, or was not written by torch.save") from None
    if not isinstance(saved, Mapping):
        raise ValueError("it holds no dictionary")
    return saved
