"""The one stack of pre-norm encoder blocks, for pictures and sound alike."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass

from torch import Tensor

from inlaid.ops import Activation, Heads, Rotation, pages_for, unquantized
from inlaid.weights import Weights

# Yields wherever other requests may run, and returns the rows.
Encoding = Generator[None, None, Tensor]


@dataclass(frozen=True)
class EncoderConfig:
    width: int
    mlp_width: int
    layers: int
    heads: int
    eps: float
    activation: Activation

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} does not divide into {self.heads} heads")


class EncoderBlock:
    def __init__(self, weights: Weights, config: EncoderConfig) -> None:
        width, hidden = config.width, config.mlp_width
        projections = {f"self_attn.{name}_proj": width for name in "qkv"}
        self.attention_norm = weights.layer_norm("layer_norm1", width, config.eps)
        self.qkv = weights.linear(projections, width, bias=True)
        self.out = weights.linear({"self_attn.out_proj": width}, width, bias=True)
        self.mlp_norm = weights.layer_norm("layer_norm2", width, config.eps)
        self.up = weights.linear({"mlp.fc1": hidden}, width, bias=True)
        self.down = weights.linear({"mlp.fc2": width}, hidden, bias=True)


class EncoderStack:
    def __init__(self, weights: Weights, config: EncoderConfig) -> None:
        self.ops = weights.ops
        self.config = config
        self.heads = Heads(
            config.heads, config.width // config.heads, unquantized(weights.precision)
        )
        self.blocks = [EncoderBlock(weights.at(str(i)), config) for i in range(config.layers)]

    def working_bytes(self, rows: int) -> int:
        activations = 4 * rows * (8 * self.config.width + 2 * self.config.mlp_width)
        return activations + pages_for(rows) * self.heads.page_bytes

    def __call__(
        self, x: Tensor, lengths: Sequence[int], rotation: Rotation | None = None
    ) -> Encoding:
        """`x` holds sequences of `lengths` end to end; each attends to all of itself."""
        ops, activation = self.ops, self.config.activation
        cache, layout = ops.private_cache(self.heads, lengths)
        for block in self.blocks:
            q, k, v = ops.linear(x, block.qkv, norm=block.attention_norm).chunk(3, dim=1)
            ops.write_cache(q, k, v, cache, layout, rotation=rotation)
            mixed = ops.attend(q, cache, layout, scale=self.heads.size**-0.5, causal=False)
            x = ops.linear(mixed, block.out, residual=x)
            yield
            x = ops.mlp(
                x, block.up, block.down, norm=block.mlp_norm, activation=activation, residual=x
            )
            yield
        return x
