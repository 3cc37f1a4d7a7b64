"""The decoder that all families share. It holds no request's state, which arrives in a `Batch`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.feedforward import Feedforward, Ranks
from inlaid.layers.head import load_head
from inlaid.layers.rotary import partial_rotation_order
from inlaid.layers.state import CrossAttentionSpec, KeyValueSpec, StateSpec, StateTotals
from inlaid.ops import (
    Activation,
    AttentionMetadata,
    Buffer,
    Cache,
    ExactRows,
    Heads,
    Matrix,
    Norm,
    Ops,
    Rotation,
)
from inlaid.weights import Share, Source, Weights

if TYPE_CHECKING:
    from inlaid.layers.draft_head import DraftHead

# A narrow decoder suffers most from int8. Up to this width it keeps in 16 bits the matrices that
# give the most error for their size: the value projections, and the last MLP, which prefill skips.
MAX_FRAGILE_WIDTH = 1024


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False
    scale: float | None = None  # By default, 1 / sqrt(head_size).
    rotates_neighbours: bool = False  # Channel 2i turns with 2i + 1, not i with i + size / 2.
    rotated: int | None = None  # If only so many of a head's first channels turn.
    gated: bool = False  # Each head of `q_proj` is followed by a sigmoid gate for its output.

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads do not divide among {self.kv_heads} key heads")


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    context: int
    width: int
    mlp_width: int
    attention: Sequence[AttentionConfig]  # One for each layer.
    # From positions, `[tokens, axes]`, to the tables that layers need: usually rotary ones.
    positional: Callable[[NDArray[np.int64]], tuple[NDArray[np.float32], ...]]
    eps: float
    activation: Activation = "silu"
    mlp_bias: bool = False
    tied_head: bool = False
    unpadded_vocab_size: int | None = None  # Later tokens are never produced.
    embedding_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    causal: bool = True  # If not, a token sees its whole prompt, which must then run in one step.
    cross_tokens: int = 0  # The encoder rows that each layer attends to, besides the text.
    two_way_tokens: int = 0  # The length of the longest span that `is_two_way`.
    logit_cap: float | None = None


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, from any number of sequences, end to end."""

    ops: Ops = field(kw_only=True)
    rows: Buffer  # [tokens, width], with media already inlaid.
    metadata: AttentionMetadata
    window_metadata: AttentionMetadata  # For state with a window, which has pages of its own.
    cross_metadata: AttentionMetadata
    positional: tuple[Buffer, ...]
    caches: Mapping[int, Any]  # By layer, what its `new_cache` made.
    outputs: Buffer | None = None  # The rows whose results are wanted; None for all.
    # Each token's modality, on the host. None if all are text, as they are in a decode step.
    token_types: NDArray[np.int64] | None = None
    deepstack: Sequence[Buffer] = ()  # [tokens, width] to add after each of the first layers.
    pause: Callable[[], None] | None = None  # To call between the layers of a long step.
    slots: Buffer | None = None  # For recurrent state, as `Ops.delta_rule` takes them.
    ahead: Buffer | None = None  # For two-way spans, as `Ops.attend` takes it.
    # `metadata` and `window_metadata` for the rows of `outputs` alone, if any layer needs them.
    output_metadata: Sequence[AttentionMetadata] = ()
    states: Buffer | None = None  # To be filled for a draft head: every row, after the final norm.

    def wanted(self, rows: Buffer) -> Buffer:
        return rows if self.outputs is None else self.ops.gather(rows, self.outputs)

    @cached_property
    def of_outputs(self) -> "Batch":
        """The batch of only the rows whose results are wanted."""
        if self.outputs is None:
            return self
        metadata, window_metadata = self.output_metadata
        return replace(
            self,
            rows=self.wanted(self.rows),
            metadata=metadata,
            window_metadata=window_metadata,
            positional=tuple(map(self.wanted, self.positional)),
            outputs=None,
            ahead=None,
        )


class Mlp(Protocol):
    """The second half of a block: a norm, an MLP or experts, and the residual."""

    working_floats: int  # For each token.

    def __call__(self, x: Buffer, batch: Batch, /) -> Buffer: ...


class GatedMlp:
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        width, hidden, bias = config.width, config.mlp_width, config.mlp_bias
        self.norm = weights.rms_norm("post_attention_layernorm", width, config.eps)
        self.feedforward = Feedforward.gated(
            weights.at("mlp"), width, hidden, config.activation, bias, config.residual_scale
        )
        self.working_floats = self.feedforward.working_floats

    def __call__(self, x: Buffer, batch: Batch) -> Buffer:
        return self.feedforward(x, self.norm, residual=x)


class Layer:
    """A decoder layer with attention. A subclass that keeps more adds to `state_specs`."""

    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        self.ops, self.ranks = weights.ops, Ranks(weights)
        self.attention = attention = config.attention[index]
        kv_heads = attention.kv_heads // weights.share.ranks
        self.heads = Heads(kv_heads, attention.head_size, weights.cache_precision)
        kv = kv_heads * attention.head_size
        # The widths of the queries, keys and values that this process computes.
        self.widths = [kv * attention.heads // attention.kv_heads, kv, kv]
        self.scale = attention.scale or attention.head_size**-0.5
        self.state_specs: list[StateSpec] = [KeyValueSpec(self.heads, attention.window or 0)]
        if config.cross_tokens:
            self.state_specs.append(CrossAttentionSpec(config.cross_tokens))
        self.working_floats = 8 * config.width  # For each token.

    def new_cache(self, pages: int, window_pages: int, slots: int = 0) -> Any:
        """The storage of the layer's state: one spec's, or a list of several."""
        made = [
            spec.allocate(
                self.ops, slots if spec.slot_bytes else window_pages if spec.window else pages
            )
            for spec in self.state_specs
        ]
        stores = [store for store in made if store is not None]
        return stores[0] if len(stores) == 1 else stores

    def metadata_of(self, batch: Batch) -> AttentionMetadata:
        return batch.window_metadata if self.attention.window else batch.metadata

    def project(self, mixed: Buffer, out: Matrix, residual: Buffer | None = None) -> Buffer:
        """Attention's output projection. `out` comes from `weights.row_parallel()`."""
        return self.ranks.all_reduce(
            self.ops.linear(mixed, out, residual=self.ranks.once(residual))
        )

    def remember(self, rows: Buffer, metadata: AttentionMetadata, cache: Any) -> None:
        """For cross-attention: writes the keys and values of encoder rows to the cache."""
        raise NotImplementedError

    def __call__(self, x: Buffer, batch: Batch, cache: Any) -> Buffer:
        raise NotImplementedError

    def conclude(self, x: Buffer, batch: Batch, cache: Any) -> Buffer:
        """Runs as the last layer: every row is cached, but only `batch.outputs` are returned."""
        return batch.wanted(self(x, batch, cache))


class Block(Layer):
    """Rotary attention, then an MLP, each after an RMSNorm."""

    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        index: int,
        mlp: Callable[[Weights, DecoderConfig, int], Mlp] = GatedMlp,
    ) -> None:
        super().__init__(weights, config, index)
        attention, width, eps = self.attention, config.width, config.eps
        size, own = attention.head_size, weights.at("self_attn").sensitive()
        widths = [attention.heads * size, attention.kv_heads * size, attention.kv_heads * size]

        order = partial_rotation_order(size, attention.rotated) if attention.rotated else None

        def projections(kind: str, *inputs: int) -> list[Source]:
            """Any gates, then queries, keys and values."""
            q = own.source(f"q_proj.{kind}", widths[0] * (1 + attention.gated), *inputs)
            k, v = (own.source(f"{name}_proj.{kind}", widths[1], *inputs) for name in "kv")
            gates: list[Source] = []
            if attention.gated:
                by_head = np.arange(q.shape[0]).reshape(-1, 2, size)
                q, *gates = q.reordered(by_head.swapaxes(0, 1).ravel()).halves()
            if attention.rotates_neighbours:  # Scores do not mind the order of channels.
                q, k = q.evens_then_odds(size), k.evens_then_odds(size)
            if order is not None:
                q, k = q.reordered(order), k.reordered(order)
            return [*gates, q, k, v]

        self.causal = config.causal
        self.norm = weights.rms_norm("input_layernorm", width, eps)
        rows = projections("weight", width)
        biases = projections("bias") if attention.qkv_bias else []
        is_fragile = weights.precision == "int8" and width <= MAX_FRAGILE_WIDTH
        heads, fused = own.column_parallel(), len(rows) - is_fragile
        self.qkv = heads.pack(*rows[:fused], bias=biases[:fused])  # Less the values that are `v`.
        self.v = heads.unquantized().pack(rows[-1], bias=biases[-1:]) if is_fragile else None
        self.out = own.row_parallel().linear(
            {"o_proj": width}, widths[0], bias=attention.out_bias, scale=config.residual_scale
        )
        self.q_norm = own.rms_norm("q_norm", size, eps, order) if attention.qk_norm else None
        self.k_norm = own.rms_norm("k_norm", size, eps, order) if attention.qk_norm else None
        is_last = index == len(config.attention) - 1
        self.mlp = mlp(weights.unquantized() if is_fragile and is_last else weights, config, index)
        self.working_floats += self.mlp.working_floats

    def __call__(self, x: Buffer, batch: Batch, cache: Cache) -> Buffer:
        return self.mlp(self.project(self._attend(x, batch, cache), self.out, x), batch)

    def conclude(self, x: Buffer, batch: Batch, cache: Cache) -> Buffer:
        # Experts' banks and adapters' factors are chosen by rows of the whole batch.
        if batch.token_types is not None or self.ops.is_adapting:
            return super().conclude(x, batch, cache)
        mixed, x = batch.wanted(self._attend(x, batch, cache)), batch.wanted(x)
        return self.mlp(self.project(mixed, self.out, x), batch) if len(x) else x

    def _attend(self, x: Buffer, batch: Batch, cache: Cache) -> Buffer:
        ops, metadata, rotation = self.ops, self.metadata_of(batch), Rotation(*batch.positional)
        fused = ops.linear(x, self.qkv, norm=self.norm)
        if self.attention.gated:
            gates, fused = fused[:, : self.widths[0]], fused[:, self.widths[0] :]
        if self.v:
            q, k = fused.split(self.widths[:2], dim=1)
            v = ops.linear(x, self.v, norm=self.norm)
        else:
            q, k, v = fused.split(self.widths, dim=1)
        ops.write_cache(
            q, k, v, cache, metadata, rotation=rotation, q_norm=self.q_norm, k_norm=self.k_norm
        )
        mixed = ops.attend(
            q, cache, metadata, scale=self.scale, causal=self.causal, window=self.attention.window
        )
        return ops.gate(mixed, gates) if self.attention.gated else mixed


class BareDecoder:
    """A decoder's interface, and its loop over layers. One whose layers run outside the ops, as on
    an NPU, has none here and overrides `states`."""

    layers: Sequence[Layer] = ()
    share = Share()
    # If true, layers may attend with `Batch.of_outputs`, and last layers that keep nothing get it.
    attends_for_outputs = False
    head: Matrix | None = None  # Without one, it makes vectors but no tokens.
    draft_head: "DraftHead | None" = None

    def __init__(self, ops: Ops, config: DecoderConfig) -> None:
        self.ops = ops
        self.config = config

    @property
    def choices(self) -> int:
        """How many different tokens the head can produce."""
        return self.head.outputs if self.head else 0

    @property
    def stages(self) -> list[range]:
        return self.share.layers_by_stage(len(self.config.attention))

    @property
    def held(self) -> range:
        """The layers that this process runs. The others are there without their weights."""
        return self.stages[self.share.stage]

    @property
    def state_totals(self) -> StateTotals:
        stages = [[*self.layers[own.start : own.stop]] for own in self.stages]
        stages[0] += [self.draft_head.layer] if self.draft_head else []
        return StateTotals.of([[s for layer in own for s in layer.state_specs] for own in stages])

    def working_bytes(self, tokens: int, outputs: int) -> int:
        widest = max([2 * self.config.width, *(layer.working_floats for layer in self.layers)])
        return 4 * (tokens * widest + outputs * self.choices)

    def embed(self, token_ids: Buffer) -> Buffer:
        return self.ops.zeros(len(token_ids), self.config.width)

    def token_tables(self, token_ids: Sequence[int]) -> tuple[NDArray[np.float32], ...]:
        """Tables with a row for each token, which follow the others in `Batch.positional`."""
        return ()

    def placed(self, rows: Buffer, positions: Buffer) -> Buffer:
        """Adds position embeddings to `rows`, in a decoder that has them."""
        return rows

    def states(self, batch: Batch) -> Buffer:
        """The rows of `batch.outputs`, after the final norm."""
        return self._through_layers(batch)

    def after_pooling(self, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
        """Applies the small layers that follow pooling, if any, on the host."""
        return pooled

    def alignment(self, batch: Batch) -> Buffer:
        """For each row, the cross-attention scores of the heads that follow its place in a sound,
        one head after another."""
        raise NotImplementedError

    @property
    def has_separate_head(self) -> bool:
        """Whether a call is `head_rows` and then `logits`. A family may override it as a whole."""
        return type(self).__call__ is BareDecoder.__call__

    def head_rows(self, batch: Batch) -> Buffer:
        """The rows of `batch.outputs`, as `logits` takes them."""
        raise NotImplementedError

    def logits(self, rows: Buffer) -> Buffer:
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Buffer:
        """The logits of `batch.outputs`."""
        if not len(rows := self.head_rows(batch)):
            return self.logits(rows)
        with self.ops.adapting_rows(batch.wanted):
            return self.logits(rows)

    def _through_layers(self, batch: Batch) -> Buffer:
        """Rows go from one pipeline stage to the next, and the outputs back to the first process.
        In the other processes the result has no rows."""
        x, share, communicator = batch.rows, self.share, self.share.communicator
        last = (share.stages - 1) * share.ranks  # The first process of the last stage.
        if communicator and share.stage:
            self.ops.on_host(partial(communicator.receive, x, share.process - share.ranks))
        end = len(self.layers)
        while self.attends_for_outputs and not self.layers[end - 1].state_specs:
            end -= 1
        with self.ops.running_ahead():
            for index in range(self.held.start, min(self.held.stop, end)):
                layer, is_last = self.layers[index], index == end - 1
                x = (layer.conclude if is_last else layer)(x, batch, batch.caches[index])
                if index < len(batch.deepstack):
                    added = batch.deepstack[index]
                    x = self.ops.add(x, batch.wanted(added) if is_last else added)
                if batch.pause:
                    batch.pause()
            for layer in self.layers[end:] if len(x) else ():
                with self.ops.adapting_rows(batch.wanted):
                    x = layer(x, batch.of_outputs, None)
        if communicator and share.process < last:
            self.ops.on_host(partial(communicator.send, x, share.process + share.ranks))
        if share.process < last or not self.layers:
            x = batch.wanted(x)
        if communicator and last and len(x) and share.process in (0, last):
            hop = (
                partial(communicator.send, x, 0)
                if share.process
                else partial(communicator.receive, x, last)
            )
            self.ops.on_host(hop)
        return x[:0] if share.process else x


class Decoder(BareDecoder):
    exact_head: ExactRows | None = None

    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        body: str = "model",
        layer: Callable[[Weights, DecoderConfig, int], Layer] = Block,
        embedding: str = "embed_tokens",
        head: str | None = "lm_head",
    ) -> None:
        """`body` is the prefix of every tensor but the head."""
        super().__init__(weights.ops, config)
        own = weights.at(body) if body else weights
        self.share, leads = weights.share, weights.share.process == 0
        # PEFT adds its update after the embeddings' own norm, which no merged table can do.
        table = own.unadapted() if config.embedding_norm else own
        self.embeddings = table.held(leads).table(embedding, config.vocab_size, config.width)
        self.embedding_norm = (
            own.rms_norm("embed_norm", config.width, config.eps) if config.embedding_norm else None
        )
        self.layers = [
            layer(own.at(f"layers.{i}").held(i in self.held), config, i)
            for i in range(len(config.attention))
        ]
        self.norm = self.final_norm(own)
        if head is None:
            return
        if config.tied_head:
            weights.tie(f"{head}.weight", f"{body}.{embedding}.weight")
        used = min(config.unpadded_vocab_size or config.vocab_size, config.vocab_size)
        weights = weights.held(leads)
        rows = weights.padded(f"{head}.weight", used, config.vocab_size, config.width)
        tied = self.embeddings if config.tied_head else None
        self.head, self.exact_head = load_head(
            weights, f"{head}.weight", rows, config.logit_scale, tied
        )

    def final_norm(self, weights: Weights) -> Norm:
        return weights.rms_norm("norm", self.config.width, self.config.eps)

    def embed(self, token_ids: Buffer) -> Buffer:
        rows = self.ops.gather(self.embeddings, token_ids)
        if self.config.embedding_scale != 1:
            rows = self.ops.scale(rows, self.config.embedding_scale)
        return self.ops.norm(rows, self.embedding_norm) if self.embedding_norm else rows

    def states(self, batch: Batch) -> Buffer:
        x = self._through_layers(batch)
        return self.ops.norm(x, self.norm) if len(x) else x

    def head_rows(self, batch: Batch) -> Buffer:
        if batch.states is None:
            return self._through_layers(batch)
        x = self._through_layers(replace(batch, outputs=None))
        self.ops.copy(batch.states, self.ops.norm(x, self.norm))
        return batch.wanted(x)

    def logits(self, rows: Buffer) -> Buffer:
        assert self.head
        if not len(rows):
            return self.ops.empty(0, self.choices)
        logits = self.ops.logits(rows, self.head, self.norm, self.exact_head)
        return self.ops.soft_cap(logits, cap) if (cap := self.config.logit_cap) else logits
