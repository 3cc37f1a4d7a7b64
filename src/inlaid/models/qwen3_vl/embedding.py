"""Qwen3-VL-Embedding: its prompt, and the sizes and frames that its own script chooses."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from inlaid.media import Video
from inlaid.models.family import Role
from inlaid.models.qwen3_vl.processor import CanvasProcessor
from inlaid.models.qwen3_vl.tower import TowerConfig
from inlaid.models.qwen_embedding import Instructed
from inlaid.models.sizing import Size
from inlaid.prompt import Part, Prompt, PromptBuilder, Tools
from inlaid.prompt.messages import Message
from inlaid.weights import Checkpoint

MAX_TOKENS = 32_768
DEFAULT_INSTRUCTION = "Represent the user's input."
POOLED = "<|endoftext|>"
ORDER = ("video", "image", "text")
# Areas in tokens: of a picture, of one frame, and of a video's pairs of frames together.
PICTURE_AREAS, FRAME_AREAS, VIDEO_AREA = (4, 1800), (128, 768), 7680


class TurnEmbedding(Instructed):
    """The instruction is a system turn, and the input a user's turn."""

    def prompt(
        self, prompts: PromptBuilder, parts: Sequence[Part], task: str | None, role: Role | None
    ) -> Prompt:
        instruction = self.instruction(prompts, task, role) or DEFAULT_INSTRUCTION
        if not unicodedata.category(instruction[-1]).startswith("P"):
            instruction += "."
        content = sorted(
            (part for part in parts if part != ""),
            key=lambda part: ORDER.index("text" if isinstance(part, str) else part.modality),
        )
        turns = [Message("system", [instruction]), Message("user", content or ["NULL"])]
        text, tokenizer = prompts.template.render(turns, {}, Tools()), prompts.tokenizer
        pooled = tokenizer.id_of(POOLED)
        if pooled is not None and tokenizer.encode("", framed=True)[-1:] != [pooled]:
            text += POOLED
        return prompts.from_raw(text, [part for part in content if not isinstance(part, str)])


class EmbeddingProcessor(CanvasProcessor):
    """Sizes media as qwen-vl-utils does, where a video's `size` bounds each frame."""

    def __init__(
        self, checkpoint: Checkpoint, tower: TowerConfig, options: Mapping[str, Any]
    ) -> None:
        token = (tower.patch_size * tower.merge) ** 2
        least, most = (token * area for area in PICTURE_AREAS)
        frame = {"shortest_edge": token * FRAME_AREAS[0], "longest_edge": token * FRAME_AREAS[1]}
        overrides: dict[str, dict[str, Any]] = {
            "image": {"min_pixels": least, "max_pixels": most},
            "video": {
                "size": frame,
                "fps": 1,
                "num_frames": None,
                "min_frames": 4,
                "max_frames": 64,
            },
        }
        super().__init__(checkpoint, tower, options, overrides)
        self.longest_span = math.ceil(max(self._image.largest_area, self._video.largest_area))

    def _count(self, wanted: int) -> int:
        return wanted - wanted % self._tower.patch_frames or wanted

    def _frame_size(self, size: Size, count: int, item: Video) -> Size:
        sizing = self._video
        share = VIDEO_AREA * sizing.unit**2 * self._tower.patch_frames / count
        most = min(sizing.most, max(share, int(1.05 * sizing.least)))
        return replace(sizing, most=most).fit(size, item.max_pixels)
