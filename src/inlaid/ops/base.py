"""The ops that every model is written in. A back end owns the layout of weights and caches.

Activations are float32 `[rows, width]` buffers. A row's result never depends on the other rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal

from numpy.typing import DTypeLike, NDArray

from inlaid.ops.sampling import Draw, Logits, Sampled, sample_row
from inlaid.ops.types import (
    Activation,
    AttentionMetadata,
    B,
    Cache,
    CachePrecision,
    Codes,
    DeltaRule,
    ExactRows,
    Experts,
    Heads,
    Matrix,
    Norm,
    Precision,
    Rotation,
)

if TYPE_CHECKING:
    import torch


class Ops(ABC, Generic[B]):
    name: str
    device: Any  # A torch device, on the back ends whose buffers are tensors.
    fast_precisions: tuple[Precision, ...]  # Those that `auto` may pick; the first is the fallback.
    # Those that a cache can have. `auto` takes the first beside quantized weights.
    cache_precisions: tuple[CachePrecision, ...] = ("bf16", "fp32")
    half: Literal["int16", "bf16"] = "bf16"  # The faster of the two, for what needs 16 bits.
    rescores = False  # Whether `logits` makes use of a head's exact rows.
    _adapters: Mapping[str, B | None] = {}

    @abstractmethod
    def with_tensors(self) -> "Ops[torch.Tensor]":
        """This back end with torch tensors as its buffers, for code that computes with torch."""

    def enter_thread(self) -> None:
        """Prepares the calling thread to run ops."""

    @property
    def kernels_file(self) -> Path | None:
        """The binary that lays out packed weights, on a back end that can `export` them."""
        return None

    def free_memory(self) -> int | None:
        """In bytes, for a device that has memory of its own."""
        return None

    # Values on their way in and out.

    @abstractmethod
    def upload(self, values: NDArray[Any] | B) -> B:
        """A buffer of float32, bf16 or int64 values. It may share the array's memory."""

    @abstractmethod
    def download(self, x: B) -> NDArray[Any]:
        """The values of a buffer, whose memory they may share. A recorded step cannot do this."""

    @abstractmethod
    def placeholder(self, shape: Sequence[int], dtype: DTypeLike) -> B:
        """A buffer without memory, for a model that is built only to be measured."""

    @abstractmethod
    def pack(
        self, shape: Matrix, blocks: Iterable[NDArray[Any]], bias: NDArray[Any] | None = None
    ) -> Matrix:
        """Fill `shape` with weights, which arrive as consecutive blocks of rows."""

    @abstractmethod
    def pack_codes(
        self, shape: Matrix, blocks: Iterable[Codes], bias: NDArray[Any] | None = None
    ) -> Matrix:
        """Fill `shape` with weights that stay in 4 bits until they are multiplied in bf16 or fp32.

        All blocks have the same levels and groups.
        """

    def export(self, matrix: Matrix) -> Sequence[NDArray[Any]]:
        """All that packing has made of a matrix, for `restore` on the same kernels."""
        raise NotImplementedError

    def restore(self, shape: Matrix, arrays: Sequence[NDArray[Any]]) -> Matrix:
        """Fill `shape` with exported arrays, which are used where they lie."""
        raise NotImplementedError

    def first_outputs(self, matrix: Matrix, count: int) -> Matrix:
        """A view of a matrix that is not gated, without its later outputs and its adapters."""
        raise NotImplementedError

    # Layout and elementwise ops, for what lies between the products.

    @abstractmethod
    def empty(self, *shape: int) -> B:
        """A float32 buffer whose values are yet to be written."""

    @abstractmethod
    def zeros(self, *shape: int) -> B: ...

    @abstractmethod
    def clone(self, x: B) -> B:
        """A copy that may be kept for long, since it holds none of the back end's working space."""

    @abstractmethod
    def copy(self, target: B, source: B) -> None: ...

    @abstractmethod
    def gather(self, x: B, rows: B) -> B:
        """The rows of `x` whose numbers `rows` lists, in float32."""

    @abstractmethod
    def scatter(self, target: B, rows: B, source: B) -> None:
        """Writes `source` to the rows of `target` whose numbers `rows` lists."""

    @abstractmethod
    def concatenate(self, parts: Sequence[B], dim: int = 0) -> B: ...

    @abstractmethod
    def add(self, x: B, y: B) -> B:
        """`y` has the shape of `x`, or is a single row."""

    @abstractmethod
    def scale(self, x: B, factor: float) -> B: ...

    @abstractmethod
    def activate(self, x: B, activation: Activation) -> B: ...

    def multiply(self, x: B, y: B) -> B:
        raise NotImplementedError

    def gate(self, x: B, y: B, residual: B | None = None) -> B:
        """`residual + x * sigmoid(y)`. `y` has the shape of `x`, or is a single column."""
        raise NotImplementedError

    def clamp(self, x: B, low: float, high: float) -> B:
        raise NotImplementedError

    def soft_cap(self, x: B, cap: float) -> B:
        """`cap * tanh(x / cap)`"""
        raise NotImplementedError

    # Layers.

    @abstractmethod
    def norm(self, x: B, norm: Norm[B]) -> B: ...

    def add_norm(self, x: B, norm: Norm[B], residual: B, scale: float = 1.0) -> B:
        """`scale * (residual + norm(x))`"""
        return self.scale(self.add(self.norm(x, norm), residual), scale)

    @abstractmethod
    def linear(
        self,
        x: B,
        matrix: Matrix,
        *,
        norm: Norm[B] | None = None,
        activation: Activation = "none",
        residual: B | None = None,
        addend: B | None = None,
        factor: B | None = None,
    ) -> B:
        """`residual + factor * activation(matrix @ norm(x) + addend)`.

        A gated matrix gives `activation(gate) * up`; its addend holds gates, then ups. `factor`
        is `[rows, 1]`.
        """

    def logits(self, x: B, head: Matrix, norm: Norm[B], exact: ExactRows[B] | None = None) -> B:
        """`head @ norm(x)`. A back end that `rescores` then computes each row's likeliest tokens
        again, from `exact`."""
        return self.linear(x, head, norm=norm)

    def mlp(
        self,
        x: B,
        up: Matrix,
        down: Matrix,
        *,
        activation: Activation,
        norm: Norm[B] | None = None,
        residual: B | None = None,
    ) -> B:
        hidden = self.linear(x, up, norm=norm, activation=activation)
        return self.linear(hidden, down, residual=residual)

    @abstractmethod
    def experts(
        self,
        x: B,
        logits: B,
        experts: Experts[B],
        *,
        norm: Norm[B] | None = None,
        residual: B | None = None,
    ) -> B:
        """`residual` plus the weighted outputs for `norm(x)` of the experts that `logits` pick."""

    def new_state(self, pages: int, taps: int, width: int) -> B:
        """The state of a `convolve`. Each page keeps the last `taps - 1` inputs written in it, so a
        sequence can go on from its own end, or from the end of any full page."""
        return self.empty(pages * (taps - 1), width)

    @abstractmethod
    def convolve(
        self,
        x: B,
        weights: B,
        state: B,
        metadata: AttentionMetadata,
        residual: B | None = None,
    ) -> B:
        """`residual + x` plus, for each channel, `weights` (`[taps, width]`, oldest first) times
        the sequence's last inputs."""

    def new_slots(self, slots: int, floats: int) -> B:
        """The state of a `delta_rule`: a row for each slot."""
        return self.new_state(slots, 2, floats)

    def delta_rule(self, x: B, gates: B, rule: DeltaRule[B], state: B, slots: B) -> B:
        """`x` has queries, keys, values and output gates; `gates` has a and b for each value head.

        The first three are convolved and pass SiLU. Queries and keys get a length of 1, and queries
        are divided by the root of their size. For each token, a head's matrix S decays by
        `exp(-rate * softplus(a))`, and then gains `k (v - k S) * sigmoid(b)`. The output is
        `norm(q S)` times the SiLU of its gate.

        `slots` is `[rows, 2]`: the slot with the state before each row, `CONTINUED` or `FRESH`; and
        a slot for the state after it, or -1. No slot is both read and written.
        """
        raise NotImplementedError

    @abstractmethod
    def new_cache(self, heads: Heads, pages: int) -> Cache: ...

    def prefault(self, cache: Cache, page: int) -> None:
        """Has the system back a page that was never used, where memory is given only on use."""

    @abstractmethod
    def new_metadata(self) -> AttentionMetadata: ...

    @abstractmethod
    def write_cache(
        self,
        q: B | None,
        k: B,
        v: B,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        rotation: Rotation[B] | None = None,
        q_norm: Norm[B] | None = None,
        k_norm: Norm[B] | None = None,
    ) -> None:
        """Normalise and rotate each head of `q` (in place) and of `k`, and store `k` and `v`."""

    def position(self, q: B, rotation: Rotation[B], norm: Norm[B] | None = None) -> None:
        """What `write_cache` does to `q`, for a layer that reads another's keys."""
        raise NotImplementedError

    def compact(self, cache: Cache, metadata: AttentionMetadata) -> Cache:
        """May round a complete bf16 cache to int8, for attention that is not causal.

        `metadata` has one row for each sequence.
        """
        return cache

    @abstractmethod
    def attend(
        self,
        q: B,
        cache: Cache,
        metadata: AttentionMetadata,
        *,
        scale: float,
        causal: bool = True,
        window: int | None = None,
        bias: B | None = None,
        gain: B | None = None,
        ahead: B | None = None,
    ) -> B:
        """Attention of each row to its sequence's cached tokens.

        Without `causal`, rows see all of them and need not be among them: cross-attention.
        `window` counts the keys that a row sees, its own included. `bias` is
        `[rows, heads * extent]`: what a head adds to the scores of keys 0 to extent - 1 back.
        Without `causal` it has one row for all, and the row's own key is at `extent // 2`.
        `gain`, `[rows, 1]` and positive, multiplies causal scores and bias.
        `ahead`, `[rows, 1]`, is how many later keys a causal row sees as well. No row may see
        further than the next one does.
        """

    def scores(
        self, q: B, cache: Cache, metadata: AttentionMetadata, head: int, keys: int, scale: float
    ) -> B:
        """`[rows, keys]`: one head's scores in cross-attention, before the softmax. Each sequence
        has that many `keys`."""
        raise NotImplementedError

    def sample(self, logits: Logits, rows: Sequence[int], draws: Sequence[Draw]) -> list[Sampled]:
        """A token for each draw, from its row of the downloaded `logits`, which stay unchanged."""
        return [sample_row(logits[row], draw) for row, draw in zip(rows, draws, strict=True)]

    # Recording, and adapters.

    def record(self, step: Callable[[], B]) -> Callable[[], B]:
        """A faster way to call `step` again and again, after changing its inputs in place.

        Only the ops that `step` calls are repeated. Its result is valid until the next call.
        """
        return step

    def on_host(self, call: Callable[[], None]) -> None:
        """Makes `call` one of the ops of a step, so that a recording repeats it."""
        call()

    def running_ahead(self) -> AbstractContextManager[None]:
        """In the block an op may return before it is done, so that Python prepares the next one
        meanwhile. Ops still take effect in order. An array that was uploaded must not be changed.
        """
        return nullcontext()

    @contextmanager
    def adapting(self, adapters: Mapping[str, B | None]) -> Iterator[None]:
        """In the block, `linear` and `mlp` add these adapters' updates, each times its factor."""
        outer, self._adapters = self._adapters, adapters
        try:
            yield
        finally:
            self._adapters = outer

    def adapting_rows(self, pick: Callable[[B], B]) -> AbstractContextManager[None]:
        """Within `adapting`, for products over only the rows that `pick` takes from a batch."""
        factors = self._adapters.items()
        return self.adapting({name: x if x is None else pick(x) for name, x in factors})

    @property
    def is_adapting(self) -> bool:
        return bool(self._adapters)

    def _updated(self, x: B, matrix: Matrix, norm: Norm[B] | None, addend: B | None) -> B | None:
        for name, factor in self._adapters.items():
            if name in matrix.updates:
                a, b = matrix.updates[name]
                addend = self.linear(
                    self.linear(x, a, norm=norm, factor=factor), b, residual=addend
                )
        return addend
