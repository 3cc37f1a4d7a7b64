"""The velocity that carries noise towards a mel: a U-Net of one level, mostly transformer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.layers.encoder import EncoderBlock, EncoderConfig, EncoderStack
from inlaid.models.ming.rows import NORM_EPS, Convolution, Steps, linear, tensor, waves
from inlaid.ops import Ops
from inlaid.weights import Weights

TIME_SCALE = 1000


class Block(EncoderBlock):
    """A transformer block whose rows are `width` wide, and its attention `config.width`."""

    def __init__(self, weights: Weights, config: EncoderConfig, width: int) -> None:
        self.attention_norm = weights.layer_norm("norm1", width, config.eps)
        self.qkv = weights.linear({f"attn1.to_{name}": config.width for name in "qkv"}, width)
        self.out = linear(weights, "attn1.to_out.0", config.width, width)
        self.mlp_norm = weights.layer_norm("norm3", width, config.eps)
        self.up = linear(weights, "ff.net.0.proj", width, config.mlp_width)
        self.down = linear(weights, "ff.net.2", config.mlp_width, width)


class Unit:
    def __init__(self, weights: Weights, inputs: int, width: int) -> None:
        self.ops: Ops[Any] = weights.ops
        self.convolution = Convolution(weights, "block.0", inputs, width)
        self.norm = weights.layer_norm("block.2", width, NORM_EPS)

    def __call__(self, x: Tensor, sequences: int) -> Tensor:
        return F.mish(self.ops.norm(self.convolution(x, sequences), self.norm), inplace=True)


class UNetBlock:
    """Two convolutions with the flow's time step added, then transformer blocks."""

    def __init__(
        self, weights: Weights, config: EncoderConfig, inputs: int, width: int, time_width: int
    ) -> None:
        self.ops: Ops[Any] = weights.ops
        self.first = Unit(weights.at("0.block1"), inputs, width)
        self.time = linear(weights.exact(), "0.mlp.1", time_width, width)
        self.second = Unit(weights.at("0.block2"), width, width)
        self.shortcut = Convolution(weights, "0.res_conv", inputs, width)
        self.stack = EncoderStack(weights, config)
        self.stack.blocks = [Block(block, config, width) for block in weights.each("1")]

    def __call__(self, x: Tensor, time: Tensor, sequences: int) -> Steps:
        y = self.first(x, sequences).add_(self.ops.linear(time, self.time))
        x = self.shortcut(x, sequences, residual=self.second(y, sequences))
        yield
        return tensor((yield from self.stack(x, [len(x) // sequences] * sequences)))


class Estimator:
    def __init__(self, weights: Weights, bins: int, heads: int) -> None:
        self.ops: Ops[Any] = weights.ops
        self.inputs = inputs = 4 * bins
        self.width = width = weights.size("final_proj.weight", 1)
        exact, block = weights.exact(), weights.at("down_blocks.0.1.0")
        self.time_up = linear(exact, "time_mlp.linear_1", inputs)
        time_width = self.time_up.outputs
        self.time_down = linear(exact, "time_mlp.linear_2", time_width, time_width)
        config = EncoderConfig(
            width=block.size("attn1.to_q.weight", 0),
            mlp_width=block.size("ff.net.0.proj.weight", 0),
            layers=0,  # Each stage brings its own.
            heads=heads,
            eps=NORM_EPS,
            activation="gelu",
        )
        self.down = UNetBlock(weights.at("down_blocks.0"), config, inputs, width, time_width)
        self.after_down = Convolution(weights, "down_blocks.0.2", width, width)
        self.middle = [
            UNetBlock(stage, config, width, width, time_width)
            for stage in weights.each("mid_blocks")
        ]
        self.up = UNetBlock(weights.at("up_blocks.0"), config, 2 * width, width, time_width)
        self.after_up = Convolution(weights, "up_blocks.0.2", width, width)
        self.final = Unit(weights.at("final_block"), width, width)
        self.out = Convolution(exact, "final_proj", width, bins)

    def working_bytes(self, rows: int) -> int:
        return self.down.stack.working_bytes(rows) + 4 * rows * (2 * self.inputs + 12 * self.width)

    def __call__(self, x: Tensor, time: float) -> Steps:
        """`[sequences, frames, 4 * bins]` to `[sequences, frames, bins]`, at a time from 0 to 1."""
        sequences, pairs = len(x), self.inputs // 2
        clock = torch.cat(waves(torch.tensor([TIME_SCALE * time]), pairs, pairs - 1), dim=1)
        clock = self.ops.mlp(clock.to(x.device), self.time_up, self.time_down, activation="silu")
        clock = F.mish(clock)
        skip = yield from self.down(x.flatten(0, 1), clock, sequences)
        x = self.after_down(skip, sequences)
        for stage in self.middle:
            x = yield from stage(x, clock, sequences)
        x = yield from self.up(torch.cat([x, skip], dim=1), clock, sequences)
        x = self.final(self.after_up(x, sequences), sequences)
        return self.out(x, sequences).unflatten(0, (sequences, -1))
