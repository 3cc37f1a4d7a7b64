"""Inkling: text, pictures and sound, through a decoder of experts with short convolutions."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from inlaid.layers.decoder import Decoder
from inlaid.models.call_formats import INKLING
from inlaid.models.family import Family
from inlaid.models.inkling.config import InklingConfig
from inlaid.models.inkling.layer import InklingLayer
from inlaid.models.inkling.patches import patchify
from inlaid.models.inkling.processor import OPTION_NAMES, InklingProcessor
from inlaid.models.inkling.sound import dmel
from inlaid.models.inkling.towers import PatchTower, SoundTower
from inlaid.models.model import Encoder, Model
from inlaid.ops import Precision
from inlaid.weights import Checkpoint, Weights

__all__ = ["Inkling", "dmel", "patchify"]

# From the names that transformers uses in memory, and can save, to the published ones.
RENAMED = {
    r"^model\.language_model\.": "model.llm.",
    r"^lm_head\.": "model.llm.unembed.",
    r"embed_tokens\.embed_norm": "embed_norm",
    r"embed_tokens\.": "embed.",
    r"audio_tower\.embed_audio_tokens\.embed_audio_tokens": "audio.encoder",
    r"audio_tower\.norm": "audio.final_norm",
    r"vision_tower": "visual",
    r"encoder_layers\.(\d+)\.projection": r"layers.linear_\1",
    r"encoder_layers\.(\d+)\.layer_norm": r"layers.norm_\1",
    r"self_attn\.([qr])_proj": r"attn.w\1_du",
    r"self_attn\.([kv])_proj": r"attn.w\1_dv",
    r"self_attn\.o_proj": "attn.wo_ud",
    r"self_attn": "attn",
    r"\.conv1d": "",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "mlp_norm",
    r"mlp\.down_proj": "mlp.w2_md",
    r"shared_experts\.down_proj": "shared_experts.shared_w2_weight",
    r"experts\.down_proj": "experts.w2_weight",
    r"e_score_correction_bias": "bias",
}


class Inkling(Family):
    call_formats = (INKLING,)
    precisions: ClassVar[Mapping[str, Precision]] = {"decoder": "int8", "encoder": "bf16"}
    renamed = RENAMED
    option_names = OPTION_NAMES

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        self.config = InklingConfig.read(checkpoint.config)
        self.processor = InklingProcessor(checkpoint, self.config, processor_options)

    def build(self, weights: Weights) -> Model:
        config, towers = self.config, weights.part("encoder").at("model")
        encoders: dict[str, Encoder] = {}
        if config.vision:
            encoders["image"] = PatchTower(towers.at("visual"), config.vision, config.decoder.width)
        if config.audio:
            encoders["audio"] = SoundTower(towers.at("audio"), config.audio, config.decoder.width)
        decoder = Decoder(
            weights.part("decoder"),
            config.decoder,
            body="model.llm",
            layer=partial(InklingLayer, own=config),
            embedding="embed",
            head="model.llm.unembed",
        )
        return Model(decoder, encoders)

    def rename(self, name: str) -> str | None:
        # `mtp` is the draft head, for multi-token prediction.
        unused = {"mtp": True, "visual": not self.config.vision, "audio": not self.config.audio}
        name = super().rename(name) or ""
        return None if unused.get(name.removeprefix("model.").partition(".")[0]) else name
