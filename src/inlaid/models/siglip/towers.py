"""SigLIP's towers. Each makes one row of unit length."""

import numpy as np

from inlaid.layers.encoder import EncoderStack, Encoding
from inlaid.models.siglip.config import TextConfig
from inlaid.models.siglip.processor import Caption, Frames
from inlaid.models.siglip.trunk import Trunk, TrunkConfig
from inlaid.ops import Buffer, Norm, Ops, pages_for
from inlaid.weights import Weights


def _unit_length(ops: Ops, x: Buffer) -> Buffer:
    """Scales each row to unit length, as an RMSNorm whose weights are 1 / sqrt(width)."""
    width = x.shape[1]
    weight = ops.upload(np.full(width, width**-0.5, np.float32))
    return ops.norm(x, Norm(weight, None, eps=1e-30, centered=False))


class TextTower:
    def __init__(self, weights: Weights, config: TextConfig) -> None:
        self.ops = weights.ops
        self.config = config
        width = config.encoder.width
        self.tokens = weights.table("embeddings.token_embedding", config.vocab_size, width)
        self.positions = weights.tensor(
            "embeddings.position_embedding.weight", config.length, width
        )
        self.stack = EncoderStack(weights.at("encoder.layers"), config.encoder)
        self.norm = weights.layer_norm("final_layer_norm", width, config.encoder.eps)
        self.head = weights.unquantized().linear({"head": config.outputs}, width, bias=True)

    def working_bytes(self, tokens: int) -> int:
        return self.stack.working_bytes(self.config.length)

    def __call__(self, caption: Caption) -> Encoding:
        """As in training, padding is not masked, and the vector comes from the last position."""
        ops = self.ops
        token_ids = ops.upload(np.array(caption.padded(self.config.length), np.int64))
        x = ops.add(ops.gather(self.tokens, token_ids), self.positions)
        x = yield from self.stack(x, [len(x)])
        return _unit_length(ops, ops.linear(x[-1:], self.head, norm=self.norm))


class PictureTower:
    """One learned query attends to the patches. A video is the mean of its frames."""

    def __init__(self, weights: Weights, config: TrunkConfig) -> None:
        self.ops = weights.ops
        self.config = config
        width, hidden, eps = config.encoder.width, config.encoder.mlp_width, config.encoder.eps
        self.trunk = Trunk(weights, config)
        self.norm = weights.layer_norm("post_layernorm", width, eps)
        head = weights.at("head").unquantized()
        self.probe = head.tensor("probe", 1, 1, width)[0]
        matrix = head.source("attention.in_proj_weight", 3 * width, width)
        bias = head.source("attention.in_proj_bias", 3 * width)
        self.q = head.pack(matrix.rows(0, width), bias=[bias.rows(0, width)])
        self.kv = head.pack(matrix.rows(width, 3 * width), bias=[bias.rows(width, 3 * width)])
        self.out = head.linear({"attention.out_proj": width}, width, bias=True)
        self.mlp_norm = head.layer_norm("layernorm", width, eps)
        self.up = head.linear({"mlp.fc1": hidden}, width, bias=True)
        self.down = head.linear({"mlp.fc2": width}, hidden, bias=True)

    def working_bytes(self, tokens: int) -> int:
        return self.trunk.stack.working_bytes(self.config.side**2)

    def __call__(self, frames: Frames) -> Encoding:
        ops, total = self.ops, self.ops.zeros(*self.probe.shape)
        for frame in frames.pixels:
            patches = yield from self.trunk(frame)
            total = ops.add(total, _unit_length(ops, self._pool(patches)))
        return _unit_length(ops, total)

    def _pool(self, patches: Buffer) -> Buffer:
        ops, heads = self.ops, self.trunk.stack.heads
        pages = list(range(pages_for(len(patches))))
        cache, metadata = ops.new_cache(heads, len(pages)), ops.new_metadata()
        k, v = ops.linear(patches, self.kv, norm=self.norm).chunk(2, dim=1)
        metadata.assign([len(patches)], [len(patches)], [pages])
        ops.write_cache(None, k, v, cache, metadata)
        metadata.assign([1], [len(patches)], [pages])
        q = ops.linear(self.probe, self.q)
        x = ops.linear(
            ops.attend(q, cache, metadata, scale=heads.size**-0.5, causal=False), self.out
        )
        activation = self.config.encoder.activation
        return ops.mlp(x, self.up, self.down, norm=self.mlp_norm, activation=activation, residual=x)
