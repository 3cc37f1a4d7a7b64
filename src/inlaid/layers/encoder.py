"""The stack of pre-norm encoder blocks that all towers share, for pictures and sound alike."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

from inlaid.ops import (
    Activation,
    AttentionMetadata,
    Buffer,
    Heads,
    Matrix,
    Norm,
    Ops,
    Rotation,
    pages_for,
    unquantized,
)
from inlaid.weights import Weights
from inlaid.weights.source import zeros

# An encoder at work. It yields wherever other requests may run, and returns its rows.
Encoding = Generator[None, None, Buffer]

MIN_SLICE_ROWS, SLICE_ROWS = 192, 1536
SLICE_SCORES = 4 << 20  # Queries times keys.


@dataclass(frozen=True)
class EncoderConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    eps: float
    activation: Activation
    fused_qkv: bool = False  # Stored as one `self_attn.qkv`, in thirds.
    key_bias: bool = True
    scale: float | None = None  # Of the scores. By default, 1 / sqrt(head size).

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} does not divide into {self.heads} heads")


def projections(weights: Weights, names: str, width: int, key_bias: bool) -> Matrix:
    """Fuses some of `q_proj`, `k_proj` and `v_proj`: those whose letters are in `names`."""
    biases = [
        weights.source(f"{name}_proj.bias", width) if key_bias or name != "k" else zeros(width)
        for name in names
    ]
    matrices = (weights.source(f"{name}_proj.weight", width, width) for name in names)
    return weights.pack(*matrices, bias=biases)


class AttentionBlock(Protocol):
    """All of a block but the attention itself, which the stack does."""

    @property
    def q_norm(self) -> Norm | None: ...

    @property
    def k_norm(self) -> Norm | None: ...

    def before_attention(self, ops: Ops, x: Buffer) -> tuple[Buffer, ...]:
        """Queries, keys and values."""

    def after_attention(
        self, ops: Ops, x: Buffer, mixed: Buffer, activation: Activation
    ) -> Buffer: ...


class EncoderBlock:
    q_norm = k_norm = None

    def __init__(self, weights: Weights, config: EncoderConfig) -> None:
        width, hidden = config.width, config.mlp_width
        self.attention_norm = weights.layer_norm("layer_norm1", width, config.eps)
        if config.fused_qkv:
            self.qkv = weights.linear({"self_attn.qkv": 3 * width}, width, bias=True)
        else:
            self.qkv = projections(weights.at("self_attn"), "qkv", width, config.key_bias)
        self.out = weights.linear({"self_attn.out_proj": width}, width, bias=True)
        self.mlp_norm = weights.layer_norm("layer_norm2", width, config.eps)
        self.up = weights.linear({"mlp.fc1": hidden}, width, bias=True)
        self.down = weights.linear({"mlp.fc2": width}, hidden, bias=True)

    def before_attention(self, ops: Ops, x: Buffer) -> tuple[Buffer, ...]:
        return ops.linear(x, self.qkv, norm=self.attention_norm).chunk(3, dim=1)

    def after_attention(self, ops: Ops, x: Buffer, mixed: Buffer, activation: Activation) -> Buffer:
        x = ops.linear(mixed, self.out, residual=x)
        return ops.mlp(x, self.up, self.down, norm=self.mlp_norm, activation=activation, residual=x)


class EncoderStack:
    def __init__(
        self,
        weights: Weights,
        config: EncoderConfig,
        block: Callable[[Weights, EncoderConfig], AttentionBlock] = EncoderBlock,
    ) -> None:
        self.ops = weights.ops
        self.config = config
        precision = "int16" if weights.precision == "int16" else unquantized(weights.precision)
        self.heads = Heads(config.heads, config.width // config.heads, precision)
        self.compacts = weights.precision != precision
        self.blocks = [block(weights.at(str(i)), config) for i in range(config.layers)]

    def working_bytes(self, rows: int) -> int:
        width, hidden = self.config.width, self.config.mlp_width
        activations = 8 * rows * width + 2 * min(rows, SLICE_ROWS) * hidden
        return 4 * activations + (1 + self.compacts) * pages_for(rows) * self.heads.page_bytes

    def __call__(
        self,
        x: Buffer,
        lengths: Sequence[int],
        rotation: Rotation | None = None,
        after_block: Callable[[int, Sequence[Buffer]], None] | None = None,
    ) -> Encoding:
        """`x` holds sequences of `lengths` end to end; each attends to all of itself.

        `after_block` is shown each block's number and output, as slices of rows.
        """
        ops, activation = self.ops, self.config.activation
        scale = self.config.scale or self.heads.size**-0.5
        pages = [list(range(a, b)) for a, b in pairwise([0, *accumulate(map(pages_for, lengths))])]
        cache, whole = ops.new_cache(self.heads, sum(map(len, pages))), ops.new_metadata()
        whole.assign([1] * len(lengths), lengths, pages)
        slices = list(_slices(ops, lengths, pages))
        parts = [x[piece.rows] for piece in slices]
        for number, block in enumerate(self.blocks):
            queries = []
            for x, (rows, writing, _) in zip(parts, slices, strict=True):
                q, k, v = block.before_attention(ops, x)
                turn = rotation and Rotation(rotation.cos[rows], rotation.sin[rows])
                ops.write_cache(
                    q, k, v, cache, writing, rotation=turn, q_norm=block.q_norm, k_norm=block.k_norm
                )
                queries.append(q)
                yield
            keys = ops.compact(cache, whole) if self.compacts else cache
            for index, (q, piece) in enumerate(zip(queries, slices, strict=True)):
                mixed = ops.attend(q, keys, piece.reading, scale=scale, causal=False)
                parts[index] = block.after_attention(ops, parts[index], mixed, activation)
                yield
            del keys
            if after_block:
                after_block(number, parts)
        return parts[0] if len(parts) == 1 else ops.concatenate(parts)


class Slice(NamedTuple):
    rows: slice
    writing: AttentionMetadata
    reading: AttentionMetadata


def _slices(ops: Ops, lengths: Sequence[int], pages: Sequence[list[int]]) -> Iterator[Slice]:
    """Cuts the rows into slices with pauses between: one layer can take seconds in all."""
    size = max(MIN_SLICE_ROWS, min(SLICE_ROWS, SLICE_SCORES // max(lengths)))
    starts = [0, *accumulate(lengths)]
    for first in range(0, starts[-1], size):
        end = min(first + size, starts[-1])
        own = range(bisect_right(starts, first) - 1, bisect_left(starts, end))
        written = [min(end, starts[i + 1]) - starts[i] for i in own]
        counts = [n - max(0, first - starts[i]) for i, n in zip(own, written, strict=True)]
        writing, reading = ops.new_metadata(), ops.new_metadata()
        writing.assign(counts, written, pages[own.start : own.stop])
        reading.assign(counts, lengths[own.start : own.stop], pages[own.start : own.stop])
        yield Slice(slice(first, end), writing, reading)
