"""Gemma 4's text config, as it is published and as transformers saves it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inlaid.layers.activations import activation_named
from inlaid.layers.decoder import AttentionConfig, DecoderConfig
from inlaid.layers.rotary import RotaryEmbedding, inverse_frequencies
from inlaid.weights.settings import section, setting, with_defaults, without_nulls

LOCAL, GLOBAL = "sliding_attention", "full_attention"
DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 0,  # As many as in a local layer.
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "attention_k_eq_v": False,
    "sliding_window": 512,
    "layer_types": [],
    "final_logit_softcapping": 0.0,
    "use_bidirectional_attention": "",
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
    "num_experts": 0,
    "top_k_experts": 0,
    "moe_intermediate_size": 0,
}
ROPES = {
    LOCAL: {"rope_type": "default", "rope_theta": 10_000.0},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_KEY_TENSOR = re.compile(r"language_model\.layers\.(\d+)\.self_attn\.[kv]_")


class TextConfig:
    def __init__(self, published: Mapping[str, Any]) -> None:
        self.values = text = with_defaults(without_nulls(published), DEFAULTS)
        count = text["num_hidden_layers"]
        usual = [LOCAL if (index + 1) % 6 else GLOBAL for index in range(count)]
        self.types = [*(text["layer_types"] or usual)[:-1], GLOBAL]  # As transformers corrects it.
        if len(self.types) != count or set(self.types) - {LOCAL, GLOBAL}:
            raise ValueError(f"layer_types must be {count} of {LOCAL} and {GLOBAL}")
        self.first_shared = count - text["num_kv_shared_layers"]
        if set(self.types[: max(self.first_shared, 0)]) != set(self.types):
            raise ValueError("num_kv_shared_layers leaves a type of layer without keys to share")
        if text["attention_bias"] or text["use_bidirectional_attention"] not in ("", "vision"):
            raise ValueError("attention_bias, and two-way attention for text, are not supported")
        self.sees_both_ways = text["use_bidirectional_attention"] == "vision"

        attention = list(map(self._attention, range(count)))
        sizes = {kind: own.head_size for kind, own in zip(self.types, attention, strict=True)}
        ropes = ROPES | section(text, "rope_parameters")
        self._rotaries = [_rotary(ropes[kind], sizes.get(kind, 2)) for kind in (LOCAL, GLOBAL)]
        self.decoder = DecoderConfig(
            vocab_size=text["vocab_size"],
            context=text["max_position_embeddings"],
            width=text["hidden_size"],
            mlp_width=text["intermediate_size"],
            attention=attention,
            positional=self._tables,
            eps=text["rms_norm_eps"],
            activation=activation_named(text["hidden_activation"]),
            tied_head=text["tie_word_embeddings"],
            embedding_scale=text["hidden_size"] ** 0.5,
            logit_cap=text["final_logit_softcapping"] or None,
        )

    def keys_of(self, index: int) -> int:
        """The layer whose keys and values it reads: itself, or the last unshared of its type."""
        unshared = range(min(index + 1, self.first_shared))
        return max(other for other in unshared if self.types[other] == self.types[index])

    def is_unused(self, tensor: str) -> bool:
        """A layer that shares another's keys may be stored with projections for its own."""
        found = _KEY_TENSOR.search(tensor)
        return bool(found and int(found[1]) >= self.first_shared)

    def _attention(self, index: int) -> AttentionConfig:
        text, is_local = self.values, self.types[index] == LOCAL
        size, heads = text["head_dim"], text["num_key_value_heads"]
        if "per_layer_config" in text:
            by_number = {int(key): own for key, own in section(text, "per_layer_config").items()}
            size = setting(by_number.get(index, {}), "head_dim", size)
            heads = setting(by_number.get(index, {}), "num_key_value_heads", heads)
        elif not is_local:
            size = text["global_head_dim"]
            heads = (text["attention_k_eq_v"] and text["num_global_key_value_heads"]) or heads
        window = text["sliding_window"] if is_local else None
        return AttentionConfig(text["num_attention_heads"], heads, size, window, scale=1.0)

    def _tables(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.float32], ...]:
        """Cosines and sines for the local layers, and then for the global ones."""
        return tuple(table for rotary in self._rotaries for table in rotary(positions))


def _rotary(rope: Mapping[str, Any], size: int) -> RotaryEmbedding:
    """`proportional` turns only the first pairs, at the rates that they have in a whole head."""
    frequencies = inverse_frequencies(size, setting(rope, "rope_theta", 10_000.0))
    match kind := setting(rope, "rope_type", "default"):
        case "default":
            return RotaryEmbedding(frequencies)
        case "proportional":
            turning = frequencies[: int(setting(rope, "partial_rotary_factor", 1.0) * size // 2)]
            return RotaryEmbedding(turning / setting(rope, "factor", 1.0)).padded(size)
    raise ValueError(f"the rotary scaling {kind!r} is not supported")
