"""A LoRA adapter as PEFT saves it: merged into the matrices as they are read, or kept apart."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.hub import HubRepository
from inlaid.weights.lora_config import LoraConfig
from inlaid.weights.lora_pairing import FACTOR, Base, Pairing
from inlaid.weights.source import Factors, Shape, Source, zeros
from inlaid.weights.tensors import in_blocks

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"


class Lora:
    """No file is fetched or read before `match`."""

    def __init__(self, name: str, require: Callable[[str], Path]) -> None:
        """`require` gives the path of one of the adapter's files."""
        self.name = name
        self.changes_encoders = False  # Known once it is loaded.
        self._require = require
        # By the name of the model's tensor.
        self._factors: dict[str, Factors] = {}
        self._replacements: dict[str, Source] = {}

    @classmethod
    def open(cls, adapter: str | os.PathLike[str]) -> "Lora":
        """From a folder, or by its id on the Hub."""
        name = os.fspath(adapter)
        folder = Path(name).expanduser()
        hub = None if name and os.path.isdir(folder) else HubRepository(name, CONFIG)  # noqa: PTH112

        def require(file: str) -> Path:
            path = hub.fetch(file) if hub else folder / file
            if not (path and path.is_file()):
                raise CheckpointError(f"adapter {name!r} has no {file}; give one that PEFT saved")
            return path

        return cls(name, require)

    @classmethod
    def inside(cls, checkpoint: Checkpoint, folder: str) -> "Lora":
        return cls(
            f"{checkpoint.name}/{folder}", lambda file: checkpoint.require(f"{folder}/{file}")
        )

    def stamp(self) -> str:
        """Changes whenever its files may have."""
        paths = [self._require(file).resolve() for file in (CONFIG, TENSORS)]
        return repr([(str(path), path.stat().st_mtime_ns) for path in paths])

    def count_values(self) -> int:
        """Of its factors, which are all that is kept beside a model."""
        shapes = self._shapes()
        return sum(math.prod(shapes[name]) for name in shapes if FACTOR.fullmatch(name))

    def match(
        self,
        wanted: Mapping[str, Shape],
        rename: Callable[[str], str | None],
        base: Base | None = None,
        merges: bool = True,
    ) -> dict[str, list[str]]:
        """Pairs its tensors with the model's, and lists by kind of fault those that do not fit."""
        stored = self._shapes()
        with self._reading(CONFIG) as path:
            config = LoraConfig(json.loads(path.read_bytes()))
            pairing = Pairing(stored, self._read, config, wanted, rename, base or Base(), merges)
            pairing.pair_all()
        self._factors, self._replacements = pairing.factors, pairing.replacements
        return pairing.faults

    def factors(self, name: str) -> Factors | None:
        return self._factors.get(name)

    def merged(self, name: str, source: Source) -> Source:
        """In fp32, whatever the types in which the two are stored."""
        source = self._replacements.get(name, source)
        if (factors := self.factors(name)) is None:
            return source

        def read(first: int, end: int) -> Iterator[Tensor]:
            a, b = (torch.cat(list(factor.blocks())) for factor in factors)
            for block in source.read(first, end):
                rows = b[first : first + len(block)]
                yield block.float().flatten(1).addmm(rows, a).view(block.shape)
                first += len(block)

        return Source(source.shape, read)

    def _shapes(self) -> dict[str, Shape]:
        with self._reading(TENSORS) as path, safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}

    def _read(self, name: str, shape: Shape, first: int, end: int) -> Iterator[Tensor]:
        for rows in in_blocks(first, end, math.prod(shape[1:])):
            with self._reading(TENSORS) as path, safe_open(path, "pt") as file:
                values = file.get_slice(name)[rows].float()
                if not values.isfinite().all():  # Even times 0, it would reach others' requests.
                    raise ValueError(f"{name} is not finite")
            yield values.view(-1, *shape[1:])

    @contextmanager
    def _reading(self, file: str) -> Iterator[Path]:
        path = self._require(file)
        try:
            yield path
        except (OSError, SafetensorError, AttributeError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(
                f"adapter {self.name!r}: cannot use {file} ({one_line(error)})"
            ) from None


def fused_factors(
    adapter: str, sources: Sequence[Source]
) -> tuple[list[Source], list[Source]] | None:
    """The rows of `a` and of `b` for a matrix that is made of several. Each part's `b` is zero
    against the other parts' rows of `a`."""
    updates = [source.updates.get(adapter) for source in sources]
    if not (firsts := [update.a for update in updates if update]):
        return None
    seconds, before, rank = [], 0, sum(a.shape[0] for a in firsts)
    for source, update in zip(sources, updates, strict=True):
        if update is None:
            seconds.append(zeros(source.shape[0], rank))
            continue
        after = rank - before - update.a.shape[0]
        seconds.append(update.b.changed(partial(F.pad, pad=(before, after)), source.shape[0], rank))
        before = rank - after
    return firsts, seconds
