"""What the ops take and give: buffers, weights, caches, and the precisions that they come in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from inlaid.ops.paging import PAGE_TOKENS

Precision = Literal["int4", "int8", "int16", "bf16", "fp32"]
CachePrecision = Literal["int8", "int16", "bf16", "fp32"]
Activation = Literal["none", "silu", "gelu", "gelu_tanh", "quick_gelu"]

BYTES: dict[Precision, float] = {"int4": 4.5 / 8, "int8": 1, "int16": 2, "bf16": 2, "fp32": 4}


def unquantized(precision: Precision) -> Literal["bf16", "fp32"]:
    """The precision of what stays in floating point in a quantized model, such as embeddings."""
    return "fp32" if precision == "fp32" else "bf16"


class Buffer(Protocol):
    """Values in a back end's memory. A model can take views of them, and pass them to ops.

    There is no arithmetic here, and no way to read a value: a recorded step repeats only its ops,
    and would skip anything else. The methods mean what torch's do.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int | slice | tuple[int | slice | None, ...], /) -> Self: ...

    def view(self, *shape: int) -> Self: ...

    def split(self, sizes: int | list[int], /, dim: int = 0) -> tuple[Self, ...]: ...

    def chunk(self, count: int, /, dim: int = 0) -> tuple[Self, ...]: ...


B = TypeVar("B", bound=Buffer, default=Buffer)  # One back end's kind of buffer.


@dataclass(frozen=True, eq=False)
class Norm(Generic[B]):
    """RMSNorm, or LayerNorm if `centered`."""

    weight: B
    bias: B | None
    eps: float
    centered: bool


@dataclass(frozen=True, eq=False)
class Matrix:
    """A linear layer. If `gated`, it holds `outputs` gate rows and then as many up rows."""

    outputs: int
    inputs: int
    precision: Precision
    gated: bool = False
    # By adapter, two matrices whose product is added to this one. See `Ops.adapting`.
    updates: Mapping[str, tuple["Matrix", "Matrix"]] = field(default_factory=dict)
    packed: Any = None  # The weights, in the back end's own layout.


class ExactRows(NamedTuple, Generic[B]):
    """What a quantized head was rounded from: `scale` times `table`, `[tokens, width]` in bf16."""

    table: B
    scale: float


@dataclass(frozen=True, eq=False)
class Codes:
    """Rows of weights in 4 bits, as a checkpoint publishes them."""

    codes: NDArray[np.uint8]  # [rows, inputs], from 0 to 15.
    levels: NDArray[np.float32]  # [16]
    group_of: NDArray[np.int32]  # [inputs]
    scales: NDArray[np.float32]  # [rows, groups]
    zeros: NDArray[np.float32] | None = None  # [rows, groups], whole numbers.

    def __len__(self) -> int:
        return len(self.codes)

    def decoded(self) -> NDArray[np.float32]:
        values = np.take(self.levels, self.codes)  # `take` is much faster here than indexing.
        if self.zeros is not None:
            values -= np.take(self.zeros, self.group_of, 1)
        values *= np.take(self.scales, self.group_of, 1)
        return values


@dataclass(frozen=True, eq=False)
class Experts(Generic[B]):
    """Gated MLPs of one shape, and the rule that chooses among them.

    Scores are the softmax, or the sigmoids, of a row's logits. The `chosen` best by score plus
    `bias` are taken, and the last `shared` always. Their scores are made to sum to `scale`.
    """

    up: Sequence[Matrix]
    down: Sequence[Matrix]
    chosen: int
    activation: Activation = "silu"
    scores: Literal["softmax", "sigmoid"] = "softmax"
    bias: B | None = None
    shared: int = 0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= len(self.up) - self.shared:
            raise ValueError(
                f"{self.chosen} of {len(self.up) - self.shared} experts cannot be chosen"
            )


# In place of a slot to read: the row follows the one before it, or is its sequence's first token.
CONTINUED, FRESH = -1, -2


@dataclass(frozen=True, eq=False)
class DeltaRule(Generic[B]):
    """Linear attention by the gated delta rule. Neighbouring value heads share a key head."""

    key_heads: int
    key_size: int
    filters: B  # [taps, channels], oldest first, of a convolution over queries, keys and values.
    rates: B  # [value heads]: how fast each forgets.
    norm: Norm[B]  # Of each head's output.

    @property
    def value_heads(self) -> int:
        return len(self.rates)

    @property
    def value_size(self) -> int:
        return len(self.norm.weight)

    @property
    def channels(self) -> int:
        return self.filters.shape[1]

    @property
    def state_floats(self) -> int:
        """Each head's matrix, with rows padded to a multiple of 64, and the last inputs."""
        matrices = self.value_heads * self.key_size * (self.value_size + -self.value_size % 64)
        return matrices + (len(self.filters) - 1) * self.channels


class Heads(NamedTuple):
    """The key and value heads of one attention layer."""

    number: int
    size: int
    precision: CachePrecision

    @property
    def page_bytes(self) -> int:
        """In integers, each key and each value also has a scale in fp32."""
        each = int(BYTES[self.precision])
        scale = 4 * self.precision.startswith("int")
        return 2 * PAGE_TOKENS * self.number * (self.size * each + scale)


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values, in pages of `PAGE_TOKENS`."""

    heads: Heads
    packed: Any  # The pages, in the back end's own layout.


class Rotation(NamedTuple, Generic[B]):
    """Rotary tables, `[rows, head size / 2]` each. Channel i of a head turns with i + size / 2."""

    cos: B
    sin: B


class AttentionMetadata(Protocol):
    """Which rows of a batch belong to which sequence, and where each lies in the cache."""

    def assign(
        self, counts: Sequence[int], lengths: Sequence[int], pages: Sequence[Sequence[int]], /
    ) -> None:
        """Sequence i has `counts[i]` rows, the last of its `lengths[i]` tokens in `pages[i]`."""
