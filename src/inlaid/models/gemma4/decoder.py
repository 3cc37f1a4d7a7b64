"""Gemma 4's decoder. Each part of a layer has a norm after it, as well as before."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.errors import InputError
from inlaid.layers.decoder import Batch, Decoder, DecoderConfig, Layer
from inlaid.layers.feedforward import Feedforward
from inlaid.layers.mixture import Bank, stored_experts
from inlaid.models.gemma4.config import TextConfig
from inlaid.ops import Buffer, Norm, Rotation
from inlaid.weights import Weights
from inlaid.weights.mapping import take_rows

BODY = "model.language_model"


class GemmaDecoder(Decoder):
    attends_for_outputs = True

    def __init__(
        self, weights: Weights, config: DecoderConfig, text: TextConfig, media_ids: Sequence[int]
    ) -> None:
        body, settings = weights.at(BODY), text.values
        reads_back = settings["num_kv_shared_layers"] or settings["hidden_size_per_layer_input"]
        if weights.share.stages > 1 and reads_back:
            raise InputError(
                "this model's later layers read the keys and the input of its first ones, so "
                "pipeline_parallel must be 1"
            )
        super().__init__(weights, config, BODY, partial(GemmaLayer, text=text, body=body))
        self._media_ids, self._padding = media_ids, settings["pad_token_id"]
        self._input_width = size = settings["hidden_size_per_layer_input"]
        if size:
            shape = settings["vocab_size_per_layer_input"], len(self.layers) * size
            self._inputs = body.mapped("embed_tokens_per_layer.weight", *shape)

    def token_tables(self, token_ids: Sequence[int]) -> tuple[NDArray[np.float32], ...]:
        """Each token's own input for every layer. Media get the padding token's."""
        if not self._input_width:
            return ()
        ids = np.where(np.isin(token_ids, self._media_ids), self._padding, token_ids)
        rows = take_rows(self._inputs, ids)
        return (np.multiply(rows, self._input_width**0.5, dtype=np.float32),)

    def working_bytes(self, tokens: int, outputs: int) -> int:
        inputs = 8 * tokens * len(self.layers) * self._input_width
        return super().working_bytes(tokens, 2 * outputs) + inputs


class GemmaLayer(Layer):
    def __init__(
        self, weights: Weights, config: DecoderConfig, index: int, text: TextConfig, body: Weights
    ) -> None:
        super().__init__(weights, config, index)
        attention, settings, width, eps = self.attention, text.values, config.width, config.eps
        own, size = weights.at("self_attn").sensitive(), attention.head_size
        self.keys_layer = text.keys_of(index)
        is_shared = self.keys_layer != index

        def projection(name: str, heads: int) -> Any:
            return own.column_parallel().linear({f"{name}_proj": heads * size}, width)

        self.norm, self.attention_norm, self.mlp_norm, self.output_norm = (
            weights.rms_norm(f"{name}_layernorm", width, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self.q, self.q_norm = projection("q", attention.heads), own.rms_norm("q_norm", size, eps)
        self.out = own.row_parallel().linear({"o_proj": width}, attention.heads * size)
        if is_shared:
            self.state_specs = []
        else:
            has_values = attention.window or not settings["attention_k_eq_v"]
            self.k = projection("k", attention.kv_heads)
            self.v = projection("v", attention.kv_heads) if has_values else None
            self.k_norm = own.rms_norm("k_norm", size, eps)
            self.v_norm = own.unweighted_norm(size, eps)

        hidden = config.mlp_width * (2 if is_shared and settings["use_double_wide_mlp"] else 1)
        self.mlp = Feedforward.gated(weights.at("mlp"), width, hidden, config.activation)
        self.experts = ExpertBranch(weights, config, text) if settings["enable_moe_block"] else None
        input_size = settings["hidden_size_per_layer_input"]
        self.input = LayerInput(weights, body, config, index, input_size) if input_size else None
        self.scalar = weights.number("layer_scalar")
        self.working_floats += 2 * self.widths[0] + self.mlp.working_floats
        self.working_floats += self.experts.bank.working_floats if self.experts else 0

    def __call__(self, x: Buffer, batch: Batch, cache: Any) -> Buffer:
        if self.state_specs:
            self._write_keys(x, batch, cache)
        return self._transform(x, batch)

    def conclude(self, x: Buffer, batch: Batch, cache: Any) -> Buffer:
        self._write_keys(x, batch, cache)
        x = batch.wanted(x)
        with self.ops.adapting_rows(batch.wanted):
            return self._transform(x, batch.of_outputs) if len(x) else x

    def _rotation(self, batch: Batch) -> Rotation:
        return Rotation(*(batch.positional[:2] if self.attention.window else batch.positional[2:4]))

    def _write_keys(self, x: Buffer, batch: Batch, cache: Any) -> None:
        ops, metadata, rotation = self.ops, self.metadata_of(batch), self._rotation(batch)
        k = ops.linear(x, self.k, norm=self.norm)
        v = ops.linear(x, self.v, norm=self.norm) if self.v else k
        v = ops.norm(v.view(-1, self.heads.size), self.v_norm).view(len(x), -1)
        ops.write_cache(None, k, v, cache, metadata, rotation=rotation, k_norm=self.k_norm)

    def _transform(self, x: Buffer, batch: Batch) -> Buffer:
        ops, window, cache = self.ops, self.attention.window, batch.caches[self.keys_layer]
        ops.position(q := ops.linear(x, self.q, norm=self.norm), self._rotation(batch), self.q_norm)
        ahead = batch.ahead if window else None  # Global layers see a picture causally.
        mixed = ops.attend(
            q, cache, self.metadata_of(batch), scale=self.scale, window=window, ahead=ahead
        )
        x = ops.add_norm(self.project(mixed, self.out), self.attention_norm, x)
        y = self.mlp(x, self.mlp_norm)
        y = self.experts(x, y) if self.experts else y
        if not self.input:
            return ops.add_norm(y, self.output_norm, x, self.scalar)
        x = ops.add_norm(y, self.output_norm, x)
        return ops.add_norm(self.input(x, batch), self.input.output_norm, x, self.scalar)


class ExpertBranch:
    """Experts that run beside the MLP. The results of both are normalised, and then summed."""

    def __init__(self, weights: Weights, config: DecoderConfig, text: TextConfig) -> None:
        self.ops, width, eps = weights.ops, config.width, config.eps
        count, hidden = text.values["num_experts"], text.values["moe_intermediate_size"]
        self.input_norm, self.mlp_norm, self.output_norm = (
            weights.rms_norm(name, width, eps)
            for name in (
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            )
        )
        scale = weights.keep(weights.source("router.scale", width) * width**-0.5)
        self.router_norm = Norm(scale, None, eps, centered=False)
        ups, downs = stored_experts(weights.at("experts"), count, width, hidden, packed=True)
        factors = weights.array("router.per_expert_scale", count).tolist()
        self.bank = Bank(
            weights,
            weights.source("router.proj.weight", count, width),
            ups,
            [down * factor for down, factor in zip(downs, factors, strict=True)],
            chosen=text.values["top_k_experts"],
            activation=config.activation,
        )

    def __call__(self, x: Buffer, from_mlp: Buffer) -> Buffer:
        routed = self.bank(x, self.input_norm, self.router_norm)
        return self.ops.add_norm(routed, self.output_norm, self.ops.norm(from_mlp, self.mlp_norm))


class LayerInput:
    """What one layer adds from each token's row in a table, and from its embedding."""

    def __init__(
        self, weights: Weights, body: Weights, config: DecoderConfig, index: int, size: int
    ) -> None:
        self.ops, self.activation, width = weights.ops, config.activation, config.width
        weights, self.columns = weights.sensitive(), slice(index * size, (index + 1) * size)
        every = body.source(
            "per_layer_model_projection.weight", len(config.attention) * size, width
        )
        self.embedded = weights.pack(every.rows(index * size, (index + 1) * size) * width**-0.5)
        self.embedded_norm = body.rms_norm("per_layer_projection_norm", size, config.eps)
        self.gate = weights.linear({"per_layer_input_gate": size}, width)
        self.out = weights.linear({"per_layer_projection": width}, size)
        self.output_norm = weights.rms_norm("post_per_layer_input_norm", width, config.eps)

    def __call__(self, x: Buffer, batch: Batch) -> Buffer:
        # `positional` holds the four rotary tables, and then `GemmaDecoder.token_tables`.
        ops, from_table = self.ops, batch.positional[4][:, self.columns]
        embedded = ops.linear(batch.rows, self.embedded)
        given = ops.add_norm(embedded, self.embedded_norm, from_table, 0.5**0.5)
        gate = ops.linear(x, self.gate, activation=self.activation)
        return ops.linear(ops.multiply(gate, given), self.out)
