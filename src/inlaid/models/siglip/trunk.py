"""The SigLIP trunk, with a table of positions that is stretched over a picture of any shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import EncoderConfig, EncoderStack, Encoding
from inlaid.models.pixels import Pixels
from inlaid.ops import upload
from inlaid.weights import Weights
from inlaid.weights.settings import setting


@dataclass(frozen=True)
class TrunkConfig:
    encoder: EncoderConfig
    image_size: int
    patch_size: int

    @classmethod
    def read(cls, vision: Mapping[str, Any]) -> "TrunkConfig":
        """The defaults are those of `idefics3_vision`."""
        encoder = EncoderConfig(
            width=setting(vision, "hidden_size", 1152),
            mlp_width=setting(vision, "intermediate_size", 3072),
            layers=setting(vision, "num_hidden_layers", 12),
            heads=setting(vision, "num_attention_heads", 16),
            eps=setting(vision, "layer_norm_eps", 1e-6),
            activation=activation_named(setting(vision, "hidden_act", "gelu_pytorch_tanh")),
        )
        return cls(encoder, setting(vision, "image_size", 224), setting(vision, "patch_size", 32))

    @property
    def side(self) -> int:
        """Of the table of positions, in patches."""
        return self.image_size // self.patch_size


class Trunk:
    def __init__(self, weights: Weights, config: TrunkConfig) -> None:
        self.ops = weights.ops
        self.config = config
        width, patch = config.encoder.width, config.patch_size
        self.patches = weights.unquantized().linear(
            {"embeddings.patch_embedding": width}, 3, patch, patch, bias=True
        )
        self.positions = weights.tensor(
            "embeddings.position_embedding.weight", config.side**2, width
        )
        self.stack = EncoderStack(weights.at("encoder.layers"), config.encoder)

    def __call__(self, pixels: Pixels) -> Encoding:
        """`[patches, width]`, row by row, before any final norm."""
        patches = pixels.patches(self.config.patch_size, self.ops.device)
        rows, columns, _ = patches.shape
        places = position_rows(rows, columns, self.config.side)
        positions = self.positions[upload(places, self.ops.device)]
        x = self.ops.linear(patches.flatten(0, 1), self.patches, residual=positions)
        return (yield from self.stack(x, [len(x)]))


def position_rows(rows: int, columns: int, side: int) -> Tensor:
    """Each patch's row in a table of `side` x `side` positions that is stretched over the picture.

    The arithmetic is the reference's own fp32, whose rounding decides some ties.
    """
    boundaries = torch.arange(1 / side, 1.0, 1 / side)

    def cells(count: int) -> Tensor:
        fractions = torch.arange(count) * (1.0 / torch.tensor(count))
        return torch.searchsorted(boundaries, fractions, right=True)

    return (cells(rows)[:, None] * side + cells(columns)).flatten()
