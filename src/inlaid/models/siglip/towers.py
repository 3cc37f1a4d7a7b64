"""SigLIP's towers. Each makes one row of unit length."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from inlaid.layers.encoder import EncoderStack, Encoding
from inlaid.models.siglip.config import TextConfig
from inlaid.models.siglip.processor import Caption, Frames
from inlaid.models.siglip.trunk import Trunk, TrunkConfig
from inlaid.ops import pages_for, upload
from inlaid.weights import Weights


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
        """The model was trained with the padding in view, and reads its vector off the last."""
        token_ids = upload(caption.padded(self.config.length), self.ops.device)
        x = self.tokens[token_ids].float() + self.positions
        x = yield from self.stack(x, [len(x)])
        return normalize(self.ops.linear(x[-1:], self.head, norm=self.norm))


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
        total = torch.zeros_like(self.probe)
        for frame in frames.pixels:
            total += normalize(self._pool((yield from self.trunk(frame))))
        return normalize(total)

    def _pool(self, patches: Tensor) -> Tensor:
        ops, heads = self.ops, self.trunk.stack.heads
        pages = list(range(pages_for(len(patches))))
        cache, layout = ops.new_cache(heads, len(pages)), ops.new_metadata()
        k, v = ops.linear(patches, self.kv, norm=self.norm).chunk(2, dim=1)
        layout.assign([len(patches)], [len(patches)], [pages])
        ops.write_cache(None, k, v, cache, layout)
        layout.assign([1], [len(patches)], [pages])
        q = ops.linear(self.probe, self.q)
        x = ops.linear(ops.attend(q, cache, layout, scale=heads.size**-0.5, causal=False), self.out)
        activation = self.config.encoder.activation
        return ops.mlp(x, self.up, self.down, norm=self.mlp_norm, activation=activation, residual=x)
