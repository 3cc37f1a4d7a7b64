"""What the formats have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor

from inlaid.weights.coded import Coded
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import FLOAT_TYPES, Stored, TensorFiles, in_blocks

FLOATS = tuple(FLOAT_TYPES.values())
EXCLUSION_KEYS = (
    "exclude_modules",
    "ignore",
    "ignored_layers",
    "llm_int8_skip_modules",
    "modules_to_not_convert",
)


class Parts:
    """A checkpoint's stored tensors, from which a scheme takes those that it understands."""

    def __init__(self, files: TensorFiles) -> None:
        self.left = {tensor.name: tensor for tensor in files.tensors}
        self.read = files.read
        self._taken: list[Stored] = []

    def prefixes(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(self, name: str, dtypes: Collection[str], *shapes: Shape) -> Stored:
        """Any shape will do, unless some are given."""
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
        """If the block raises a `ValueError`, the tensors that it took are put back."""
        before = len(self._taken)
        try:
            yield
        except ValueError:
            self.left |= {tensor.name: tensor for tensor in self._taken[before:]}
            del self._taken[before:]
            raise


class Scheme(ABC):
    """A `ValueError` says what about its settings or tensors is not supported."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        listed = [str(entry) for key in EXCLUSION_KEYS for entry in settings.get(key) or ()]
        self._excluded = [re.compile(_pattern(entry)) for entry in listed]

    @abstractmethod
    def find(self, parts: Parts) -> list[str]:
        """The tensors that are stored in this format, by the names that they had before."""

    @abstractmethod
    def source(self, parts: Parts, name: str) -> Source:
        """Takes the parts of one of those tensors, and gives it in the shape that it had."""

    def assemble(self, parts: Parts) -> Iterator[tuple[str, Source]]:
        return ((name, self.source(parts, name)) for name in self.find(parts))

    def outline(self, shape: Shape) -> Coded | None:
        """How a tensor of that shape is usually coded, if in 4 bits."""
        return None

    def expected(self, name: str, shape: Shape) -> Coded | None:
        """How a tensor of the decoder will be coded, as far as the config tells."""
        return self.outline(shape) if self.covers(name) else None

    def covers(self, name: str) -> bool:
        """Whether a tensor is in a layer, and not among those that the config excludes."""
        module = name.removesuffix(".weight")
        return ".layers." in name and not any(pattern.match(module) for pattern in self._excluded)


def in_groups(levels: Tensor, inputs: int, size: int, has_zeros: bool = False) -> Coded:
    """Groups of `size` neighbouring inputs; all of them, if it is not positive."""
    size = size if size > 0 else inputs
    group_of = torch.arange(inputs, dtype=torch.int32) // size
    return Coded(levels, group_of, -(-inputs // size), has_zeros)


def source_of(shape: Shape, coded: Coded) -> Source:
    """It keeps its codes if they fit in 4 bits."""
    slab = prod(shape[1:-1])

    def read(first: int, end: int) -> Iterator[Tensor]:
        for rows in in_blocks(first, end, prod(shape[1:])):
            blocks = [block.decoded() for block in coded.read(rows.start * slab, rows.stop * slab)]
            yield torch.cat(blocks).view(-1, *shape[1:])

    return Source(shape, read, coded if len(coded.levels) == 16 else None)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The fields of each word along the last axis, the lowest first, as uint8."""
    octets = words.contiguous().view(torch.uint8)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (octets[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def _pattern(entry: str) -> str:
    if entry.startswith("re:"):
        return entry.removeprefix("re:")
    return r"(.*\.)?" + re.escape(entry).replace(r"\*", ".*") + r"(\.|$)"
