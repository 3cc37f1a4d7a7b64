"""Inkling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from inlaid.media import Image, Media
from inlaid.models.inkling.patches import normalized
from inlaid.prompt import Span
from inlaid.verify.adapter import Inputs, MediaAdapter, area_limit, hf
from inlaid.verify.frames import with_pillow
from inlaid.weights import Checkpoint

ENLARGEMENT = 2.0  # Inlaid's default. transformers enlarges only if told to.
HEADS = {"model.llm.unembed.weight", "lm_head.weight"}


class Inkling(MediaAdapter):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.model_class = _with_head_of(_head_rows(checkpoint))
        side, audio = self.config.vision_config.patch_size, self.config.audio_config
        self.processor = hf.InklingProcessor(
            hf.InklingFeatureExtractor(feature_size=audio.n_mel_bins),
            with_pillow(hf.InklingImageProcessor)(size={"height": side, "width": side}),
            self.tokenizer,
            num_dmel_bins=min(audio.mel_vocab_size, 16),
        )

    def read_config(self, stored: dict[str, Any]) -> Any:
        """Where a config is silent, transformers' defaults are not the published model's."""
        vision, audio = stored.get("vision_config") or {}, stored.get("audio_config") or {}
        vision["num_hidden_layers"] = vision.setdefault(
            "n_layers", vision.get("num_hidden_layers", 4)
        )
        audio.setdefault("mel_vocab_size", 16)
        return super().read_config(stored | {"vision_config": vision, "audio_config": audio})

    def process(self, item: Media, keywords: dict[str, Any]) -> Inputs:
        if isinstance(item, Image):
            limit = area_limit(item, low_detail=512**2) or math.inf
            room = math.sqrt(limit / math.prod(keywords["images"][0].size))
            keywords["rescale_image_frac"] = min(ENLARGEMENT, room)
        return super().process(item, keywords)

    def values(self, modality: str, spans: Sequence[Span], inputs: Inputs) -> tuple[Tensor, Tensor]:
        ours = np.concatenate([span.payload for span in spans])
        if modality == "audio":
            return torch.from_numpy(ours), inputs["audio_input_ids"][0]
        return torch.from_numpy(normalized(ours)), inputs["pixel_values"][:, 0]


def _head_rows(checkpoint: Checkpoint) -> int:
    for path in checkpoint.weight_files():
        with safe_open(path, "pt") as file:
            for name in HEADS.intersection(file.keys()):
                return file.get_slice(name).get_shape()[0]
    raise LookupError("it has no head")


def _with_head_of(rows: int) -> Any:
    """A head may be stored without its padding, which transformers does not expect."""
    usual = hf.InklingForConditionalGeneration

    def build(model: Any, config: Any) -> None:
        usual.__init__(model, config)
        model.lm_head = torch.nn.Linear(model.lm_head.in_features, rows, bias=False)

    # Its name and module tell transformers how to rename the stored tensors.
    return type(usual.__name__, (usual,), {"__init__": build, "__module__": usual.__module__})
