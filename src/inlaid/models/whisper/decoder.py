"""Whisper's decoder: LayerNorms, learned positions, and cross-attention to the sound."""

from collections.abc import Mapping, Sequence
from typing import Any

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import AttentionConfig, Batch, Decoder, DecoderConfig, Layer
from inlaid.layers.encoder import projections
from inlaid.layers.feedforward import Feedforward
from inlaid.layers.state import StateTotals
from inlaid.ops import PAGE_TOKENS, AttentionMetadata, Buffer, Cache, Norm, pages_for
from inlaid.weights import Weights

MOST_GUESSED_HEADS = 48


def decoder_config(config: Mapping[str, Any]) -> DecoderConfig:
    width, heads = config["d_model"], config["decoder_attention_heads"]
    rows = config.get("max_source_positions", 1500)
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        context=pages_for(rows) * PAGE_TOKENS + config.get("max_target_positions", 448),
        width=width,
        mlp_width=config["decoder_ffn_dim"],
        attention=[AttentionConfig(heads, heads, width // heads)] * config["decoder_layers"],
        positional=lambda positions: (),
        eps=1e-5,
        activation=activation_named(config.get("activation_function", "gelu")),
        tied_head=True,
        cross_tokens=rows,
    )


def alignment_heads(settings: Mapping[str, Any], config: DecoderConfig) -> list[tuple[int, int]]:
    """The layer and number of each head that follows the sound. Unless the checkpoint names heads
    that it has, they are those of the upper half of the layers, or an even sample of them."""
    layers, heads = len(config.attention), config.attention[0].heads
    every = [(layer, head) for layer in range(layers) for head in range(heads)]
    stated = settings.get("alignment_heads") or ()
    if stated and all(tuple(pair) in every for pair in stated):
        return sorted(map(tuple, stated))
    upper = every[layers // 2 * heads :]
    return upper[:: -(-len(upper) // MOST_GUESSED_HEADS)]


def text_start(config: DecoderConfig) -> int:
    """A sequence begins with the sound's rows, in whole pages. Its text follows those."""
    return StateTotals(cross_tokens=config.cross_tokens).text_start


class CrossBlock(Layer):
    def __init__(self, weights: Weights, config: DecoderConfig, index: int) -> None:
        super().__init__(weights, config, index)
        width, hidden, eps = config.width, config.mlp_width, config.eps
        own, across = (weights.at(name).sensitive() for name in ("self_attn", "encoder_attn"))
        self.norm = weights.layer_norm("self_attn_layer_norm", width, eps)
        self.qkv = projections(own.column_parallel(), "qkv", width, key_bias=False)
        self.out = own.row_parallel().linear({"out_proj": width}, width, bias=True)
        self.cross_norm = weights.layer_norm("encoder_attn_layer_norm", width, eps)
        self.cross_q = projections(across.column_parallel(), "q", width, key_bias=False)
        self.cross_kv = projections(across.column_parallel(), "kv", width, key_bias=False)
        self.cross_out = across.row_parallel().linear({"out_proj": width}, width, bias=True)
        self.mlp_norm = weights.layer_norm("final_layer_norm", width, eps)
        up = weights.column_parallel().linear({"fc1": hidden}, width, bias=True)
        down = weights.row_parallel().linear({"fc2": width}, hidden, bias=True)
        self.mlp = Feedforward(weights, up, down, config.activation)
        self.working_floats += hidden

    def remember(self, rows: Buffer, metadata: AttentionMetadata, cache: Cache) -> None:
        k, v = self.ops.linear(rows, self.cross_kv).chunk(2, dim=1)
        self.ops.write_cache(None, k, v, cache, metadata)

    def __call__(self, x: Buffer, batch: Batch, cache: Cache) -> Buffer:
        return self.with_queries(x, batch, cache)[0]

    def with_queries(self, x: Buffer, batch: Batch, cache: Cache) -> tuple[Buffer, Buffer]:
        """The layer's output, and the queries of its cross-attention."""
        ops, scale = self.ops, self.scale
        q, k, v = ops.linear(x, self.qkv, norm=self.norm).chunk(3, dim=1)
        ops.write_cache(None, k, v, cache, batch.metadata)
        x = self.project(ops.attend(q, cache, batch.metadata, scale=scale), self.out, x)
        q = ops.linear(x, self.cross_q, norm=self.cross_norm)
        heard = ops.attend(q, cache, batch.cross_metadata, scale=scale, causal=False)
        x = self.project(heard, self.cross_out, x)
        return self.mlp(x, self.mlp_norm, residual=x), q


class SpeechDecoder(Decoder):
    layers: Sequence[CrossBlock]

    def __init__(
        self, weights: Weights, config: DecoderConfig, heads: Sequence[tuple[int, int]] = ()
    ) -> None:
        super().__init__(weights, config, "model.decoder", CrossBlock, head="proj_out")
        self._alignment_heads = heads
        self.positions = weights.tensor(
            "model.decoder.embed_positions.weight",
            config.context - text_start(config),
            config.width,
        )

    def final_norm(self, weights: Weights) -> Norm:
        return weights.layer_norm("layer_norm", self.config.width, self.config.eps)

    def placed(self, rows: Buffer, positions: Buffer) -> Buffer:
        return self.ops.add(rows, self.ops.gather(self.positions, positions[:, 0]))

    def alignment(self, batch: Batch) -> Buffer:
        ops, x, keys, scores = self.ops, batch.rows, self.config.cross_tokens, []
        with ops.running_ahead():
            for index, layer in enumerate(self.layers[: self._alignment_heads[-1][0] + 1]):
                x, q = layer.with_queries(x, batch, cache := batch.caches[index])
                scores += [
                    ops.scores(q, cache, batch.cross_metadata, head, keys, layer.scale)
                    for number, head in self._alignment_heads
                    if number == index
                ]
        return ops.concatenate(scores, 1)
