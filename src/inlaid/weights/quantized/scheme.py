"""The interface of a quantized format, and the code that the formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any

import numpy as np

from inlaid.weights.coded import Array, Coded
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import FLOAT_TYPES, Stored, TensorFiles, in_blocks

FLOATS = tuple(FLOAT_TYPES)
EXCLUSION_KEYS = (
    "exclude_modules",
    "ignore",
    "ignored_layers",
    "llm_int8_skip_modules",
    "modules_to_not_convert",
)


class Parts:
    """A checkpoint's stored tensors, from which a scheme claims those that it understands."""

    def __init__(self, files: TensorFiles) -> None:
        self.left = {tensor.name: tensor for tensor in files.tensors}
        self.read = files.read
        self._taken: list[Stored] = []

    def prefixes(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[str], *shapes: Shape) -> Stored:
        """Claims a tensor, which must have one of `dtypes`, and one of `shapes` if given."""
        if (tensor := self.left.pop(name, None)) is None:
            raise ValueError(f"{name} is missing")
        self._taken.append(tensor)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shapes and tensor.shape not in shapes:
            raise ValueError(f"{name} is {list(tensor.shape)}, not {list(shapes[0])}")
        return tensor

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises a `ValueError`, the tensors that it claimed are put back."""
        before = len(self._taken)
        try:
            yield
        except ValueError:
            self.left |= {tensor.name: tensor for tensor in self._taken[before:]}
            del self._taken[before:]
            raise


class Scheme(ABC):
    """A quantized format. It raises `ValueError` for settings or tensors that it cannot read."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        listed = [str(entry) for key in EXCLUSION_KEYS for entry in settings.get(key) or ()]
        self._excluded = [re.compile(_pattern(entry)) for entry in listed]

    @abstractmethod
    def find(self, parts: Parts) -> list[str]:
        """The tensors that are stored in this format, by their names from before quantization."""

    @abstractmethod
    def source(self, parts: Parts, name: str) -> Source:
        """Claims the stored parts of the tensor `name`, and gives it in its original shape."""

    def assemble(self, parts: Parts) -> Iterator[tuple[str, Source]]:
        return ((name, self.source(parts, name)) for name in self.find(parts))

    def outline(self, shape: Shape) -> Coded | None:
        """The usual coding of a tensor of that shape, or None if it is not in 4 bits."""
        return None

    def expected(self, name: str, shape: Shape) -> Coded | None:
        """How a tensor of the decoder will be coded, as far as the config tells."""
        return self.outline(shape) if self.covers(name) else None

    def covers(self, name: str) -> bool:
        """Whether a tensor is in a layer, and not among those that the config excludes."""
        module = name.removesuffix(".weight")
        return ".layers." in name and not any(pattern.match(module) for pattern in self._excluded)


def in_groups(levels: Array, inputs: int, size: int, has_zeros: bool = False) -> Coded:
    """A coding in groups of `size` neighbouring inputs, or one group if `size` is below 1."""
    size = size if size > 0 else inputs
    group_of = np.arange(inputs, dtype=np.int32) // size
    return Coded(levels, group_of, -(-inputs // size), has_zeros)


def source_of(shape: Shape, coded: Coded) -> Source:
    """The dequantized tensor, which also offers its codes if they fit in 4 bits."""
    slab = prod(shape[1:-1])

    def read(first: int, end: int) -> Iterator[Array]:
        for rows in in_blocks(first, end, prod(shape[1:])):
            blocks = [block.decoded() for block in coded.read(rows.start * slab, rows.stop * slab)]
            yield (np.vstack(blocks) if len(blocks) > 1 else blocks[0]).reshape(-1, *shape[1:])

    return Source(shape, read, coded if len(coded.levels) == 16 else None)


def unpacked(words: Array, bits: int) -> Array:
    """The fields of each word along the last axis, the lowest first, as uint8."""
    fields, width = np.ascontiguousarray(words).view(np.uint8), 8
    while width > bits:  # Each pass moves the upper half of every field to a byte of its own.
        width //= 2
        pairs = fields.astype(np.uint16)
        pairs |= pairs << 8 - width
        pairs &= 0x0101 * ((1 << width) - 1)
        fields = pairs.view(np.uint8)
    return fields


def widened(octets: Array) -> Array:
    """FP8 or int8 values in fp32. A lookup is three times as fast as ml_dtypes' cast of FP8."""
    if octets.dtype == np.int8:
        return octets.astype(np.float32)
    table = np.arange(256, dtype=np.uint8).view(octets.dtype).astype(np.float32)
    return table.take(octets.view(np.uint8))


def _pattern(entry: str) -> str:
    if entry.startswith("re:"):
        return entry.removeprefix("re:")
    return r"(.*\.)?" + re.escape(entry).replace(r"\*", ".*") + r"(\.|$)"
