"""The ops that every model is written in. A back end owns the layout of weights and caches.

Activations are float32 `[rows, width]` tensors. A row's result never depends on the other rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Precision = Literal["int4", "int8", "bf16", "fp32"]
Activation = Literal["none", "silu", "gelu", "gelu_tanh", "quick_gelu"]

BYTES: dict[Precision, float] = {"int4": 4.5 / 8, "int8": 1, "bf16": 2, "fp32": 4}
PAGE_TOKENS = 32


def unquantized(precision: Precision) -> Precision:
    """The precision of what stays in floating point within a part: attention, embeddings."""
    return "fp32" if precision == "fp32" else "bf16"


def float_type(precision: Precision) -> torch.dtype:
    return torch.float32 if precision == "fp32" else torch.bfloat16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True, eq=False)
class Norm:
    """RMSNorm, or LayerNorm if `centered`."""

    weight: Tensor
    bias: Tensor | None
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
    packed: Any = None  # The back end's own.


@dataclass(frozen=True, eq=False)
class Codes:
    """Rows of weights in 4 bits, as a checkpoint publishes them."""

    codes: Tensor  # uint8 [rows, inputs], from 0 to 15.
    levels: Tensor  # float32 [16]
    group_of: Tensor  # int32 [inputs]
    scales: Tensor  # float32 [rows, groups]
    zeros: Tensor | None = None  # [rows, groups], whole numbers.

    def __len__(self) -> int:
        return len(self.codes)

    def decoded(self) -> Tensor:
        levels = self.levels[self.codes.int()]
        if self.zeros is not None:
            levels -= self.zeros[:, self.group_of]
        return levels * self.scales[:, self.group_of]


@dataclass(frozen=True, eq=False)
class Experts:
    """Gated MLPs of one shape, and the rule that chooses among them.

    Scores are the softmax, or the sigmoids, of a row's logits. The `chosen` best by score plus
    `bias` are taken, and the last `shared` always. Their scores are made to sum to `scale`.
    """

    up: Sequence[Matrix]
    down: Sequence[Matrix]
    chosen: int
    activation: Activation = "silu"
    scores: Literal["softmax", "sigmoid"] = "softmax"
    bias: Tensor | None = None
    shared: int = 0
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.chosen <= len(self.up) - self.shared:
            raise ValueError(
                f"{self.chosen} of {len(self.up) - self.shared} experts cannot be chosen"
            )


class Heads(NamedTuple):
    """The key and value heads of one attention layer."""

    number: int
    size: int
    precision: Precision

    @property
    def page_bytes(self) -> int:
        return int(2 * PAGE_TOKENS * self.number * self.size * BYTES[self.precision])


@dataclass(frozen=True, eq=False)
class Cache:
    """One layer's keys and values, in pages of `PAGE_TOKENS`."""

    heads: Heads
    packed: Any  # The back end's own.


class Rotation(NamedTuple):
    """`[rows, head size / 2]` each. Channel i of a head turns with channel i + size / 2."""

    cos: Tensor
    sin: Tensor


class AttentionMetadata(Protocol):
    """Which rows of a batch belong to which sequence, and where each lies in the cache."""

    def assign(
        self, counts: Sequence[int], lengths: Sequence[int], pages: Sequence[Sequence[int]], /
    ) -> None:
        """Sequence i has `counts[i]` rows, the last of its `lengths[i]` tokens in `pages[i]`."""


class Ops(ABC):
    name: str
    device: torch.device
    fast_precisions: tuple[Precision, ...]  # Those that `auto` may pick; the first is the fallback.
    _adapters: Mapping[str, Tensor | None] = {}

    @abstractmethod
    def pack(self, shape: Matrix, blocks: Iterable[Tensor], bias: Tensor | None = None) -> Matrix:
        """Fill `shape` with weights, which arrive as consecutive blocks of rows."""

    @abstractmethod
    def pack_codes(
        self, shape: Matrix, blocks: Iterable[Codes], bias: Tensor | None = None
    ) -> Matrix:
        """Likewise, but they stay in 4 bits until they are multiplied, in bf16 or fp32.

        All blocks have the same levels and groups.
        """

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation = "none",
        residual: Tensor | None = None,
        addend: Tensor | None = None,
        factor: Tensor | None = None,
    ) -> Tensor:
        """`residual + factor * activation(matrix @ norm(x) + addend)`.

        A gated matrix gives `activation(gate) * up`; its addend holds gates, then ups. `factor`
        is `[rows, 1]`.
        """

    def mlp(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        *,
        activation: Activation,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        hidden = self.linear(x, up, norm=norm, activation=activation)
        return self.linear(hidden, down, residual=residual)

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Experts,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual` plus the weighted outputs for `norm(x)` of the experts that `logits` pick."""

    def new_state(self, pages: int, taps: int, width: int) -> Tensor:
        """For `convolve`. Each page keeps the last `taps - 1` inputs that were written in it, so a
        sequence can go on from its own end, or from the end of any full page."""
        return torch.empty(pages * (taps - 1), width, dtype=torch.float32, device=self.device)

    @abstractmethod
    def convolve(
        self,
        x: Tensor,
        weights: Tensor,
        state: Tensor,
        layout: AttentionMetadata,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual + x` plus, for each channel, `weights` (`[taps, width]`, oldest first) times
        the sequence's last inputs."""

    @abstractmethod
    def new_cache(self, heads: Heads, pages: int) -> Cache: ...

    @abstractmethod
    def new_metadata(self) -> AttentionMetadata: ...

    @abstractmethod
    def write_cache(
        self,
        q: Tensor | None,
        k: Tensor,
        v: Tensor,
        cache: Cache,
        layout: AttentionMetadata,
        *,
        rotation: Rotation | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> None:
        """Normalise and rotate each head of `q` (in place) and of `k`, and store `k` and `v`."""

    def compact(self, cache: Cache, layout: AttentionMetadata) -> Cache:
        """A bf16 cache that is complete, perhaps rounded to int8 for attention that is not causal.

        `layout` has one row for each sequence.
        """
        return cache

    @abstractmethod
    def attend(
        self,
        q: Tensor,
        cache: Cache,
        layout: AttentionMetadata,
        *,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        bias: Tensor | None = None,
        gain: Tensor | None = None,
    ) -> Tensor:
        """Attention of each row to its sequence's cached tokens.

        Without `causal`, rows see all of them and need not be among them: cross-attention.
        `window` counts the keys that a row sees, its own included. `bias` is
        `[rows, heads * extent]`: what a head adds to the scores of keys 0 to extent - 1 back.
        `gain`, `[rows, 1]` and positive, multiplies scores and bias.
        """

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A faster way to call `step` again and again, after changing its inputs in place.

        `step` may only call ops and take views. Its result is valid until the next call.
        """
        return step

    def on_host(self, call: Callable[[], None]) -> None:
        """Makes `call` one of the ops of a step, so that a recording repeats it."""
        call()

    @contextmanager
    def adapting(self, adapters: Mapping[str, Tensor | None]) -> Iterator[None]:
        """Meanwhile, `linear` and `mlp` add these adapters' updates, each times its factor."""
        outer, self._adapters = self._adapters, adapters
        try:
            yield
        finally:
            self._adapters = outer

    def adapting_rows(self, pick: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """Within `adapting`, for products over only the rows that `pick` takes from a batch."""
        factors = self._adapters.items()
        return self.adapting({name: x if x is None else pick(x) for name, x in factors})

    @property
    def is_adapting(self) -> bool:
        return bool(self._adapters)

    def _updated(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, addend: Tensor | None
    ) -> Tensor | None:
        for name, factor in self._adapters.items():
            if name in matrix.updates:
                a, b = matrix.updates[name]
                addend = self.linear(
                    self.linear(x, a, norm=norm, factor=factor), b, residual=addend
                )
        return addend
