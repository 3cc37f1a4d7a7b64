"""The one decoder. It holds no request's state: all of that arrives in a `Batch`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from inlaid.layers.rotary import Rotary
from inlaid.ops import Activation, Cache, Heads, Layout, Rotation, unquantized
from inlaid.weights import Weights


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    kv_heads: int
    head_size: int
    window: int | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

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
    rotary: Rotary
    eps: float
    activation: Activation = "silu"
    mlp_bias: bool = False
    tied_head: bool = False


@dataclass(frozen=True)
class Batch:
    """The tokens of one step, from any number of sequences, end to end."""

    rows: Tensor  # [tokens, width], with media already inlaid.
    layout: Layout
    rotation: Rotation
    caches: Sequence[Cache]
    outputs: Tensor | None = None  # The rows whose logits are wanted; None for all.
    modalities: Tensor | None = None  # [tokens]; None if all are text.
    deepstack: Sequence[Tensor] = ()  # [tokens, width] to add after each of the first layers.


class Attention:
    def __init__(self, weights: Weights, config: AttentionConfig, width: int, eps: float) -> None:
        self.ops = weights.ops
        self.config = config
        self.heads = Heads(config.kv_heads, config.head_size, unquantized(weights.precision))
        q, kv = config.heads * config.head_size, config.kv_heads * config.head_size
        self.widths = [q, kv, kv]
        self.norm = weights.rms_norm("input_layernorm", width, eps)
        own = weights.at("self_attn")
        self.qkv = own.linear(
            {"q_proj": q, "k_proj": kv, "v_proj": kv}, width, bias=config.qkv_bias
        )
        self.out = own.linear({"o_proj": width}, q, bias=config.out_bias)
        self.q_norm = own.rms_norm("q_norm", config.head_size, eps) if config.qk_norm else None
        self.k_norm = own.rms_norm("k_norm", config.head_size, eps) if config.qk_norm else None

    def __call__(self, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        ops, config, layout = self.ops, self.config, batch.layout
        q, k, v = ops.linear(x, self.qkv, norm=self.norm).split_with_sizes(self.widths, dim=1)
        ops.write_cache(
            q, k, v, cache, layout, rotation=batch.rotation, q_norm=self.q_norm, k_norm=self.k_norm
        )
        mixed = ops.attend(q, cache, layout, scale=config.head_size**-0.5, window=config.window)
        return ops.linear(mixed, self.out, residual=x)


class GatedMlp:
    def __init__(self, weights: Weights, config: DecoderConfig) -> None:
        self.ops = weights.ops
        self.activation = config.activation
        width, hidden, bias = config.width, config.mlp_width, config.mlp_bias
        self.norm = weights.rms_norm("post_attention_layernorm", width, config.eps)
        own = weights.at("mlp")
        self.up = own.linear({"gate_proj": hidden, "up_proj": hidden}, width, bias=bias, gated=True)
        self.down = own.linear({"down_proj": width}, hidden, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.mlp(
            x, self.up, self.down, norm=self.norm, activation=self.activation, residual=x
        )


class Decoder:
    def __init__(self, weights: Weights, config: DecoderConfig, body: str = "model") -> None:
        """`body` is the prefix of every tensor but the head."""
        self.ops = weights.ops
        self.config = config
        own = weights.at(body)
        self.embeddings = own.table("embed_tokens", config.vocab_size, config.width)
        self.layers = []
        for index, attention in enumerate(config.attention):
            layer = own.at(f"layers.{index}")
            self.layers.append(
                (Attention(layer, attention, config.width, config.eps), GatedMlp(layer, config))
            )
        self.norm = own.rms_norm("norm", config.width, config.eps)
        if config.tied_head:
            weights.tie("lm_head.weight", f"{body}.embed_tokens.weight")
        self.head = weights.linear({"lm_head": config.vocab_size}, config.width)

    @property
    def cache_heads(self) -> list[Heads]:
        return [attention.heads for attention, _ in self.layers]

    def working_bytes(self, tokens: int, outputs: int) -> int:
        config = self.config
        return 4 * (
            tokens * (8 * config.width + 2 * config.mlp_width) + outputs * config.vocab_size
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.embeddings.index_select(0, token_ids).float()

    def __call__(self, batch: Batch) -> Tensor:
        """The logits of `batch.outputs`."""
        x = batch.rows
        for index, (attention, mlp) in enumerate(self.layers):
            x = mlp(attention(x, batch, batch.caches[index]))
            if index < len(batch.deepstack):
                x += batch.deepstack[index]
        if batch.outputs is not None:
            x = x[batch.outputs]
        if not len(x):
            return x.new_empty(0, self.config.vocab_size)
        return self.ops.linear(x, self.head, norm=self.norm)
