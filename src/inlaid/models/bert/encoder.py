"""The encoder's layers. They run as a decoder that is not causal, so that texts are packed."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.decoder import BareDecoder, Batch, DecoderConfig, Layer
from inlaid.layers.encoder import projections
from inlaid.layers.feedforward import Feedforward
from inlaid.models.bert.config import BertConfig
from inlaid.models.bert.heads import Dense
from inlaid.ops import Buffer, Cache
from inlaid.weights import Weights

FARTHEST = 128  # MPNet's last bucket begins by this distance.
MAX_SMALL_WIDTH = 512  # Of a model that bears int8 in more of its matrices.


class PostNormBlock(Layer):
    def __init__(
        self, weights: Weights, config: DecoderConfig, index: int, first: int, bias: Buffer | None
    ) -> None:
        """No key outlives its layer, so all layers in a process use the cache of its `first`."""
        super().__init__(weights, config, index)
        self.first, self.bias = first, bias
        self.state_specs = self.state_specs if index == first else []
        width, hidden, own = config.width, config.mlp_width, weights.at("attention").sensitive()
        self.qk = projections(own.column_parallel(), "qk", width, key_bias=True)
        self.v = projections(own.column_parallel().unquantized(), "v", width, key_bias=True)
        self.out = own.row_parallel().linear({"o_proj": width}, width, bias=True)
        self.attention_norm = own.layer_norm("LayerNorm", width, config.eps)
        # Like the values, the MLP's first matrix is not quantized in a wide model, nor in the last
        # third of any. In int8, some texts fall below a cosine of 0.999 with the reference.
        is_fragile = width > MAX_SMALL_WIDTH or 3 * index >= 2 * len(config.attention)
        columns = (weights.unquantized() if is_fragile else weights).column_parallel()
        up = columns.linear({"intermediate.dense": hidden}, width, bias=True)
        down = weights.row_parallel().linear({"output.dense": width}, hidden, bias=True)
        self.mlp = Feedforward(weights, up, down, config.activation)
        self.mlp_norm = weights.layer_norm("output.LayerNorm", width, config.eps)
        self.working_floats += hidden

    def __call__(self, x: Buffer, batch: Batch, _: Cache) -> Buffer:
        ops, cache = self.ops, batch.caches[self.first]
        q, k = ops.linear(x, self.qk).chunk(2, dim=1)
        ops.write_cache(None, k, ops.linear(x, self.v), cache, batch.metadata)
        mixed = ops.attend(q, cache, batch.metadata, scale=self.scale, causal=False, bias=self.bias)
        x = ops.norm(self.project(mixed, self.out, x), self.attention_norm)
        return ops.norm(self.mlp(x, None, residual=x), self.mlp_norm)


class TextEncoder(BareDecoder):
    def __init__(self, weights: Weights, config: BertConfig, head: Sequence[Dense]) -> None:
        super().__init__(weights.ops, text := config.text)
        self.share, self._head = weights.share, head
        own = weights.at("embeddings").held(weights.share.process == 0)
        self.embeddings = own.table("word_embeddings", text.vocab_size, text.width)
        # One table for each axis of a prompt's positions: the token's place, and its type.
        sizes = {"position": config.positions, "token_type": config.token_types}
        self.tables = [
            own.tensor(f"{name}_embeddings.weight", rows, text.width)
            for name, rows in sizes.items()
            if rows
        ]
        self.norm = own.layer_norm("LayerNorm", text.width, text.eps)
        bias = _bias_by_distance(weights, config) if config.buckets else None
        self.layers = [
            PostNormBlock(
                weights.at(f"encoder.layer.{i}").held(i in self.held), text, i, stage.start, bias
            )
            for stage in self.stages
            for i in stage
        ]

    def embed(self, token_ids: Buffer) -> Buffer:
        return self.ops.gather(self.embeddings, token_ids)

    def placed(self, rows: Buffer, positions: Buffer) -> Buffer:
        for axis, table in enumerate(self.tables):
            rows = self.ops.add(rows, self.ops.gather(table, positions[:, axis]))
        return self.ops.norm(rows, self.norm)

    def after_pooling(self, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
        for layer in self._head:
            pooled = layer(pooled)
        return pooled


def _bias_by_distance(weights: Weights, config: BertConfig) -> Buffer:
    """MPNet's relative position bias, as `Ops.attend` takes it. Each direction has half of the
    buckets. Of those, half hold one distance each, and the others grow geometrically."""
    heads, ranks, half = config.text.attention[0].heads, weights.share.ranks, config.buckets // 2
    table = weights.array("encoder.relative_attention_bias.weight", config.buckets, heads)
    back = np.arange(1 - config.text.context, config.text.context)
    distance, exact = abs(back), half // 2
    growth = np.log2(np.maximum(distance, exact) / exact) / np.log2(FARTHEST / exact)
    far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    buckets = np.where(distance < exact, distance, far) + half * (back < 0)
    own = np.split(table[buckets].T, ranks)[weights.share.rank]
    return weights.ops.upload(np.ascontiguousarray(own).reshape(1, -1))
