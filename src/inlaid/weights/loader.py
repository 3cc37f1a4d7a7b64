"""The strict streaming loader.

A model is built twice by the same code, which asks `Weights` for what it needs. The survey hands
out empty stand-ins and notes names, shapes and sizes, from the config alone. Only when the
checkpoint is known to hold exactly those tensors does the second build read them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import TypeVar

import torch
from torch import Tensor

from inlaid import progress
from inlaid.errors import CheckpointError
from inlaid.ops import BYTES, Codes, Matrix, Norm, Ops, Precision, float_type, unquantized
from inlaid.weights.checkpoint import Checkpoint
from inlaid.weights.coded import Coded
from inlaid.weights.lora import Lora
from inlaid.weights.quantized import Scheme, tensor_files
from inlaid.weights.source import Shape, Source
from inlaid.weights.tensors import FLOAT_TYPES, Stored, Tensors

T = TypeVar("T")
Block = TypeVar("Block", Tensor, Codes)


@dataclass
class Manifest:
    """What a model asks of its checkpoint, and the memory that it takes once loaded."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)  # Tied tensors, stored only once.
    unpadded: dict[str, Shape] = field(default_factory=dict)  # Shapes that will do as well.
    adapted: dict[Lora, dict[str, Shape]] = field(default_factory=dict)  # Read anew for each.
    tables: dict[str, Tensor] = field(default_factory=dict)  # Kept once, however often asked for.
    nbytes: int = 0

    @property
    def values(self) -> int:
        """How many are read."""
        adapted = [entry for shapes in self.adapted.values() for entry in shapes.items()]
        others = self.shapes.items() - adapted
        return sum(prod(shape) for _, shape in [*adapted, *others])


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, in the precision of one part of the model."""

    ops: Ops
    precisions: Mapping[str, Precision]
    manifest: Manifest
    read: Callable[[str, int, int], Iterator[Tensor]] | None = None  # None during the survey.
    stored: Mapping[str, Shape] = field(default_factory=dict)  # Empty with only a config at hand.
    coded: Callable[[str, Shape], Coded | None] = lambda name, shape: None  # If stored in 4 bits.
    scheme: Scheme | None = None  # Foretells that from a config, where it is safe to count on.
    prefix: str = ""
    precision: Precision = "fp32"
    lora: Lora | None = None

    def at(self, path: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{path}.")

    def part(self, name: str) -> "Weights":
        scheme = self.scheme if name == "decoder" else None
        return replace(self, precision=self.precisions[name], scheme=scheme)

    def adapted(self, lora: Lora) -> "Weights":
        """With the adapter merged in. All of it must be for matrices asked for through these."""
        return replace(self, lora=lora, scheme=None)

    def exact(self) -> "Weights":
        return replace(self, precision="fp32")

    def unquantized(self) -> "Weights":
        return replace(self, precision=unquantized(self.precision))

    def sensitive(self) -> "Weights":
        """For what 4 bits would harm most: attention, and the head."""
        return replace(self, precision="int8") if self.precision == "int4" else self

    def has(self, name: str) -> bool:
        """For telling another layout from the published one, which a bare config stands for."""
        return self.prefix + name in self.stored

    def size(self, name: str, axis: int) -> int:
        """An axis of a stored tensor, for a model that has no config to tell it."""
        shape = self.stored[self.prefix + name]
        if axis >= len(shape):
            raise ValueError(f"{self.prefix}{name} is {list(shape)}, which has too few axes")
        return shape[axis]

    def each(self, path: str) -> list["Weights"]:
        """The stored `path.0`, `path.1` and so on, for such a model. There is at least one."""
        start = f"{self.prefix}{path}."
        numbers = {
            name[len(start) :].split(".")[0] for name in self.stored if name.startswith(start)
        }
        return [self.at(f"{path}.{number}") for number in range(max(1, len(numbers)))]

    def tie(self, name: str, fallback: str) -> None:
        """Read `fallback` if the checkpoint has no `name`."""
        self.manifest.fallbacks[self.prefix + name] = self.prefix + fallback

    def source(self, name: str, *shape: int) -> Source:
        """A stored tensor, not yet read: for `keep` or `pack`, after any rearranging."""
        name, read = self.prefix + name, self.read
        if not all(type(size) is int and size > 0 for size in shape):
            raise ValueError(f"{name} would have the shape {list(shape)}")
        self.manifest.shapes[name] = shape
        coded = (self.scheme.expected if self.scheme else self.coded)(name, shape)
        source = Source(shape, lambda a, b: read(name, a, b) if read else iter(()), coded)
        if not self.lora:
            return source
        self.manifest.adapted.setdefault(self.lora, {})[name] = shape
        return self.lora.merged(name, source)

    def padded(self, name: str, used: int, *shape: int) -> Source:
        """The first `used` rows of a tensor that may be stored without the rest."""
        self.manifest.unpadded[self.prefix + name] = (used, *shape[1:])
        return self.source(name, *shape).rows(0, used)

    def keep(self, source: Source, dtype: torch.dtype = torch.float32) -> Tensor:
        self.manifest.nbytes += prod(source.shape) * dtype.itemsize
        tensor = torch.empty(
            source.shape, dtype=dtype, device=self.ops.device if self.read else "meta"
        )
        row = 0
        for block in source.blocks() if self.read else ():
            tensor[row : row + len(block)] = block
            row += len(block)
        return tensor

    def pack(self, *sources: Source, bias: Sequence[Source] = (), gated: bool = False) -> Matrix:
        """One linear layer from the rows of `sources`. Their further axes are its inputs."""
        rows, inputs = sum(source.shape[0] for source in sources), prod(sources[0].shape[1:])
        coded = _codes_of(sources)
        precision = unquantized(self.precision) if coded else self.precision
        shape = Matrix(rows // (1 + gated), inputs, precision, gated)
        row_bytes = coded[0].row_bytes if coded else inputs * BYTES[precision]
        self.manifest.nbytes += int(rows * row_bytes)
        biases = [self.keep(source) for source in bias]
        if not self.read:
            return shape
        joined = torch.cat(biases) if biases else None
        if coded:
            parts = zip(coded, sources, strict=True)
            codes = (block for part, source in parts for block in part.read(0, source.shape[0]))
            return self.ops.pack_codes(shape, codes, joined)
        blocks = (block.flatten(1) for source in sources for block in source.blocks())
        return self.ops.pack(shape, blocks, joined)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.keep(self.source(name, *shape), dtype)

    def number(self, name: str) -> float:
        """A stored tensor of one value. It is 1 during the survey."""
        value = self.tensor(name, 1)
        return float(value) if self.read else 1.0

    def table(self, name: str, rows: int, width: int) -> Tensor:
        """Adapted decoders share it, so no adapter may change it."""
        tables, dtype = self.manifest.tables, float_type(self.precision)
        if (key := self.prefix + name) not in tables:
            tables[key] = replace(self, lora=None).tensor(
                f"{name}.weight", rows, width, dtype=dtype
            )
        return tables[key]

    def rms_norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), None, eps, centered=False)

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        weight, bias = (self.tensor(f"{name}.{kind}", width) for kind in ("weight", "bias"))
        return Norm(weight, bias, eps, centered=True)

    def linear(
        self,
        outputs: Mapping[str, int],
        *inputs: int,
        bias: bool = False,
        gated: bool = False,
        scale: float = 1.0,
    ) -> Matrix:
        """The named layers, with that many outputs each, fused into one and times `scale`."""
        weights = [self.source(f"{name}.weight", n, *inputs) * scale for name, n in outputs.items()]
        biases = [self.source(f"{name}.bias", n) * scale for name, n in outputs.items() if bias]
        return self.pack(*weights, bias=biases, gated=gated)


def survey(
    build: Callable[[Weights], T],
    ops: Ops,
    precisions: Mapping[str, Precision],
    scheme: Scheme | None = None,
) -> tuple[T, Manifest]:
    """A model without weights, and what it will ask for."""
    manifest = Manifest()
    return build(Weights(ops, precisions, manifest, scheme=scheme)), manifest


def load(
    build: Callable[[Weights], T],
    ops: Ops,
    precisions: Mapping[str, Precision],
    checkpoint: Checkpoint,
    rename: Callable[[str], str | None],
    files: Tensors | None = None,
) -> T:
    """`rename` takes a stored name to the one that `build` uses, or to None to skip the tensor."""
    files, manifest = files or tensor_files(checkpoint), Manifest()
    renamed = [(name, tensor) for tensor in files.tensors if (name := rename(tensor.name))]
    shapes = {name: tensor.shape for name, tensor in renamed}
    build(Weights(ops, precisions, manifest, stored=shapes))
    renamed = [(n, x) for n, x in renamed if n in manifest.shapes or not files.is_filler(x)]
    stored = _match(checkpoint, manifest, renamed)
    for lora, wanted in manifest.adapted.items():
        _refuse(f"adapter {lora.name!r} do not fit the model", lora.match(wanted, rename))
    report = progress.listener.get()
    done, total = 0, manifest.values

    def reported(blocks: Iterator[Block]) -> Iterator[Block]:
        nonlocal done
        for block in blocks:
            yield block
            done += (block.codes if isinstance(block, Codes) else block).numel()
            report("Loading", min(done, total), total)

    def read(name: str, first: int, end: int) -> Iterator[Tensor]:
        return reported(files.blocks(stored[name], first, end))

    def coded(name: str, _: Shape) -> Coded | None:
        if (found := files.coded(stored[name])) is None:
            return None
        return replace(found, read=lambda first, end: reported(found.read(first, end)))

    return build(Weights(ops, precisions, Manifest(), read, shapes, coded))


def _codes_of(sources: Sequence[Source]) -> list[Coded]:
    """None at all, unless they make one matrix that can stay in 4 bits."""
    coded = [source.coded for source in sources if source.coded and len(source.shape) == 2]
    return coded if len(coded) == len(sources) and all(map(coded[0].joins, coded)) else []


def _match(
    checkpoint: Checkpoint, manifest: Manifest, renamed: list[tuple[str, Stored]]
) -> dict[str, Stored]:
    stored = dict(renamed)
    for name, fallback in manifest.fallbacks.items():
        if name not in stored and fallback in stored:
            stored[name] = stored[fallback]

    wanted = manifest.shapes
    faults = {
        "missing": [name for name in wanted if name not in stored],
        "unexpected": [tensor.name for name, tensor in stored.items() if name not in wanted],
        "stored twice": [name for name, n in Counter(name for name, _ in renamed).items() if n > 1],
        "misshapen": [
            f"{tensor.name} is {list(tensor.shape)}, not {list(wanted[name])}"
            for name, tensor in stored.items()
            if name in wanted and tensor.shape not in (wanted[name], manifest.unpadded.get(name))
        ],
        "not floating point": [
            f"{tensor.name} is {tensor.dtype}"
            for tensor in stored.values()
            if tensor.dtype not in FLOAT_TYPES.values()
        ],
    }
    _refuse(f"model {checkpoint.name!r} do not fit its config", faults)
    return stored


def _refuse(misfit: str, faults: Mapping[str, list[str]]) -> None:
    if summaries := [f"{kind}: {_first_few(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(f"the tensors of {misfit}; {'; '.join(summaries)}")


def _first_few(names: list[str], few: int = 3) -> str:
    return ", ".join(names[:few]) + (f" and {len(names) - few} more" if len(names) > few else "")
