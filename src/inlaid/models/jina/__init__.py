"""jina-embeddings-v5-omni: Qwen3-VL's tower and Qwen2.5-Omni's, before a EuroBERT or a Qwen3."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from inlaid.layers.decoder import Decoder, DecoderConfig
from inlaid.layers.encoder import Encoding
from inlaid.models.family import Family
from inlaid.models.jina.config import task_folders, text_config
from inlaid.models.jina.embedding import ForTask, JinaEmbedding
from inlaid.models.jina.processor import OPTION_NAMES, JinaProcessor
from inlaid.models.jina.sound import SoundConfig, SoundEncoder, SoundTower
from inlaid.models.model import Encoder, Model
from inlaid.models.qwen3_vl.tower import Merger, Tower, TowerConfig, rename_block
from inlaid.models.whisper.trunk import renamed_blocks
from inlaid.ops import Buffer, Precision
from inlaid.weights import Checkpoint, Weights
from inlaid.weights.lora import Lora
from inlaid.weights.settings import section

# Parts of the original models that Jina's does not run.
UNUSED = ("lm_head.", "audio_tower.audio_bos_eos_token.", "visual.deepstack_merger_list.")


class JinaOmni(Family):
    precisions: ClassVar[Mapping[str, Precision]] = {
        "decoder": "int8",
        "encoder": "fp32",
        "audio": "bf16",
    }
    renamed: ClassVar[Mapping[str, str]] = {
        r"^model\.": "",
        r"^vision_tower\.": "visual.",
        r"^visual\.merger\.": "merger.",
        **renamed_blocks(r"^audio_tower\.layers"),
    }
    option_names = OPTION_NAMES
    processor: JinaProcessor

    def __init__(self, checkpoint: Checkpoint, processor_options: Mapping[str, Any]) -> None:
        super().__init__(checkpoint, processor_options)
        config = checkpoint.config
        self.text = text_config(config)
        self.vision = TowerConfig.read(section(config, "vision_config", required=True))
        self.sound = SoundConfig.read(section(config, "audio_config", required=True))
        self.adapters = {
            task: Lora.inside(checkpoint, folder) for task, folder in task_folders(config).items()
        }
        self.retrained = list(config.get("special_token_ids") or ())
        self.processor = JinaProcessor(checkpoint, self.vision, processor_options)
        self.embedding = JinaEmbedding(config, self.processor, list(self.adapters))

    def build(self, weights: Weights) -> Model:
        seeing, hearing, text = map(weights.part, ("encoder", "audio", "decoder"))
        width, tasks = self.text.width, list(self.adapters)
        mergers = [
            Merger(seeing.at(name), self.vision, width)
            for name in [f"mergers.{task}" for task in tasks] or ["merger"]
        ]
        tower = Tower(seeing.at("visual"), self.vision, self.processor.longest_span, mergers[0], {})
        sound = SoundTower(hearing.at("audio_tower"), self.sound)
        if not tasks:
            decoder = Decoder(text, self.text, body="language_model", head=None)
            audio = SoundEncoder(sound, hearing, "audio_projector", width)
            return Model(decoder, {"image": tower, "video": tower, "audio": audio})

        pictures = ByTask(dict(zip(tasks, map(tower.with_merger, mergers), strict=True)))
        sounds = ByTask(
            {t: SoundEncoder(sound, hearing, f"audio_projectors.{t}", width) for t in tasks}
        )
        decoders = {
            task: TaskDecoder(text.adapted(adapter), self.text, task, self.retrained)
            for task, adapter in self.adapters.items()
        }
        encoders = {"image": pictures, "video": pictures, "audio": sounds}
        return Model(decoders[tasks[0]], encoders, decoders)

    def rename(self, name: str) -> str | None:
        renamed = super().rename(rename_block(name))
        empty = () if self.retrained else ("task_token_embeddings.",)
        return None if renamed and renamed.startswith(UNUSED + empty) else renamed


@dataclass(frozen=True)
class ByTask:
    """An encoder for each task, chosen by the payload. They share one tower."""

    encoders: Mapping[str, Encoder]

    def working_bytes(self, tokens: int) -> int:
        return max(encoder.working_bytes(tokens) for encoder in self.encoders.values())

    def __call__(self, given: ForTask) -> Encoding:
        return self.encoders[given.task](given.payload)


class TaskDecoder(Decoder):
    """One task's decoder. All share the embedding table, but for the rows of `retrained` tokens."""

    def __init__(
        self, weights: Weights, config: DecoderConfig, task: str, retrained: Sequence[int]
    ) -> None:
        super().__init__(weights, config, body="language_model", head=None)
        self.retrained = np.array(retrained, np.int64)
        if retrained:
            self.rows = weights.tensor(
                f"task_token_embeddings.{task}", len(retrained), config.width
            )

    def embed(self, token_ids: Buffer) -> Buffer:
        ops, rows = self.ops, super().embed(token_ids)
        places, own = np.nonzero(ops.download(token_ids)[:, None] == self.retrained)
        if len(places):
            ops.scatter(rows, ops.upload(places), ops.gather(self.rows, ops.upload(own)))
        return rows
