"""The view of a checkpoint that a family builds its model from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from inlaid.ops import BYTES, Buffer, CachePrecision, Matrix, Norm, Ops, Precision, unquantized
from inlaid.weights.adaptation import Adaptation
from inlaid.weights.coded import Array, Coded
from inlaid.weights.lora import Lora
from inlaid.weights.manifest import Manifest
from inlaid.weights.quantized import Scheme
from inlaid.weights.reader import Reader
from inlaid.weights.share import Cut, Share
from inlaid.weights.source import Shape, Source
from inlaid.weights.store import Store


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix, in the precision of one part of the model."""

    ops: Ops
    precisions: Mapping[str, Precision]
    manifest: Manifest
    reader: Reader | None = None  # None in a survey, and for another process's tensors.
    stored: Mapping[str, Shape] = field(default_factory=dict)  # Empty with only a config at hand.
    scheme: Scheme | None = None  # Tells a survey which tensors will stay in 4 bits.
    prefix: str = ""
    precision: Precision = "fp32"
    kv_precision: CachePrecision | None = None  # What the user has asked for, if anything.
    is_decoder: bool = False
    adaptation: Adaptation = field(default_factory=Adaptation)
    share: Share = field(default_factory=Share)
    cut: Cut | None = None
    store: Store = field(default_factory=Store)
    norm_offset: float = 0.0  # What RMSNorms add to their stored weights.

    # Narrower views.

    def at(self, path: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{path}.")

    def part(self, name: str) -> "Weights":
        """One of the family's `precisions`. Only the decoder is divided among processes."""
        part = replace(self, precision=self.precisions[name], is_decoder=name == "decoder")
        return part if part.is_decoder else replace(part, scheme=None).held(self.share.process == 0)

    def held(self, here: bool) -> "Weights":
        """Tensors that another process holds are checked, but neither read nor counted."""
        # The manifest's copy shares its tables of names, but has its own counts.
        return self if here else replace(self, reader=None, manifest=replace(self.manifest))

    def column_parallel(self) -> "Weights":
        """Each rank keeps its part of a matrix's outputs, which are heads or hidden units."""
        return replace(self, cut="outputs")

    def row_parallel(self) -> "Weights":
        """Each rank keeps its part of a matrix's inputs, which are heads or hidden units."""
        return replace(self, cut="inputs")

    def adapted(self, lora: Lora, tables: bool = False) -> "Weights":
        """Merges an adapter, which may target only tensors that are asked for through this view.

        `tables` lets it change embeddings too, which all of a model's decoders share.
        """
        self.manifest.adapted.setdefault(lora, {})
        adaptation = replace(self.adaptation, merged=lora, changes_tables=tables)
        return replace(self, adaptation=adaptation, scheme=None)

    def serving(self, adapters: Mapping[str, Lora]) -> "Weights":
        """Keeps the adapters' factors beside each matrix, for requests to choose by name."""
        self.manifest.adapted |= {lora: {} for lora in adapters.values()}
        self.manifest.served.update(adapters.values())
        return replace(self, adaptation=replace(self.adaptation, served=adapters))

    def merged_only(self) -> "Weights":
        """Without served adapters, for matrices that see only some of a step's rows."""
        return replace(self, adaptation=replace(self.adaptation, served={}))

    def unadapted(self) -> "Weights":
        return replace(self, adaptation=Adaptation())

    def with_norm_offset(self, offset: float) -> "Weights":
        return replace(self, norm_offset=offset)

    def exact(self) -> "Weights":
        return replace(self, precision="fp32")

    def unquantized(self) -> "Weights":
        """16 bits in place of fewer."""
        return replace(self, precision=self.ops.half) if BYTES[self.precision] < 2 else self

    def floating(self) -> "Weights":
        """bf16 in place of any integers. A quantized checkpoint's codes are multiplied in it."""
        return replace(self, precision=unquantized(self.precision))

    def sensitive(self) -> "Weights":
        """int8 in place of int4, for what 4 bits would harm most: attention, and the head."""
        return replace(self, precision="int8") if self.precision == "int4" else self

    @property
    def cache_precision(self) -> CachePrecision:
        """Of the keys and values that a decoder keeps."""
        plain = unquantized(self.precision)
        beside_weights = plain if plain == self.precision else self.ops.cache_precisions[0]
        return self.kv_precision or beside_weights

    # The checkpoint's layout.

    def has(self, name: str) -> bool:
        """Whether a tensor is stored. It is False with only a config at hand, so ask for a tensor
        that marks a layout other than the published one."""
        return self.prefix + name in self.stored

    def may_have(self, name: str) -> bool:
        """Like `has`, but True with only a config at hand: for a part that fine-tunes leave out."""
        return self.has(name) or not self.stored

    def size(self, name: str, axis: int) -> int:
        """The length of a stored tensor's axis, for a model that has no config to state it."""
        shape = self.stored[self.prefix + name]
        if axis >= len(shape):
            raise ValueError(f"{self.prefix}{name} is {list(shape)}, which has too few axes")
        return shape[axis]

    def each(self, path: str) -> list["Weights"]:
        """Views of `path.0`, `path.1` and so on: as many as are stored, and at least one."""
        start = f"{self.prefix}{path}."
        numbers = {
            name[len(start) :].split(".")[0] for name in self.stored if name.startswith(start)
        }
        return [self.at(f"{path}.{number}") for number in range(max(1, len(numbers)))]

    def tie(self, name: str, fallback: str) -> None:
        """Reads `fallback` if the checkpoint has no `name`."""
        self.manifest.fallbacks[self.prefix + name] = self.prefix + fallback

    # Tensors that are yet to be read.

    def source(self, name: str, *shape: int) -> Source:
        """A stored tensor, to rearrange and then pass to `pack`, `keep` or `keep_array`."""
        name = self.prefix + name
        if not all(type(size) is int and size > 0 for size in shape):
            raise ValueError(f"{name} would have the shape {list(shape)}")
        self.manifest.shapes[name] = shape
        if self.reader:
            source = self.reader.source(name, shape)
        else:
            coded = self.scheme.expected(name, shape) if self.scheme else None
            source = Source(shape, lambda first, end: iter(()), coded)
        return self.adaptation.of_tensor(name, source, self.manifest)

    def known_as(self, name: str, source: Source) -> Source:
        """Names some rows of a stored matrix, which adapters target as a layer of their own."""
        return self.adaptation.of_part(self.prefix + name, source, self.manifest)

    def padded(self, name: str, used: int, *shape: int) -> Source:
        """The first `used` rows of a tensor that may be stored without the rest."""
        self.manifest.unpadded[self.prefix + name] = (used, *shape[1:])
        return self.source(name, *shape).rows(0, used)

    def own_rows(self, source: Source) -> Source:
        """This rank's part of the rows."""
        return self.share.rows_of(source)

    # Loaded tensors. In a survey they are placeholders, which take no memory.

    def keep_array(self, source: Source, dtype: DTypeLike = np.float32) -> NDArray[np.float32]:
        """Reads a tensor into the host's memory."""
        values = prod(source.shape)
        self.manifest.count(values, values * np.dtype(dtype).itemsize)
        if self.reader:
            label = self._label(source.shape, np.dtype(dtype))
            return self.store.array(label, partial(source.whole, dtype))
        return np.broadcast_to(np.zeros((), dtype), source.shape)

    def keep(self, source: Source, dtype: DTypeLike = np.float32) -> Buffer:
        """Reads a tensor into the back end's memory. `dtype` is numpy's or torch's."""
        if type(dtype).__module__ == "torch":
            dtype = str(dtype).removeprefix("torch.")
        array = self.keep_array(source, dtype)
        return self.ops.upload(array) if self.reader else self.ops.placeholder(array.shape, dtype)

    def pack(self, *sources: Source, bias: Sequence[Source] = (), gated: bool = False) -> Matrix:
        """One linear layer from the rows of `sources`. Their further axes are its inputs."""
        if self.cut:
            sources, bias = self.share.part_of(self.cut, sources, bias, gated)
        rows, inputs = sum(source.shape[0] for source in sources), prod(sources[0].shape[1:])
        coded = _codes_of(sources)
        precision = unquantized(self.precision) if coded else self.precision
        shape = Matrix(rows // (1 + gated), inputs, precision, gated, self._updates(sources))
        row_bytes = coded[0].row_bytes if coded else inputs * BYTES[precision]
        self.manifest.count(rows * inputs, int(rows * row_bytes))
        biases = [self.keep_array(source) for source in bias]
        if not self.reader:
            return shape

        def pack() -> Matrix:
            joined = np.concatenate(biases) if biases else None
            if coded:
                parts = zip(coded, sources, strict=True)
                codes = (block for part, source in parts for block in part.read(0, source.shape[0]))
                return self.ops.pack_codes(shape, codes, joined)
            blocks = (block.reshape(-1, inputs) for source in sources for block in source.arrays())
            return self.ops.pack(shape, blocks, joined)

        return self.store.matrix(self._label(rows, inputs, precision), shape, pack)

    def tensor(self, name: str, *shape: int, dtype: DTypeLike = np.float32) -> Buffer:
        return self.keep(self.source(name, *shape), dtype)

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        """A tensor that the family computes with on the host. In a survey it is read-only zeros."""
        return self.keep_array(self.source(name, *shape))

    def number(self, name: str) -> float:
        """A stored tensor of one value. In a survey it is 1."""
        value = self.array(name, 1)
        return value.item() if self.reader else 1.0

    def scalar(self, name: str) -> float:
        """A stored tensor without axes. In a survey it is 0."""
        self.manifest.shapes[name := self.prefix + name] = ()
        return float(self.reader.mapped(name)) if self.reader else 0.0

    def mapped(self, name: str, *shape: int) -> Array:
        """A large table of which few rows are needed. It stays in its file, in its stored type."""
        self.manifest.shapes[name := self.prefix + name] = shape
        return self.reader.mapped(name) if self.reader else np.broadcast_to(np.float32(0), shape)

    def table(self, name: str, rows: int, width: int) -> Buffer:
        """An embedding table, which is kept once for all of a model's decoders."""
        tables = self.manifest.tables
        if (key := self.prefix + name) not in tables:
            own = self if self.adaptation.changes_tables else self.unadapted()
            dtype = np.float32 if self.precision == "fp32" else ml_dtypes.bfloat16
            tables[key] = own.tensor(f"{name}.weight", rows, width, dtype=dtype)
        return tables[key]

    def rms_norm(
        self, name: str, width: int, eps: float, order: NDArray[np.int64] | None = None
    ) -> Norm:
        """`order` is that of its channels, if they have been reordered."""
        source = self.source(f"{name}.weight", width)
        if self.norm_offset:
            source = source.mapped(lambda x: np.add(x, self.norm_offset, dtype=np.float32))
        source = source if order is None else source.reordered(order)
        return Norm(self.keep(source), None, eps, centered=False)

    def unweighted_norm(self, width: int, eps: float) -> Norm:
        return Norm(self.ops.upload(np.ones(width, np.float32)), None, eps, centered=False)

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

    def _label(self, *form: object) -> str:
        """Names what is being loaded by its place, its form and the last tensor asked for."""
        return " ".join(map(str, (self.prefix, *form, next(reversed(self.manifest.shapes), ""))))

    def _updates(self, sources: Sequence[Source]) -> dict[str, tuple[Matrix, Matrix]]:
        """By served adapter, the two matrices whose product it adds to that of `sources`."""
        updates = {}
        for name, a, b in self.adaptation.of_matrix(sources, self.manifest):
            if self.reader:
                plain = replace(self.unquantized().unadapted(), cut=None)
                updates[name] = plain.pack(*a), plain.pack(*b)
                self.adaptation.served[name].changes_encoders |= not self.is_decoder
        return updates


def _codes_of(sources: Sequence[Source]) -> list[Coded]:
    """The sources' codes if they make one matrix that can stay in 4 bits, and otherwise none."""
    coded = [source.coded for source in sources if source.coded and len(source.shape) == 2]
    return coded if len(coded) == len(sources) and all(map(coded[0].joins, coded)) else []
