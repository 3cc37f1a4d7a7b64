"""A LoRA adapter as PEFT saves it: merged into the matrices as they are read, or kept apart."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from inlaid.errors import CheckpointError, one_line
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.hub import HubRepository
from inlaid.weights.source import Factors, Shape, Source, zeros

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Settings under which the adapted matrix is not simply W + scale * B A.
VARIANTS = (
    "alora_invocation_tokens",
    "fan_in_fan_out",
    "layer_replication",
    "use_dora",
    "use_qalora",
)
# These leave an adapter that fits only the base weights as they changed them.
REWRITING_STARTS = ("corda", "loftq", "olora", "pissa")

_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")


class _Update(NamedTuple):
    a: str  # The stored name of [rank, inputs].
    b: str  # And of [outputs, rank].
    scale: float
    rank: int
    shape: Shape


class Lora:
    """No file is fetched or read before `match`."""

    def __init__(self, name: str, require: Callable[[str], Path]) -> None:
        """`require` gives the path of one of the adapter's files."""
        self.name = name
        self.changes_encoders = False  # Known once it is loaded.
        self._require = require
        self._updates: dict[str, _Update] = {}  # By the name of the matrix.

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
        return sum(map(math.prod, self._shapes().values()))

    def match(
        self, wanted: Mapping[str, Shape], rename: Callable[[str], str | None]
    ) -> dict[str, list[str]]:
        """Pairs its tensors with the model's, and lists by kind of fault those that do not fit."""
        stored = self._shapes()
        modules = {match["module"] for name in stored if (match := _NAME.fullmatch(name))}
        expected: dict[str, Shape] = {}
        with self._reading(CONFIG) as path:
            config = _checked(json.loads(path.read_bytes()))
            for module in sorted(modules):
                target = rename(f"{module}.weight") or ""
                if len(wanted.get(target, ())) != 2:
                    continue
                outputs, inputs = wanted[target]
                rank, scale = _rank_and_scale(config, module)
                a, b = (f"base_model.model.{module}.lora_{side}.weight" for side in "AB")
                expected |= {a: (rank, inputs), b: (outputs, rank)}
                self._updates[target] = _Update(a, b, scale, rank, wanted[target])
        return {
            "missing": [name for name in expected if name not in stored] if stored else ["all"],
            "unexpected, or for a layer that takes no adapter": [
                name for name in stored if name not in expected
            ],
            "misshapen": [
                f"{name} is {list(shape)}, not {list(expected[name])}"
                for name, shape in stored.items()
                if shape != expected.get(name, shape)
            ],
        }

    def factors(self, name: str) -> Factors | None:
        if (update := self._updates.get(name)) is None:
            return None
        outputs, inputs = update.shape
        a = Source((update.rank, inputs), partial(self._read, update.a))
        b = Source((outputs, update.rank), partial(self._read, update.b))
        return Factors(a, b * update.scale)

    def merged(self, name: str, source: Source) -> Source:
        """In fp32, whatever the types in which the two are stored."""
        if (factors := self.factors(name)) is None:
            return source

        def read(first: int, end: int) -> Iterator[Tensor]:
            a, b = (next(factor.blocks()) for factor in factors)
            for block in source.read(first, end):
                yield block.float().addmm(b[first : first + len(block)], a)
                first += len(block)

        return Source(source.shape, read)

    def _shapes(self) -> dict[str, Shape]:
        with self._reading(TENSORS) as path, safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}

    def _read(self, name: str, first: int, end: int) -> Iterator[Tensor]:
        with self._reading(TENSORS) as path, safe_open(path, "pt") as file:
            values = file.get_tensor(name)[first:end].float()
            if not values.isfinite().all():  # Even times 0, it would reach others' requests.
                raise ValueError(f"{name} is not finite")
        yield values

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


def _checked(config: Any) -> Mapping[str, Any]:
    if not isinstance(config, dict):
        raise ValueError("it holds no JSON object")
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind!r}, and only LORA is supported")
    for setting in VARIANTS:
        if config.get(setting):
            raise ValueError(f"{setting} is not supported")
    if str(start := config.get("init_lora_weights")).lower().startswith(REWRITING_STARTS):
        raise ValueError(f"init_lora_weights is {start!r}; have PEFT convert it to a plain LoRA")
    return config


def _rank_and_scale(config: Mapping[str, Any], module: str) -> tuple[int, float]:
    def setting(name: str, exceptions: str) -> Any:
        for pattern, value in (config.get(exceptions) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return config.get(name)

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if not (
        type(rank) is int and rank > 0 and type(alpha) in (int, float) and math.isfinite(alpha)
    ):
        raise ValueError(f"r is {rank!r} and lora_alpha is {alpha!r}; both must be numbers")
    return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
