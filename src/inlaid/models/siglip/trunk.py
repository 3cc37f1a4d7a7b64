"""The SigLIP trunk, with a table of positions that is stretched over a picture of any shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import EncoderConfig, EncoderStack, Encoding
from inlaid.models.pixels import Pixels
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
        """The side of the square table of positions, in patches."""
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
        ops, patches = self.ops, pixels.patchify(self.config.patch_size)
        rows, columns, _ = patches.shape
        places = ops.upload(position_rows(rows, columns, self.config.side))
        inputs = ops.upload(patches.reshape(rows * columns, -1))
        x = ops.linear(inputs, self.patches, residual=ops.gather(self.positions, places))
        return (yield from self.stack(x, [len(x)]))


def position_rows(rows: int, columns: int, side: int) -> NDArray[np.int64]:
    """Each patch's row in a table of `side` x `side` positions that is stretched over the picture.

    The arithmetic is in fp32 as the reference's is, since its rounding decides some ties.
    """
    boundaries = np.arange(1 / side, 1.0, 1 / side).astype(np.float32)

    def cells(count: int) -> NDArray[np.int64]:
        fractions = np.arange(count, dtype=np.float32) * (1 / np.float32(count))
        return np.searchsorted(boundaries, fractions, side="right")

    return (cells(rows)[:, None] * side + cells(columns)).flatten()
