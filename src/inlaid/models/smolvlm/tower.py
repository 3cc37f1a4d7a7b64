"""From one tile's pixels to its rows in the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import EncoderConfig, EncoderStack, Encoding
from inlaid.models.pixels import Pixels
from inlaid.weights import Weights


@dataclass(frozen=True)
class TowerConfig:
    encoder: EncoderConfig
    tile_size: int
    patch_size: int
    merge: int  # Squares of this many patches a side become one token.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TowerConfig":
        vision = config["vision_config"]
        encoder = EncoderConfig(
            width=vision.get("hidden_size", 1152),
            mlp_width=vision.get("intermediate_size", 3072),
            layers=vision.get("num_hidden_layers", 12),
            heads=vision.get("num_attention_heads", 16),
            eps=vision.get("layer_norm_eps", 1e-6),
            activation=activation_named(vision.get("hidden_act", "gelu_pytorch_tanh")),
        )
        sizes = vision.get("image_size", 224), vision.get("patch_size", 32)
        return cls(encoder, *sizes, merge=config.get("scale_factor", 2))

    @property
    def side(self) -> int:
        """In patches."""
        return self.tile_size // self.patch_size


class Tower:
    def __init__(self, weights: Weights, config: TowerConfig, text_width: int) -> None:
        self.ops = weights.ops
        self.config = config
        width, patch = config.encoder.width, config.patch_size
        vision = weights.at("vision_model")
        self.patches = vision.unquantized().linear(
            {"embeddings.patch_embedding": width}, 3, patch, patch, bias=True
        )
        self.positions = vision.tensor(
            "embeddings.position_embedding.weight", config.side**2, width
        )
        self.stack = EncoderStack(vision.at("encoder.layers"), config.encoder)
        self.norm = vision.layer_norm("post_layernorm", width, config.encoder.eps)
        self.projector = weights.unquantized().linear(
            {"connector.modality_projection.proj": text_width}, width * config.merge**2
        )
        self.working_bytes = self.stack.working_bytes(config.side**2)

    def __call__(self, tile: Pixels) -> Encoding:
        ops, merge = self.ops, self.config.merge
        patches = tile.patches(self.config.patch_size, ops.device)
        side = len(patches)
        positions = self.positions[position_rows(side, side, self.config.side)]
        x = ops.linear(patches.flatten(0, 1), self.patches, residual=positions)
        x = yield from self.stack(x, [len(x)])
        squares = ops.norm(x, self.norm).view(side // merge, merge, side // merge, merge, -1)
        return ops.linear(
            squares.transpose(1, 2).reshape(-1, self.projector.inputs), self.projector
        )


def position_rows(rows: int, columns: int, side: int) -> Tensor:
    """Each patch's row in a table of `side` x `side` positions that is stretched over the picture.

    The arithmetic is the reference's own fp32, whose rounding decides some ties.
    """
    boundaries = torch.arange(1 / side, 1.0, 1 / side)

    def cells(count: int) -> Tensor:
        fractions = torch.arange(count) * (1.0 / torch.tensor(count))
        return torch.searchsorted(boundaries, fractions, right=True)

    return (cells(rows)[:, None] * side + cells(columns)).flatten()
