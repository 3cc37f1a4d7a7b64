"""The view of a checkpoint that a model is built from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

import torch
from torch import Tensor

from inlaid.ops import BYTES, Matrix, Norm, Ops, Precision, float_type, unquantized
from inlaid.weights.coded import Coded
from inlaid.weights.lora import Lora, fused_factors
from inlaid.weights.quantized import Scheme
from inlaid.weights.share import Share
from inlaid.weights.source import Factors, Shape, Source


@dataclass
class Manifest:
    """What a model asks of its checkpoint, and the memory that it takes once loaded."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    fallbacks: dict[str, str] = field(default_factory=dict)  # Tied tensors, stored only once.
    unpadded: dict[str, Shape] = field(default_factory=dict)  # Shapes that will do as well.
    adapted: dict[Lora, dict[str, Shape]] = field(default_factory=dict)  # What each may change.
    tables: dict[str, Tensor] = field(default_factory=dict)  # Kept once, however often asked for.
    nbytes: int = 0
    values: int = 0
    served: set[Lora] = field(default_factory=set)  # Those of `adapted` that are not merged.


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
    is_decoder: bool = False
    lora: Lora | None = None  # To merge.
    beside: Mapping[str, Lora] = field(default_factory=dict)  # Adapters to keep apart, by name.
    share: Share = field(default_factory=Share)
    cut: Literal["outputs", "inputs"] | None = None  # What the ranks divide of each matrix.
    adapts_tables: bool = False

    def at(self, path: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{path}.")

    def part(self, name: str) -> "Weights":
        part = replace(self, precision=self.precisions[name], is_decoder=name == "decoder")
        return part if part.is_decoder else replace(part, scheme=None).held(self.share.process == 0)

    def held(self, here: bool) -> "Weights":
        """Tensors that another process holds are checked, but neither read nor counted."""
        return self if here else replace(self, read=None, manifest=replace(self.manifest))

    def column_parallel(self) -> "Weights":
        """For matrices whose outputs are heads or hidden units."""
        return replace(self, cut="outputs")

    def row_parallel(self) -> "Weights":
        """For matrices whose inputs are."""
        return replace(self, cut="inputs")

    def adapted(self, lora: Lora, tables: bool = False) -> "Weights":
        """With the adapter merged in. All of it must be for tensors asked for through these.

        `tables` lets it change embeddings too, which all of a model's decoders share.
        """
        self.manifest.adapted.setdefault(lora, {})
        return replace(self, lora=lora, scheme=None, adapts_tables=tables)

    def serving(self, adapters: Mapping[str, Lora]) -> "Weights":
        """Likewise, but each matrix keeps their updates beside it."""
        self.manifest.adapted |= {lora: {} for lora in adapters.values()}
        self.manifest.served.update(adapters.values())
        return replace(self, beside=adapters)

    def merged_only(self) -> "Weights":
        """For matrices that see only some of a step's rows."""
        return replace(self, beside={})

    def unadapted(self) -> "Weights":
        return replace(self, lora=None, beside={})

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
        if self.lora:
            self.manifest.adapted[self.lora][name] = shape
            return self.lora.merged(name, source)
        if self.beside and len(shape) > 1:
            return replace(source, name=name, updates=self._factors(name))
        return source

    def known_as(self, name: str, source: Source) -> Source:
        """Part of a stored matrix that is a layer of its own to adapters. It is for `pack`."""
        name = self.prefix + name
        for lora in [self.lora] if self.lora else self.beside.values():
            self.manifest.adapted[lora][name] = source.shape
        if self.lora:
            return self.lora.merged(name, source)
        return replace(source, updates={**source.updates, **self._factors(name)})

    def padded(self, name: str, used: int, *shape: int) -> Source:
        """The first `used` rows of a tensor that may be stored without the rest."""
        self.manifest.unpadded[self.prefix + name] = (used, *shape[1:])
        return self.source(name, *shape).rows(0, used)

    def keep(self, source: Source, dtype: torch.dtype = torch.float32) -> Tensor:
        self.manifest.nbytes += prod(source.shape) * dtype.itemsize
        self.manifest.values += prod(source.shape)
        tensor = torch.empty(
            source.shape, dtype=dtype, device=self.ops.device if self.read else "meta"
        )
        row = 0
        for block in source.blocks() if self.read else ():
            tensor[row : row + len(block)] = block
            row += len(block)
        return tensor

    def own_rows(self, source: Source) -> Source:
        return source.rows(*self.share.of(source.shape[0]))

    def pack(self, *sources: Source, bias: Sequence[Source] = (), gated: bool = False) -> Matrix:
        """One linear layer from the rows of `sources`. Their further axes are its inputs."""
        if self.cut and self.share.ranks > 1:
            sources, bias = self._own_part(sources, bias, gated)
        rows, inputs = sum(source.shape[0] for source in sources), prod(sources[0].shape[1:])
        coded = _codes_of(sources)
        precision = unquantized(self.precision) if coded else self.precision
        shape = Matrix(rows // (1 + gated), inputs, precision, gated, self._updates(sources))
        row_bytes = coded[0].row_bytes if coded else inputs * BYTES[precision]
        self.manifest.nbytes += int(rows * row_bytes)
        self.manifest.values += rows * inputs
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
        """Kept once, for all of a model's decoders."""
        tables, dtype = self.manifest.tables, float_type(self.precision)
        if (key := self.prefix + name) not in tables:
            own = self if self.adapts_tables else self.unadapted()
            tables[key] = own.tensor(f"{name}.weight", rows, width, dtype=dtype)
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

    def _own_part(
        self, sources: Sequence[Source], bias: Sequence[Source], gated: bool
    ) -> tuple[tuple[Source, ...], Sequence[Source]]:
        if self.cut == "inputs":  # The ranks' products are summed, so one alone adds the bias.
            columns = self.share.of(sources[0].shape[1])
            return tuple(x.columns(*columns) for x in sources), () if self.share.rank else bias

        def own_rows(parts: Sequence[Source]) -> tuple[Source, ...]:
            apart = parts[0].halves() if gated and len(parts) == 1 else parts
            return tuple(map(self.own_rows, apart))

        return own_rows(sources), own_rows(bias)

    def _factors(self, name: str) -> dict[str, Factors]:
        return {key: x for key, lora in self.beside.items() if (x := lora.factors(name))}

    def _updates(self, sources: Sequence[Source]) -> dict[str, tuple[Matrix, Matrix]]:
        """For each adapter that is served beside the model, the matrices that it adds."""
        updates, plain = {}, replace(self.unquantized(), beside={}, cut=None)
        for name, lora in self.beside.items():
            offered = {x.name: self.manifest.shapes[x.name] for x in sources if x.name}
            self.manifest.adapted[lora].update(offered)
            if self.read and (factors := fused_factors(name, sources)):
                updates[name] = plain.pack(*factors[0]), plain.pack(*factors[1])
                lora.changes_encoders |= not self.is_decoder
        return updates


def _codes_of(sources: Sequence[Source]) -> list[Coded]:
    """None at all, unless they make one matrix that can stay in 4 bits."""
    coded = [source.coded for source in sources if source.coded and len(source.shape) == 2]
    return coded if len(coded) == len(sources) and all(map(coded[0].joins, coded)) else []
