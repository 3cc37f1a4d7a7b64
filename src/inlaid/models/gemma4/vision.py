"""Gemma 4's tower for pictures. Its blocks are like the decoder's, and see both ways."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from inlaid.layers.activations import activation_named
from inlaid.layers.encoder import EncoderConfig, EncoderStack, Encoding
from inlaid.models.gemma4.towers import ClippedLinear, Embedder
from inlaid.models.grid import Canvas
from inlaid.ops import Activation, Buffer, Ops
from inlaid.weights import Weights
from inlaid.weights.settings import section, setting, with_defaults, without_nulls

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "num_attention_heads": 12,
    "num_key_value_heads": 12,
    "head_dim": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "pooling_kernel_size": 3,
    "patch_size": 16,
    "position_embedding_size": 10_240,
    "use_clipped_linears": False,
    "standardize": False,
}


@dataclass(frozen=True)
class VisionConfig:
    encoder: EncoderConfig
    patch_size: int
    merge: int  # Squares of this many patches a side are averaged into one token.
    positions: int  # On each axis.
    rotary_base: float
    is_clipped: bool
    standardizes: bool

    @classmethod
    def read(cls, published: Mapping[str, Any]) -> "VisionConfig":
        vision = with_defaults(without_nulls(published), DEFAULTS)
        heads, size = vision["num_attention_heads"], vision["head_dim"]
        if (
            heads != vision["num_key_value_heads"]
            or heads * size != vision["hidden_size"]
            or size % 4
        ):
            raise ValueError(
                "the tower needs a key head for each head, and a head_dim that is a multiple of 4 "
                "and equals hidden_size / num_attention_heads"
            )
        encoder = EncoderConfig(
            width=vision["hidden_size"],
            mlp_width=vision["intermediate_size"],
            layers=vision["num_hidden_layers"],
            heads=heads,
            eps=vision["rms_norm_eps"],
            activation=activation_named(vision["hidden_activation"]),
            scale=1.0,
        )
        return cls(
            encoder,
            patch_size=vision["patch_size"],
            merge=vision["pooling_kernel_size"],
            positions=vision["position_embedding_size"],
            rotary_base=setting(section(vision, "rope_parameters"), "rope_theta", 100.0),
            is_clipped=vision["use_clipped_linears"],
            standardizes=vision["standardize"],
        )


class VisionBlock:
    def __init__(self, weights: Weights, config: EncoderConfig, is_clipped: bool) -> None:
        width, hidden, eps = config.width, config.mlp_width, config.eps
        size = width // config.heads
        # Stored, a head has the two halves that turn with the column, then those for the row.
        order = np.arange(size).reshape(4, -1)[[2, 0, 3, 1]].ravel()

        def linear(name: str, outputs: int, inputs: int, *order: Any) -> ClippedLinear:
            return ClippedLinear(weights.at(f"{name}_proj"), outputs, inputs, is_clipped, *order)

        self.q, self.k = (linear(f"self_attn.{name}", width, width, order) for name in "qk")
        self.v, self.out = (linear(f"self_attn.{name}", width, width) for name in "vo")
        self.gate, self.up = (linear(f"mlp.{name}", hidden, width) for name in ("gate", "up"))
        self.down = linear("mlp.down", width, hidden)
        self.q_norm = weights.rms_norm("self_attn.q_norm", size, eps, order)
        self.k_norm = weights.rms_norm("self_attn.k_norm", size, eps, order)
        self.v_norm = weights.unweighted_norm(size, eps)
        self.norm, self.attention_norm, self.mlp_norm, self.output_norm = (
            weights.rms_norm(f"{name}_layernorm", width, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def before_attention(self, ops: Ops, x: Buffer) -> tuple[Buffer, ...]:
        x = ops.norm(x, self.norm)
        v = ops.norm(self.v(x).view(-1, len(self.v_norm.weight)), self.v_norm)
        return self.q(x), self.k(x), v.view(len(x), -1)

    def after_attention(self, ops: Ops, x: Buffer, mixed: Buffer, activation: Activation) -> Buffer:
        x = ops.add_norm(self.out(mixed), self.attention_norm, x)
        y = ops.norm(x, self.mlp_norm)
        y = ops.multiply(ops.activate(self.gate(y), activation), self.up(y))
        return ops.add_norm(self.down(y), self.output_norm, x)


class VisionTower:
    def __init__(self, weights: Weights, config: VisionConfig, width: int, longest: int) -> None:
        """`longest` is the most tokens that a picture is given."""
        self.ops, self.config, self._longest = weights.ops, config, longest
        own, inner, area = weights.at("vision_tower"), config.encoder.width, config.patch_size**2
        self.patches = own.unquantized().linear({"patch_embedder.input_proj": inner}, 3 * area)
        table = "patch_embedder.position_embedding_table"
        self.positions = own.mapped(table, 2, config.positions, inner)  # By column, then by row.
        block = partial(VisionBlock, is_clipped=config.is_clipped)
        self.stack = EncoderStack(own.at("encoder.layers"), config.encoder, block)
        names = ("std_bias", "std_scale") if config.standardizes else ()
        self.standard = [own.array(name, inner) for name in names]
        self.embedder = Embedder(weights.at("embed_vision"), inner, width, config.encoder.eps)

    def working_bytes(self, tokens: int) -> int:
        patches = min(tokens, self._longest) * self.config.merge**2
        return 2 * self.stack.working_bytes(patches)  # A clamp and a gate each take a copy.

    def __call__(self, canvas: Canvas) -> Encoding:
        ops, config, (patches,) = self.ops, self.config, canvas.patchify()
        # This tower takes a patch pixel by pixel, not channel by channel.
        patches = patches.reshape(len(patches), 3, -1).swapaxes(1, 2).reshape(patches.shape)
        rows, columns = canvas.places().T
        placed = np.add(self.positions[0, columns], self.positions[1, rows], dtype=np.float32)
        x = ops.linear(ops.upload(patches), self.patches, residual=ops.upload(placed))
        yield
        rotation = canvas.rotary_tables(ops, self.stack.heads.size, config.rotary_base)
        x = yield from self.stack(x, [len(x)], rotation)

        squares = ops.download(x).reshape(-1, config.merge**2, config.encoder.width)
        pooled = squares.mean(1) * config.encoder.width**0.5
        if self.standard:
            pooled = (pooled - self.standard[0]) * self.standard[1]
        return self.embedder(ops.upload(pooled))
