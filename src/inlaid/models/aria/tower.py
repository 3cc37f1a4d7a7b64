"""From one crop's pixels to its rows in the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from inlaid.layers.encoder import SLICE_ROWS, EncoderConfig, Encoding
from inlaid.models.pixels import Pixels
from inlaid.models.siglip.trunk import Trunk, TrunkConfig
from inlaid.ops import Buffer, Heads, pages_for, unquantized
from inlaid.weights import Weights
from inlaid.weights.settings import section, setting

PROJECTOR_EPS = 1e-5


@dataclass(frozen=True, eq=False)
class Crop:
    """The patches of a square canvas that hold any of the picture.

    The reference masks the others out of all attention, so leaving them out changes nothing.
    """

    pixels: Pixels
    queries: int  # Its tokens. They depend on the whole canvas, not on the patches kept.

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes


@dataclass(frozen=True)
class TowerConfig:
    trunk: TrunkConfig
    unused_layers: range  # Those stored after the one that the projector reads.
    queries: Mapping[int, int]  # By the number of patches on the canvas.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TowerConfig":
        trunk = TrunkConfig.read(section(config, "vision_config", required=True))
        stored, layer = trunk.encoder.layers, config.get("vision_feature_layer", -1)
        if layer not in range(-stored - 1, stored + 1):
            raise ValueError(f"vision_feature_layer {layer!r} is not one of {stored} layers")
        used = layer % (stored + 1)  # 0 stands for the embeddings.
        table = section(config, "projector_patch_to_query_dict") or {"1225": 128, "4900": 256}
        return cls(
            replace(trunk, encoder=replace(trunk.encoder, layers=used)),
            range(used, stored),
            {int(patches): setting(table, patches, 0) for patches in table},
        )


class Tower:
    def __init__(self, weights: Weights, config: TowerConfig, text_width: int) -> None:
        self.trunk = Trunk(weights.at("vision_tower"), config.trunk)
        self.projector = Projector(
            weights.at("multi_modal_projector").unquantized(),
            config.trunk.encoder,
            max(config.queries.values()),
            text_width,
        )
        self.most_patches = max(config.queries)

    def working_bytes(self, tokens: int) -> int:
        """The stack's working memory. The projector runs after it, and needs less."""
        return self.trunk.stack.working_bytes(self.most_patches)

    def __call__(self, crop: Crop) -> Encoding:
        features = yield from self.trunk(crop.pixels)
        return (yield from self.projector(features, crop.queries))


class Projector:
    """Learned queries attend to the patches, and an MLP widens what they find. No residuals."""

    def __init__(
        self, weights: Weights, encoder: EncoderConfig, queries: int, text_width: int
    ) -> None:
        self.ops = weights.ops
        width, own = encoder.width, weights.at("cross_attn")
        self.heads = Heads(encoder.heads, width // encoder.heads, unquantized(weights.precision))
        self.queries = weights.tensor("query", queries, width)
        self.q_norm = own.layer_norm("layer_norm", width, PROJECTOR_EPS)
        self.kv_norm = own.layer_norm("layer_norm_kv", width, PROJECTOR_EPS)
        self.q = own.linear({"q_proj": width}, width)
        self.kv = own.linear({"k_proj": width, "v_proj": width}, width)
        # torch's MultiheadAttention, which projects all three once more.
        matrix = own.source("multihead_attn.in_proj_weight", 3 * width, width)
        bias = own.source("multihead_attn.in_proj_bias", 3 * width)
        self.inner_q, self.inner_k, self.inner_v = (
            own.pack(matrix.rows(first, first + width), bias=[bias.rows(first, first + width)])
            for first in range(0, 3 * width, width)
        )
        self.inner_out = own.linear({"multihead_attn.out_proj": width}, width, bias=True)
        self.out = own.linear({"linear": width}, width, bias=True)
        self.mlp_norm = weights.layer_norm("layer_norm", width, PROJECTOR_EPS)
        self.up = weights.linear({"feed_forward.linear_in": text_width}, width)
        self.down = weights.linear({"feed_forward.linear_out": text_width}, text_width)

    def __call__(self, features: Buffer, queries: int) -> Encoding:
        ops, pages = self.ops, list(range(pages_for(len(features))))
        cache, metadata, written = ops.new_cache(self.heads, len(pages)), ops.new_metadata(), 0
        for part in features.split(SLICE_ROWS):
            k, v = ops.linear(part, self.kv, norm=self.kv_norm).chunk(2, dim=1)
            k, v = ops.linear(k, self.inner_k), ops.linear(v, self.inner_v)
            written += len(part)
            metadata.assign([len(part)], [written], [pages])
            ops.write_cache(None, k, v, cache, metadata)
            yield
        q = ops.linear(ops.linear(self.queries[:queries], self.q, norm=self.q_norm), self.inner_q)
        metadata.assign([queries], [written], [pages])
        mixed = ops.attend(q, cache, metadata, scale=self.heads.size**-0.5, causal=False)
        x = ops.linear(ops.linear(mixed, self.inner_out), self.out)
        return ops.mlp(x, self.up, self.down, norm=self.mlp_norm, activation="gelu_tanh")
