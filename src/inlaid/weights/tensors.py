"""Reads the tensors of safetensors files as numpy arrays, a block of rows at a time."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Array, Coded
from inlaid.weights.mapping import map_array

BLOCK_VALUES = 2 << 20
# By the names in a safetensors header.
FLOAT_TYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TYPES = FLOAT_TYPES | {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}


class Stored(NamedTuple):
    """What a file's header says of one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    file: Path = Path()
    offset: int = 0  # In bytes, from the start of the file.

    def read(self, rows: slice = slice(None), *index: slice) -> Array:
        """Maps those rows of the file. Their pages stay resident only while the array lives."""
        if self.dtype not in TYPES:
            raise ValueError(f"{self.name} has the unsupported type {self.dtype}")
        dtype, shape, offset = np.dtype(TYPES[self.dtype]), self.shape, self.offset
        if shape:
            first, end, _ = rows.indices(shape[0])
            shape = end - first, *shape[1:]
            offset += first * prod(shape[1:]) * dtype.itemsize
        if not (count := prod(shape)):
            return np.empty(shape, dtype)
        mapped = np.memmap(str(self.file), dtype, "c", offset, count)  # numpy resolves a `Path`.
        # The format does not promise alignment, so a tensor that lacks it is copied.
        values = np.require(mapped, requirements=["ALIGNED", "ENSUREARRAY"]).reshape(shape)
        return values[:, *index] if index else values


class Tensors(ABC):
    """The tensors of a checkpoint, whatever format holds them."""

    tensors: list[Stored]

    @abstractmethod
    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Array]:
        """Consecutive slices of `[first:end]`. They may be views of the file: copy to keep."""

    def coded(self, tensor: Stored) -> Coded | None:
        """The tensor's codes, if it is stored in 4 bits."""
        return None

    def mapped(self, tensor: Stored) -> Array:
        """All of a tensor that is stored as floats. Its pages are read only as they are used."""
        raise CheckpointError(f"{tensor.name} is read from its file, so it cannot be quantized")

    def is_filler(self, tensor: Stored) -> bool:
        """Whether the tensor has no effect, so that a model without a place for it may skip it."""
        return False


class TensorFiles(Tensors):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.tensors = []
        for path in checkpoint.weight_files():
            with self._explaining(path):
                self.tensors += read_header(path)

    def blocks(self, tensor: Stored, first: int, end: int) -> Iterator[Array]:
        return (self.read(tensor, rows) for rows in in_blocks(first, end, prod(tensor.shape[1:])))

    def mapped(self, tensor: Stored) -> Array:
        with self._explaining(tensor.file):
            return map_array(tensor.file, tensor.offset, tensor.shape, FLOAT_TYPES[tensor.dtype])

    def read(self, tensor: Stored, *index: slice) -> Array:
        with self._explaining(tensor.file):
            return tensor.read(*index)

    @contextmanager
    def _explaining(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise self._checkpoint.unreadable(path.name, one_line(error)) from None


def read_header(path: Path) -> list[Stored]:
    """The tensors of a safetensors file, in the order of their data.

    The library validates the file. Its numpy reader copies every slice and has no FP8, and it does
    not tell offsets, so those come from the header.
    """
    import safetensors  # The smallest install for an NPU board does without it.

    try:
        with safetensors.safe_open(path, "numpy") as validated, path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            entries, start = {name: header[name] for name in validated.offset_keys()}, file.tell()
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None
    return [
        Stored(name, tuple(entry["shape"]), entry["dtype"], path, start + entry["data_offsets"][0])
        for name, entry in entries.items()
    ]


def in_blocks(first: int, end: int, row_values: int) -> Iterator[slice]:
    """Cuts a range of rows into blocks of about `BLOCK_VALUES` values."""
    rows = max(1, BLOCK_VALUES // row_values)
    return (slice(start, min(start + rows, end)) for start in range(first, end, rows))
