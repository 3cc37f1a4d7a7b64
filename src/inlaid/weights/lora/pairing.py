"""Pairs the tensors that PEFT saved with the model's, and lists those that do not fit."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from inlaid.weights.coded import Array
from inlaid.weights.lora.config import LoraConfig
from inlaid.weights.source import Factors, Shape, Source
from inlaid.weights.tensors import FLOAT_TYPES

PREFIX = "base_model.model."
FACTOR = re.compile(
    rf"{re.escape(PREFIX)}(?P<module>.+)\.lora_(?:[AB]\.weight|(?P<table>embedding)_[AB])"
)
UNEXPECTED = "unexpected, or for a layer that takes no adapter"
MERGED_ONLY = "usable only if the adapter is merged (give it alone, without a name)"


class Base(NamedTuple):
    """The model's own tensors, by the names that its family builds with."""

    tensors: Mapping[str, Source] = {}
    ties: Mapping[str, str] = {}  # Tied tensors, each mapped to the other.


@dataclass
class Pairing:
    stored: Mapping[str, Shape]  # The adapter's tensors.
    read: Callable[[str, Shape, int, int], Iterator[Array]]  # A tensor's rows, in a given shape.
    config: LoraConfig
    wanted: Mapping[str, Shape]  # The model's tensors that the adapter may change.
    rename: Callable[[str], str | None]
    base: Base
    merges: bool
    # The outcome: two maps by the name of the model's tensor, and one by kind of fault.
    factors: dict[str, Factors] = field(default_factory=dict)
    replacements: dict[str, Source] = field(default_factory=dict)
    faults: dict[str, list[str]] = field(default_factory=dict)

    def pair_all(self) -> None:
        if not self.stored:
            self._fault("missing", "all")
        for name in self.stored:
            if factor := FACTOR.fullmatch(name):
                self._pair_factors(name, factor["module"], is_table=bool(factor["table"]))
            else:
                self._pair_whole(name)

    def _pair_factors(self, name: str, module: str, is_table: bool) -> None:
        target = self.rename(f"{module}.weight") or ""
        if target not in self.wanted or len(shape := self._shape_of(target)) < 2:
            self._refuse(name, target)
            return
        rank, scale = self.config.rank_and_scale(module)
        shapes = _factor_shapes(module, shape, rank, is_table)
        if self._fits(name, shapes[name]) and all(self._fits(*own) for own in shapes.items()):
            a, b = (self._source(n, (own[0], math.prod(own[1:]))) for n, own in shapes.items())
            a, b = (b.transposed(), a.transposed()) if is_table else (a, b)
            self.factors[target] = Factors(a, b * scale)

    def _pair_whole(self, name: str) -> None:
        """PEFT also saves `modules_to_save`, biases, and a head or embeddings that it adapts,
        whether they were changed or not."""
        path = name.removeprefix(PREFIX).replace(".base_layer.", ".")
        target = (name.startswith(PREFIX) and self.rename(path)) or ""
        if (original := self.base.tensors.get(target)) is None:
            self._fault(UNEXPECTED, name)
            return
        saved = self._source(name, original.shape)
        if not self._fits(name, original.shape) or _is_copy(saved, original):
            return
        if not (self.merges and target in self.wanted):
            self._refuse(f"{name} (it differs from the model's)", target)
            return
        self.replacements[target] = saved
        if target in self.base.ties and not self.config.unties(path):
            self.replacements.setdefault(self.base.ties[target], saved)

    def _shape_of(self, target: str) -> Shape:
        """The target's stored shape, since a head may be stored without its padding."""
        original = self.base.tensors.get(target)
        return original.shape if original else self.wanted.get(target, ())

    def _source(self, name: str, shape: Shape) -> Source:
        return Source(shape, partial(self.read, name, shape))

    def _fits(self, name: str, shape: Shape) -> bool:
        if name not in self.stored:
            self._fault("missing", name)
        elif self.stored[name] != shape:
            self._fault("misshapen", f"{name} is {list(self.stored[name])}, not {list(shape)}")
        return self.stored.get(name) == shape

    def _refuse(self, name: str, target: str) -> None:
        self._fault(MERGED_ONLY if self._shape_of(target) and not self.merges else UNEXPECTED, name)

    def _fault(self, kind: str, what: str) -> None:
        if what not in (listed := self.faults.setdefault(kind, [])):
            listed.append(what)


def _factor_shapes(module: str, shape: Shape, rank: int, is_table: bool) -> dict[str, Shape]:
    """The stored names and shapes of A and B, for a linear layer, a convolution or embeddings."""
    (rows, *inputs), at = shape, f"{PREFIX}{module}.lora"
    if is_table:
        return {f"{at}_embedding_A": (rank, rows), f"{at}_embedding_B": (*inputs, rank)}
    kernel = (1,) * (len(inputs) - 1)
    return {f"{at}_A.weight": (rank, *inputs), f"{at}_B.weight": (rows, rank, *kernel)}


def _is_copy(saved: Source, original: Source) -> bool:
    """Whether `saved` equals `original`, exactly or after a model was loaded in 16 bits."""

    def is_equal_in(dtype: str) -> bool:
        first = 0
        for block in original.arrays():
            rows = saved.rows(first, first + len(block)).whole()
            if not np.array_equal(block.astype(FLOAT_TYPES[dtype]).astype(np.float32), rows):
                return False
            first += len(block)
        return True

    return any(map(is_equal_in, ("F32", "BF16", "F16")))
