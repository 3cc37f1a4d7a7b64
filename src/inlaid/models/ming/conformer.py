"""Speech codes to a first guess at the mel, by attention over relative positions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.models.ming.rows import NORM_EPS, Convolution, Steps, linear, tensor, waves
from inlaid.ops import Ops
from inlaid.weights import Weights

BLOCK_EPS = 1e-12
SLICE_ROWS = 128


class Block:
    """Two-way attention whose scores depend on the distance, which `Ops.attend` does not offer."""

    def __init__(self, weights: Weights, width: int) -> None:
        self.ops: Ops[Any] = weights.ops
        attention = weights.at("self_attn")
        self.heads = heads = attention.size("pos_bias_u", 0)
        self.attention_norm = weights.layer_norm("norm_mha", width, BLOCK_EPS)
        self.qkv = attention.linear({f"linear_{name}": width for name in "qkv"}, width, bias=True)
        self.distance_keys = attention.linear({"linear_pos": width}, width)
        self.content_bias = tensor(attention.tensor("pos_bias_u", heads, width // heads))[:, None]
        self.distance_bias = tensor(attention.tensor("pos_bias_v", heads, width // heads))[:, None]
        self.out = linear(attention, "linear_out", width, width)
        self.mlp_norm = weights.layer_norm("norm_ff", width, BLOCK_EPS)
        self.up = linear(weights, "feed_forward.w_1", width)
        self.down = linear(weights, "feed_forward.w_2", self.up.outputs, width)

    def __call__(self, x: Tensor, distances: Tensor) -> Steps:
        """`distances` embeds how far a key may lie behind its query: from n - 1 down to 1 - n."""
        ops, frames = self.ops, len(x)
        q, k, v = map(self._by_head, ops.linear(x, self.qkv, norm=self.attention_norm).chunk(3, 1))
        yield
        distance_keys = self._by_head(ops.linear(distances, self.distance_keys))
        parts = []
        for first in range(0, frames, SLICE_ROWS):
            yield
            end = min(first + SLICE_ROWS, frames)
            queries = (q[:, first:end] + self.distance_bias) * q.shape[2] ** -0.5
            scores = queries @ distance_keys[:, frames - end : 2 * frames - 1 - first].mT
            # Each query's keys start one column left of the previous query's.
            diagonals = scores.flatten(1)[:, end - first - 1 :]
            bias = diagonals.unfold(1, frames, max(1, scores.shape[2] - 1))
            mixed = F.scaled_dot_product_attention(q[:, first:end] + self.content_bias, k, v, bias)
            mixed = mixed.transpose(0, 1).contiguous().flatten(1)
            y = ops.linear(mixed, self.out, residual=x[first:end])
            parts.append(
                ops.mlp(y, self.up, self.down, norm=self.mlp_norm, activation="silu", residual=y)
            )
        return torch.cat(parts)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1)).transpose(0, 1)


class Stack:
    def __init__(self, weights: Weights, entry: str, blocks: str, inputs: int) -> None:
        self.ops: Ops[Any] = weights.ops
        self.entry = linear(weights, f"{entry}.out.0", inputs)
        self.width = self.entry.outputs
        self.norm = weights.layer_norm(f"{entry}.out.1", self.width, NORM_EPS)
        self.blocks = [Block(block, self.width) for block in weights.each(blocks)]

    def embed(self, x: Tensor) -> Tensor:
        return self.ops.norm(self.ops.linear(x, self.entry), self.norm) * self.width**0.5

    def __call__(self, x: Tensor) -> Steps:
        pairs, behind = self.width // 2, torch.arange(len(x) - 1, -len(x), -1)
        distances = torch.stack(waves(behind, pairs, pairs), dim=2).flatten(1).to(x.device)
        for block in self.blocks:
            x = yield from block(x, distances)
        return x


class Conformer:
    def __init__(self, weights: Weights) -> None:
        self.ops: Ops[Any] = weights.ops
        self.codes, inputs = (weights.size("input_embedding.weight", axis) for axis in (0, 1))
        self.table = tensor(weights.table("input_embedding", self.codes, inputs))
        encoder = weights.at("encoder")
        self.code_stack = Stack(encoder, "embed", "encoders", inputs)
        self.width = width = self.code_stack.width
        self.ahead = Convolution(encoder, "pre_lookahead_layer.conv1", width, width, ahead=True)
        self.behind = Convolution(encoder, "pre_lookahead_layer.conv2", width, width)
        self.smooth = Convolution(encoder, "up_layer.conv", width, width)
        self.frames_per_code = max(1, self.smooth.taps // 2)
        self.frame_stack = Stack(encoder, "up_embed", "up_encoders", width)
        self.norm = encoder.layer_norm("after_norm", width, NORM_EPS)
        self.out = linear(weights.exact(), "encoder_proj", width)

    def working_bytes(self, frames: int) -> int:
        scores = 4 * self.code_stack.blocks[0].heads * SLICE_ROWS
        return 4 * frames * (24 * self.width + scores)

    def __call__(self, codes: Tensor) -> Steps:
        x = self.code_stack.embed(self.table[codes].float())
        x = self.behind(F.leaky_relu(self.ahead(x)), residual=x)
        x = yield from self.code_stack(x)
        x = self.frame_stack.embed(self.smooth(x.repeat_interleave(self.frames_per_code, dim=0)))
        x = yield from self.frame_stack(x)
        return self.ops.linear(x, self.out, norm=self.norm)
