"""From a canvas to its rows in the prompt. The caller says where the tower and mergers are kept."""

import math
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import SLICE_ROWS, EncoderConfig, EncoderStack, Encoding
from inlaid.layers.rotary import rope_parameters
from inlaid.models.grid import Canvas
from inlaid.ops import Buffer
from inlaid.weights import Weights
from inlaid.weights.settings import setting

EPS = 1e-6
# A block's stored names, and the encoder stack's.
BLOCK_NAMES = {
    "norm1": "layer_norm1",
    "norm2": "layer_norm2",
    "attn.qkv": "self_attn.qkv",
    "attn.proj": "self_attn.out_proj",
    "mlp.linear_fc1": "mlp.fc1",
    "mlp.linear_fc2": "mlp.fc2",
}


def rename_block(name: str) -> str:
    return re.sub(
        r"(\bblocks\.\d+\.)(.+)(?=\.\w+$)", lambda m: m[1] + BLOCK_NAMES.get(m[2], m[2]), name
    )


@dataclass(frozen=True)
class TowerConfig:
    encoder: EncoderConfig
    patch_size: int
    patch_frames: int  # A patch is this many frames deep.
    merge: int  # Squares of this many patches a side become one token.
    table_side: int  # Of the square of learned positions.
    rotary_base: float

    @classmethod
    def read(cls, vision: Mapping[str, Any]) -> "TowerConfig":
        encoder = EncoderConfig(
            width=setting(vision, "hidden_size", 1152),
            mlp_width=setting(vision, "intermediate_size", 4304),
            layers=setting(vision, "depth", 27),
            heads=setting(vision, "num_heads", 16),
            eps=EPS,
            activation=activation_named(setting(vision, "hidden_act", "gelu_pytorch_tanh")),
            fused_qkv=True,
        )
        if (size := encoder.width // encoder.heads) % 4:
            raise ValueError(f"the tower's heads are {size} wide, which is not a multiple of 4")
        if (channels := setting(vision, "in_channels", 3)) != 3:
            raise ValueError(f"in_channels is {channels}; only RGB is supported")
        return cls(
            encoder,
            patch_size=setting(vision, "patch_size", 16),
            patch_frames=setting(vision, "temporal_patch_size", 2),
            merge=setting(vision, "spatial_merge_size", 2),
            table_side=math.isqrt(setting(vision, "num_position_embeddings", 2304)),
            rotary_base=rope_parameters(vision)["rope_theta"],
        )

    def joined_frames(self, frames: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        """Each frame's patches as patches of `patch_frames`. The last frame fills any gap."""
        frames = frames + frames[-1:] * (self.patch_frames - len(frames))
        by_channel = [frame.reshape(len(frame), 3, -1) for frame in frames]
        return np.stack(by_channel, axis=2).reshape(len(frames[0]), -1)


class Merger:
    """Makes a token of each square of patches, which are normalised one by one unless `joint`."""

    def __init__(
        self, weights: Weights, config: TowerConfig, width: int, joint: bool = False
    ) -> None:
        self.ops = weights.ops
        self.width = width
        joined = config.encoder.width * config.merge**2
        self.norm = weights.layer_norm("norm", joined if joint else config.encoder.width, EPS)
        self.up = weights.unquantized().linear({"linear_fc1": joined}, joined, bias=True)
        self.down = weights.unquantized().linear({"linear_fc2": width}, joined, bias=True)

    def __call__(self, patches: Buffer) -> Buffer:
        x = self.ops.norm(patches.view(-1, len(self.norm.weight)), self.norm)
        return self.ops.mlp(x.view(-1, self.up.inputs), self.up, self.down, activation="gelu")


class Tower:
    def __init__(
        self,
        weights: Weights,
        config: TowerConfig,
        longest_span: int,
        merger: Merger,
        deepstack: Mapping[int, Merger],
    ) -> None:
        """`deepstack` has a merger for each block whose output goes to a decoder layer."""
        self.ops = weights.ops
        self.config = config
        self.longest_span = longest_span
        width, patch = config.encoder.width, config.patch_size
        self.patches = weights.unquantized().linear(
            {"patch_embed.proj": width}, 3, config.patch_frames, patch, patch, bias=True
        )
        self.positions = weights.array("pos_embed.weight", config.table_side**2, width)
        self.stack = EncoderStack(weights.at("blocks"), config.encoder)
        self.merger = merger
        self.deepstack = {i: deepstack[i] for i in range(config.encoder.layers) if i in deepstack}

    def with_merger(self, merger: Merger) -> "Tower":
        """A tower with another merger, which shares all other weights with this one."""
        tower = copy(self)
        tower.merger = merger
        return tower

    def working_bytes(self, tokens: int) -> int:
        tokens = min(tokens, self.longest_span)
        patches, taps = tokens * self.config.merge**2, len(self.deepstack)
        tapped = taps * patches * self.config.encoder.width
        rows = 2 * (1 + taps) * tokens * self.merger.width  # The encoder cache takes a copy.
        return self.stack.working_bytes(patches) + 4 * (tapped + rows)

    def __call__(self, canvas: Canvas) -> Encoding:
        tapped: list[tuple[Merger, Buffer]] = []

        def tap(block: int, parts: Sequence[Buffer]) -> None:
            if block in self.deepstack:
                tapped.append((self.deepstack[block], self.ops.concatenate(parts)))

        x = yield from self._embed(canvas)
        rotation = canvas.rotary_tables(self.ops, self.stack.heads.size, self.config.rotary_base)
        x = yield from self.stack(x, [len(x)], rotation, tap)

        square = self.config.merge**2
        rows = self.ops.empty(len(x) // square, 1 + len(tapped), self.merger.width)
        step = max(1, SLICE_ROWS // square)
        for level, (merger, patches) in enumerate([(self.merger, x), *tapped]):
            for target, part in zip(rows.split(step), patches.split(step * square), strict=True):
                self.ops.copy(target[:, level], merger(part))
                yield
        return rows.view(len(rows), -1)

    def _embed(self, canvas: Canvas) -> Encoding:
        ops, places, frames = self.ops, canvas.places(), canvas.patchify()
        x = ops.empty(len(places), self.patches.outputs)
        for first in range(0, len(x), SLICE_ROWS):
            rows = slice(first, first + SLICE_ROWS)
            patches = ops.upload(self.config.joined_frames([frame[rows] for frame in frames]))
            positions = ops.upload(self._positions_at(places[rows], canvas.grid))
            ops.copy(x[rows], ops.linear(patches, self.patches, residual=positions))
            yield
        return x

    def _positions_at(
        self, places: NDArray[np.int64], grid: tuple[int, int]
    ) -> NDArray[np.float32]:
        """The learned positions, stretched over `grid` bilinearly so that the corners meet."""
        side = self.config.table_side
        exact = places * (side - 1) / np.maximum(np.subtract(grid, 1), 1)
        before = exact.astype(np.int64)
        after, shares = np.minimum(before + 1, side - 1), (exact - before).astype(np.float32)
        table = self.positions.reshape(side, side, -1)

        def along(rows: NDArray[np.int64]) -> NDArray[np.float32]:
            left, right = table[rows, before[:, 1]], table[rows, after[:, 1]]
            return left + shares[:, 1:] * (right - left)

        top, bottom = along(before[:, 0]), along(after[:, 0])
        return top + shares[:, :1] * (bottom - top)
