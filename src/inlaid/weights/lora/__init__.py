"""A LoRA adapter as PEFT saves it: merged into the matrices as they are read, or kept apart."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Array
from inlaid.weights.hub import HubRepository
from inlaid.weights.lora.config import LoraConfig
from inlaid.weights.lora.pairing import FACTOR, Base, Pairing
from inlaid.weights.source import Factors, Shape, Source, zeros
from inlaid.weights.stamps import FileLog
from inlaid.weights.tensors import Stored, in_blocks, read_header

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"


class Lora:
    """An adapter's tensors are fetched on first use, and `match` pairs them with the model's."""

    def __init__(
        self, name: str, require: Callable[[str], Path], log: FileLog | None = None
    ) -> None:
        """`require` gives the path of one of the adapter's files, and notes it in `log`, unless
        they are part of a checkpoint, which has its own."""
        self.name, self.log = name, log
        self.changes_encoders = False  # Known once the model is loaded.
        self._require = require
        # By the name of the model's tensor.
        self._factors: dict[str, Factors] = {}
        self._replacements: dict[str, Source] = {}

    @classmethod
    def open(cls, adapter: str | os.PathLike[str]) -> "Lora":
        """Opens a folder, or a repository on the Hub."""
        name = os.fspath(adapter)
        folder = Path(name).expanduser()
        hub = None if name and os.path.isdir(folder) else HubRepository(name, CONFIG)  # noqa: PTH112
        log = FileLog(hub.folder if hub else folder)

        def require(file: str) -> Path:
            path = hub.fetch(file) if hub else folder / file
            log.note(file)
            if not (path and path.is_file()):
                raise CheckpointError(f"adapter {name!r} has no {file}; give one that PEFT saved")
            return path

        return cls(name, require, log)

    @classmethod
    def inside(cls, checkpoint: Checkpoint, folder: str) -> "Lora":
        return cls(
            f"{checkpoint.name}/{folder}", lambda file: checkpoint.require(f"{folder}/{file}")
        )

    def stamp(self) -> str:
        """A fingerprint that changes whenever the adapter's files may have."""
        paths = [self._require(file).resolve() for file in (CONFIG, TENSORS)]
        return repr([(str(path), path.stat().st_mtime_ns) for path in paths])

    def count_values(self) -> int:
        """The number of values in the factors, which are all that a served adapter keeps."""
        return sum(math.prod(x.shape) for x in self._stored.values() if FACTOR.fullmatch(x.name))

    def match(
        self,
        wanted: Mapping[str, Shape],
        rename: Callable[[str], str | None],
        base: Base | None = None,
        merges: bool = True,
    ) -> dict[str, list[str]]:
        """Pairs its tensors with the model's, and lists by kind of fault those that do not fit."""
        stored = {name: tensor.shape for name, tensor in self._stored.items()}
        with self._reading(CONFIG) as path:
            config = LoraConfig(json.loads(path.read_bytes()))
            pairing = Pairing(stored, self._read, config, wanted, rename, base or Base(), merges)
            pairing.pair_all()
        self._factors, self._replacements = pairing.factors, pairing.replacements
        return pairing.faults

    def factors(self, name: str) -> Factors | None:
        return self._factors.get(name)

    def merged(self, name: str, source: Source) -> Source:
        """The model's tensor `name` with the update added, in fp32 whatever is stored."""
        source = self._replacements.get(name, source)
        if (factors := self.factors(name)) is None:
            return source

        def read(first: int, end: int) -> Iterator[Array]:
            a, b = (factor.whole() for factor in factors)
            for block in source.read(first, end):
                update = (b[first : first + len(block)] @ a).reshape(block.shape)
                yield np.add(update, block, out=update, dtype=np.float32)
                first += len(block)

        return Source(source.shape, read)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        with self._reading(TENSORS) as path:
            return {tensor.name: tensor for tensor in read_header(path)}

    def _read(self, name: str, shape: Shape, first: int, end: int) -> Iterator[Array]:
        for rows in in_blocks(first, end, math.prod(shape[1:])):
            with self._reading(TENSORS):
                values = self._stored[name].read(rows).astype(np.float32)
                # A NaN would reach requests for other adapters, whose rows multiply it by 0.
                if not np.isfinite(values).all():
                    raise ValueError(f"{name} is not finite")
            yield values.reshape(-1, *shape[1:])

    @contextmanager
    def _reading(self, file: str) -> Iterator[Path]:
        path = self._require(file)
        try:
            yield path
        except (OSError, AttributeError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(
                f"adapter {self.name!r}: cannot use {file} ({one_line(error)})"
            ) from None


def fused_factors(
    adapter: str, sources: Sequence[Source]
) -> tuple[list[Source], list[Source]] | None:
    """One adapter's factors for a matrix that fuses `sources`: their `a` stacked, and their `b`
    in a block diagonal. None if the adapter changes none of them."""
    updates = [source.updates.get(adapter) for source in sources]
    if not (firsts := [update.a for update in updates if update]):
        return None
    seconds, before, rank = [], 0, sum(a.shape[0] for a in firsts)
    for source, update in zip(sources, updates, strict=True):
        if update is None:
            seconds.append(zeros(source.shape[0], rank))
            continue
        after = rank - before - update.a.shape[0]
        pad = partial(np.pad, pad_width=[(0, 0), (before, after)])
        seconds.append(update.b.mapped(pad, source.shape[0], rank))
        before = rank - after
    return firsts, seconds
