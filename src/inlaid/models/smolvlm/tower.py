"""From one tile's pixels to its rows in the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from inlaid.layers.encoder import Encoding
from inlaid.models.pixels import Pixels
from inlaid.models.siglip.trunk import Trunk, TrunkConfig
from inlaid.weights import Weights
from inlaid.weights.settings import section, setting


@dataclass(frozen=True)
class TowerConfig:
    trunk: TrunkConfig
    merge: int  # Squares of this many patches a side become one token.

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "TowerConfig":
        trunk = TrunkConfig.read(section(config, "vision_config", required=True))
        return cls(trunk, setting(config, "scale_factor", 2))


class Tower:
    def __init__(self, weights: Weights, config: TowerConfig, text_width: int) -> None:
        self.ops = weights.ops
        self.config = config
        vision, encoder = weights.at("vision_model"), config.trunk.encoder
        self.trunk = Trunk(vision, config.trunk)
        self.norm = vision.layer_norm("post_layernorm", encoder.width, encoder.eps)
        self.projector = weights.unquantized().linear(
            {"connector.modality_projection.proj": text_width}, encoder.width * config.merge**2
        )

    def working_bytes(self, tokens: int) -> int:
        return self.trunk.stack.working_bytes(self.config.trunk.side**2)

    def __call__(self, tile: Pixels) -> Encoding:
        ops, merge = self.ops, self.config.merge
        side = len(tile.values) // self.config.trunk.patch_size // merge  # In tokens.
        x = yield from self.trunk(tile)
        runs = ops.norm(x, self.norm).view(side, merge, side, -1)  # Of `merge` patches in a row.
        squares = ops.concatenate([runs[:, row] for row in range(merge)], dim=2)
        return ops.linear(squares.view(side * side, -1), self.projector)
